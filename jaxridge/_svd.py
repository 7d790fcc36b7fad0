"""A thin SVD that knows its rank, and stays accurate when columns differ in scale."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge import _solvers
from jaxridge._branching import any_in_batch, fall_back, tied_to
from jaxridge._cholesky import condition_limit, worth_a_gram_matrix
from jaxridge._linalg import epsilon, matmul
from jaxridge._products import gram, outer, precise_product

# Up to this size LAPACK's default SVD is already the QR iteration.
_SMALL = 25
# eigh saves so much over an SVD that a Gram matrix pays from this many multiply-adds.
LEAST_WORK_FOR_EIGH = 1500
# Columns whose norms lie within this ratio lose at most that many roundings to the default SVD.
_SIMILAR_SCALES = 64
# Sizes in roundings of the data. Below the first, one SVD is too coarse; above the second, a
# direction is more than the data's own rounding; below the third, it is no more than that.
_COARSE, _CLEAR, _FAINT = 1000, 2, 0.5
# A lone value must stand higher: a sum of other columns keeps the rounding of their offsets.
_ALONE = 5
# A spectrum goes on below its last clear value for up to this factor.
_TAIL = 16
# Values this far below the largest are factored again, apart from the others.
_SECOND_LOOK = 1e-3
_MOST_PASSES = 20


class Svd(NamedTuple):
    """Z = left diag(values) rightᵀ, with values in descending order.

    A value that rounding alone can explain is exactly zero. The square one of the two factors
    is complete; the other is meaningless in the columns of the zero values.
    """

    left: Array
    values: Array
    right: Array
    # How far `left` may be from orthonormal.
    rounding: Array


class Spectrum(NamedTuple):
    """The singular values of Z, as in `Svd`, and the eigenvectors of its smaller Gram matrix."""

    values: Array
    vectors: Array
    rounding: Array
    condition: Array
    accurate: Array


def smallest_safe_square(x: Array) -> float:
    return float(jnp.finfo(x.dtype).tiny) ** 0.75


def spectrum(product: Array, Z: Array) -> Spectrum:
    """Of `Z`, only the shape and type are read."""
    # Dead columns, or rows, are common. A negative diagonal keeps them apart in the spectrum.
    dead, aside = jnp.diagonal(product) == 0, jnp.diagonal(product).max()
    squares, vectors = _solvers.eigh(product - jnp.diag(jnp.where(dead, aside, 0)))
    squares, vectors = squares[::-1], vectors[:, ::-1]
    alive = squares > -aside / 2
    smallest = jnp.where(alive, squares, jnp.inf).min()
    condition = squares[0] / smallest
    rounding = rounding_of_qr(Z) * jnp.sqrt(condition) + epsilon(Z) * condition
    underflowed = (aside == 0) | (dead[None] & (product != 0)).any()
    in_range = (smallest > smallest_safe_square(Z)) & jnp.isfinite(aside) & ~underflowed
    accurate = in_range & (condition < condition_limit(Z))
    return Spectrum(jnp.sqrt(jnp.where(alive, squares, 0)), vectors, rounding, condition, accurate)


def decompose(Z: Array) -> Svd:
    """Through a Gram matrix where that is accurate, and otherwise `by_reflections`."""
    wide = Z.shape[1] > Z.shape[0]
    if not worth_a_gram_matrix(len(Z), Z.shape[1], LEAST_WORK_FOR_EIGH):
        return by_reflections(Z)
    values, vectors, rounding, _, accurate = spectrum(outer(Z) if wide else gram(Z), Z)

    def by_gram_matrix() -> Svd:
        scaled = jnp.where(values[None] > 0, vectors / values[None], 0)
        if wide:
            return Svd(vectors, values, matmul(scaled.T, Z), rounding)
        return Svd(matmul(Z, scaled), values, vectors.T, rounding)

    def transposed(svd: Svd) -> Svd:
        """The branches return rightᵀ, which is the faster product for a wide Z."""
        return svd._replace(right=svd.right.T)

    return transposed(fall_back(~accurate, lambda: transposed(by_reflections(Z)), by_gram_matrix))


def column_norms(Z: Array) -> Array:
    largest = jnp.abs(Z).max(0)
    return largest * jnp.sqrt(((Z / jnp.where(largest > 0, largest, 1)[None]) ** 2).sum(0))


def rounding_of_qr(Z: Array) -> float:
    """What a QR may add to the rounding of Z, at worst."""
    # Double precision has digits to spare for a margin.
    margin = 1 if Z.dtype == jnp.float32 else 8
    # Wider designs are factored in longer blocks of rows, which round more.
    growth = 2.5 if min(Z.shape) < 64 else 4
    return margin * epsilon(Z) * (8 + max(Z.shape) ** 0.25 + growth * min(Z.shape) ** 0.5)


def by_reflections(Z: Array, norms: Array | None = None) -> Svd:
    """`norms` are the columns' norms before any projection that left rounding in them."""
    Z, norms = lax.stop_gradient((Z, norms))
    (n, p), own_norms, tolerance, eps = Z.shape, column_norms(Z), rounding_of_qr(Z), epsilon(Z)
    # A square Z may be the triangle of a longer one, and hold the rounding of that QR.
    allowance = _ALONE if norms is None and not 0 <= n - p <= 1 else tolerance / eps / 2
    norms = own_norms if norms is None else norms
    # Reflections keep small rows only after the large ones.
    if p > n:
        order = jnp.argsort(-own_norms)
        Z, norms = Z.T[order], norms[order]
    else:
        swap = jnp.array([0, 1], jnp.int32) * lax.argmax(jnp.abs(Z).sum(1), 0, jnp.int32)
        Z = Z.at[swap].set(Z[swap[::-1]])
    graded = own_norms.max() > _SIMILAR_SCALES * jnp.where(own_norms > 0, own_norms, jnp.inf).min()
    possible, is_small = jnp.arange(min(n, p)) < (own_norms > 0).sum(), min(n, p) <= _SMALL

    def judge(left: Array, values: Array, right: Array) -> tuple[Array, Array]:
        """Which values are alive, and for each the size whose rounding the SVD left in it."""
        # A direction is null if its columns, whatever their units, cancel to rounding.
        terms = jnp.abs(norms[:, None] * (left if p > n else right) / values[None])
        cancelling = jnp.sqrt((terms**2).sum(0)) + terms.sum(0) / n**0.5
        heights = jnp.where(possible & (values > 0), 1 / cancelling, 0)
        sizes = jnp.maximum(values / heights, jnp.where(graded | is_small, 0, values[0]))
        certain = values > tolerance * sizes
        if Z.dtype != jnp.float32:
            return certain, sizes
        # The worst case is far above the usual one, so measure the others against the rows.
        doubtful = ~certain & _stands_out(heights / eps, allowance)
        image = matmul(Z, matmul(right, jnp.where(doubtful, heights / values, 0)))
        image -= matmul(left, jnp.where(certain, matmul(image, left), 0))
        return certain | (doubtful & (matmul(image, image) > (_CLEAR * eps) ** 2)), sizes

    if Z.dtype == jnp.float32 and not is_small:
        left, values, right, alive = _with_second_look(Z, graded, judge)
    else:
        left, values, right = _tall_svd(Z, graded)
        alive = judge(left, values, right)[0]
    if p > n:
        left, right = right, left[jnp.argsort(order)]
    else:
        left = left.at[swap].set(left[swap[::-1]])
    return Svd(left, jnp.where(alive, values, 0), right, jnp.asarray(tolerance, Z.dtype))


def _stands_out(roundings: Array, allowance: float) -> Array:
    """Which values are more than rounding, given their heights in roundings.

    The smallest are not if one error, of a norm up to `allowance`, could make them all.
    """
    below = jnp.where(roundings[None] <= roundings[:, None], roundings[None] ** 2, 0).sum(1)
    clear = (roundings > _CLEAR) & (below > allowance**2)
    weakest = jnp.where(clear, roundings, jnp.inf).min()
    return clear | (roundings > jnp.maximum(weakest / _TAIL, _FAINT))


class _Pass(NamedTuple):
    left: Array
    values: Array
    right: Array
    alive: Array
    bound: Array  # the values below this are still to be found: at first, all


def _with_second_look(
    A: Array, graded: Array, judge: Callable[[Array, Array, Array], tuple[Array, Array]]
) -> tuple[Array, Array, Array, Array]:
    """`_tall_svd`, once more for small values that are real but coarse, and which are alive."""

    def factor(last: _Pass) -> _Pass:
        first, small = jnp.isinf(last.bound), last.values < last.bound
        columns, right = fall_back(~first, lambda: _deflated(A, last), lambda: (A, last.right))
        left, values, turn = _tall_svd(columns, graded)
        # This pass spreads a rounding of its own, though a far smaller one.
        values = jnp.where(first | graded | (values > 64 * epsilon(A) * values[0]), values, 0)
        left = jnp.where(small[None], left, last.left)
        values = jnp.where(small, values, last.values)
        right = jnp.where(small[None], matmul(right, jnp.where(small[:, None], turn, 0)), right)
        alive, sizes = judge(left, values, right)
        coarse = first & alive & (values < _COARSE * epsilon(A) * sizes)
        return _Pass(left, values, right, alive, _SECOND_LOOK * jnp.where(coarse, sizes, 0).max())

    zeros = jnp.zeros(A.shape[1], A.dtype)
    start = tied_to(A, _Pass(A, zeros, jnp.diag(zeros + 1), zeros > 0, zeros[0] + jnp.inf))
    return lax.while_loop(lambda last: any_in_batch(last.bound > 0), factor, start)[:4]


def _deflated(A: Array, last: _Pass) -> tuple[Array, Array]:
    """A times the right vectors of the small values, once these are cleared of the others.

    The others' columns are set just above them all, so that an SVD keeps the two kinds apart.
    """
    small, image = (last.values < last.bound)[None], precise_product(A, last.right)
    stray = jnp.where(small & ~small.T, matmul(last.left.T, image), 0)
    angles = jnp.where(stray == 0, 0, stray / last.values[:, None])
    level = 2 * jnp.where(small[0], last.values, 0).max() + last.bound / 32
    columns = jnp.where(small, image - matmul(last.left, stray), level * last.left)
    return columns, last.right + matmul(last.right, angles.T - angles)


def _tall_svd(A: Array, graded: Array) -> tuple[Array, Array, Array]:
    Q, R = _solvers.qr(A)
    left, values, right = _square_svd(R, graded)
    return matmul(Q, left), values, right


def _square_svd(R: Array, graded: Array) -> tuple[Array, Array, Array]:
    """With large columns first, the QR iteration gets even the smallest singular values right to
    a few roundings of their own size. Divide and conquer is much faster but does not.
    """

    def sorted_first() -> tuple[Array, Array, Array]:
        order = jnp.argsort(-column_norms(R))
        Q, sorted_R = _solvers.qr(R[:, order])
        left, values, right = (_solvers.svd if len(R) <= _SMALL else _solvers.graded_svd)(sorted_R)
        left, right = matmul(Q, left), right.T[jnp.argsort(order)]
        return left, values, _with_small_entries(R, left, values, right)

    def plain() -> tuple[Array, Array, Array]:
        left, values, right = _solvers.svd(R)
        return left, values, right.T

    return sorted_first() if len(R) <= _SMALL else fall_back(graded, sorted_first, plain)


def _with_small_entries(R: Array, left: Array, values: Array, right: Array) -> Array:
    """An SVD rounds all entries of `right` alike, though a long column magnifies its own.

    So take out what R·right holds of far larger directions. Each pass gains the type's digits.
    """
    eps, norms = epsilon(R), column_norms(R)
    apart = values[None] < values[:, None] * _SECOND_LOOK

    def refine(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        right, _, passes = state
        stray = matmul(left.T, matmul(R, right))
        # More than this product's own rounding, yet no more than the SVD's.
        spoilt = apart & (jnp.abs(stray) > 4 * eps * matmul(norms, jnp.abs(right))[None])
        spoilt &= jnp.abs(stray) < _COARSE * eps * values[:, None]
        angles = jnp.where(spoilt, stray / values[:, None], 0)
        return right - matmul(right, angles), spoilt.any(), passes + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return any_in_batch(state[1]) & (state[2] < _MOST_PASSES)

    graded = norms.max() > _SIMILAR_SCALES * jnp.where(norms > 0, norms, jnp.inf).min()
    return lax.while_loop(unfinished, refine, tied_to(R, (right, graded, jnp.int32(0))))[0]


def reflect(direction: Array, rows: Array) -> Array:
    """Apply the reflection that swaps a non-negative unit `direction` with minus the first axis."""
    normal = lax.stop_gradient(direction).at[0].add(1)
    return rows - (normal / normal[0])[:, None] * matmul(normal, rows)[None]

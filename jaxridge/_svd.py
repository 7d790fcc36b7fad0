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
_SECOND_LOOK = 2e-3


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
    rounding = _tolerance(Z) * jnp.sqrt(condition) + epsilon(Z) * condition
    in_range = (smallest > smallest_safe_square(Z)) & jnp.isfinite(aside)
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


def _rounding(Z: Array) -> float:
    # Double precision has digits to spare for a margin.
    return epsilon(Z) * (1 if Z.dtype == jnp.float32 else 8)


def _tolerance(Z: Array) -> float:
    """What a QR may add to the rounding of Z, at worst."""
    # Wider designs are factored in longer blocks of rows, which round more.
    growth = 2.5 if min(Z.shape) < 64 else 4
    return _rounding(Z) * (8 + max(Z.shape) ** 0.25 + growth * min(Z.shape) ** 0.5)


def by_reflections(Z: Array, norms: Array | None = None) -> Svd:
    """`norms` are the columns' norms before any projection that left rounding in them."""
    Z, norms = lax.stop_gradient((Z, norms))
    (n, p), own_norms = Z.shape, column_norms(Z)
    # A square Z may be the triangle of a longer one, and hold the rounding of that QR.
    is_data = norms is None and not 0 <= n - p <= 1 and Z.dtype == jnp.float32
    allowance = _ALONE if is_data else _tolerance(Z) / _rounding(Z) / 2
    norms = own_norms if norms is None else norms
    if p > n:
        order = jnp.argsort(-own_norms)  # reflections keep small rows only after the large ones
        Z, norms = Z.T[order], norms[order]

    def cancelled(left: Array, right: Array) -> Array:
        """Rank is decided on unit-norm columns: by how much must cancel to give each value."""
        terms = jnp.abs(norms[:, None] * (left if p > n else right))
        return column_norms(terms) + terms.sum(0) / n**0.5

    left, values, right = _tall_svd(Z, own_norms, cancelled, allowance)
    if p > n:
        left, right = right, left[jnp.argsort(order)]
    return Svd(left, values, right, jnp.asarray(_tolerance(Z), Z.dtype))


def _stands_out(heights: Array, allowance: float) -> Array:
    """Which values are more than rounding, given their heights in roundings.

    The smallest are not if one error, of a norm up to `allowance`, could make them all.
    """
    below = jnp.where(heights[None] <= heights[:, None], heights[None] ** 2, 0).sum(1)
    clear = (heights > _CLEAR) & (below > allowance**2)
    weakest = jnp.where(clear, heights, jnp.inf).min()
    return heights > jnp.maximum(weakest / _TAIL, _FAINT)


class _Pass(NamedTuple):
    left: Array
    values: Array
    right: Array
    alive: Array
    bound: Array  # the values below this are still to be found
    count: Array


def _tall_svd(
    A: Array, norms: Array, cancelled: Callable[[Array, Array], Array], allowance: float
) -> tuple[Array, Array, Array]:
    """One QR and SVD, and a second for the small values if they are real but coarse.

    `norms` are those of the design's columns, which may be the rows of A.
    """
    k = A.shape[1]
    graded = norms.max() > _SIMILAR_SCALES * jnp.where(norms > 0, norms, jnp.inf).min()
    possible = jnp.arange(k) < (norms > 0).sum()

    def factor(last: _Pass) -> _Pass:
        first, small = last.count == 0, last.values < last.bound
        columns, right = fall_back(~first, lambda: _deflated(A, last), lambda: (A, last.right))
        Q, R = _solvers.qr(columns)
        turn_left, values, turn_right = _square_svd(R, graded)
        left = jnp.where(small[None], matmul(Q, turn_left), last.left)
        values = jnp.where(small, values, last.values)
        right = jnp.where(
            small[None], matmul(right, jnp.where(small[:, None], turn_right, 0)), right
        )

        scales = cancelled(left, right)
        heights = jnp.where(possible & (values > 0), values / scales / _rounding(A), 0)
        alive = _stands_out(heights, allowance)
        # Divide and conquer spreads the rounding of the largest value over all.
        reach = jnp.maximum(scales, jnp.where(graded | (k <= _SMALL), 0, values[0]))
        coarse = first & (values < _COARSE * epsilon(A) * reach)
        # Most such values are null, as with dummy variables. Measure the highest on the rows.
        highest = jnp.argmax(jnp.where(coarse, heights, -1))
        image = matmul(A, right[:, highest] / scales[highest])
        image -= matmul(left, jnp.where(coarse, 0, matmul(image, left)))
        null = coarse & (matmul(image, image) <= (_CLEAR * _rounding(A)) ** 2)
        alive &= ~null
        bound = _SECOND_LOOK * jnp.where(coarse & alive, reach, 0).max()
        alive = jnp.where(last.bound > 0, alive, last.alive)
        return _Pass(left, values, right, alive, bound, last.count + 1)

    zeros, one = jnp.zeros(k, A.dtype), jnp.ones((), A.dtype)
    start = _Pass(jnp.zeros_like(A), zeros, jnp.diag(zeros + 1), zeros > 0, one, jnp.int32(0))
    found = lax.while_loop(lambda last: any_in_batch(last.bound > 0), factor, tied_to(A, start))
    return found.left, jnp.where(found.alive, found.values, 0), found.right


def _deflated(A: Array, last: _Pass) -> tuple[Array, Array]:
    """A times the right vectors of the small values, once these are cleared of the others.

    The others' columns are set just above them all, so that an SVD keeps the two kinds apart.
    """
    small = (last.values < last.bound)[None]
    settled = jnp.where(small, 0, last.left)
    image = jnp.where(small, precise_product(A, last.right), 0)
    stray = matmul(settled.T, image)
    angles = jnp.where(small.T, 0, stray / last.values[:, None])
    columns = jnp.where(small, image - matmul(settled, stray), 2 * last.bound * last.left)
    return columns, last.right + matmul(last.right, angles.T - angles)


def _square_svd(R: Array, graded: Array) -> tuple[Array, Array, Array]:
    """With large columns first, the QR iteration gets even the smallest singular values right to
    a few roundings of their own size. Divide and conquer is much faster but does not.
    """

    def sorted_first() -> tuple[Array, Array, Array]:
        order = jnp.argsort(-column_norms(R))
        Q, sorted_R = _solvers.qr(R[:, order])
        left, values, right = _solvers.graded_svd(sorted_R)
        return matmul(Q, left), values, right.T[jnp.argsort(order)]

    def plain() -> tuple[Array, Array, Array]:
        left, values, right = _solvers.svd(R)
        return left, values, right.T

    return sorted_first() if len(R) <= _SMALL else fall_back(graded, sorted_first, plain)


def reflect(direction: Array, rows: Array) -> Array:
    """Apply the reflection that swaps a non-negative unit `direction` with minus the first axis."""
    normal = lax.stop_gradient(direction).at[0].add(1)
    return rows - (normal / normal[0])[:, None] * matmul(normal, rows)[None]

"""A thin SVD that knows its rank, and stays accurate when columns differ in scale.

`eps` is the rounding of the data, which may be coarser than that of the type it is factored in.
Nothing here is differentiated.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import any_in_batch, fall_back, tied_to
from jaxridge._core.types import Shape
from jaxridge._linalg import lapack
from jaxridge._linalg.arrays import epsilon
from jaxridge._linalg.cholesky import condition_limit
from jaxridge._linalg.products import gram, matmul, outer

# Up to this size LAPACK's default SVD is already the QR iteration.
_SMALL = 25
# Columns whose norms lie within this ratio lose at most that many roundings to the default SVD.
_SIMILAR_SCALES = 64
# Heights in roundings of the data. Above the first, a direction is more than that rounding. A
# lone one must reach the second, since a sum of other columns keeps the rounding of their offsets.
_CLEAR, _ALONE = 2, 5
# A spectrum goes on below its last clear value for up to this factor.
_TAIL = 16
# A float64 Gram matrix of up to this condition gives vectors that are orthogonal in float32.
_DOUBLE_CONDITION = 1e10
_SHIFT = 1e-12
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


class Eigen(NamedTuple):
    """The singular values of Z, as in `Svd`, and the eigenvectors of its smaller Gram matrix."""

    values: Array
    vectors: Array
    rounding: Array
    condition: Array
    accurate: Array


def smallest_safe_square(x: Array) -> float:
    return float(jnp.finfo(x.dtype).tiny) ** 0.75


def column_norms(Z: Array) -> Array:
    largest = jnp.abs(Z).max(0)
    return largest * jnp.sqrt(((Z / jnp.where(largest > 0, largest, 1)[None]) ** 2).sum(0))


def rounding_of_qr(shape: Shape, eps: float) -> float:
    """What a QR may add to the rounding of a matrix, at worst."""
    # Double precision has digits to spare for a margin.
    margin = 1 if is_single(eps) else 8
    # Wider designs are factored in longer blocks of rows, which round more.
    growth = 2.5 if min(shape) < 64 else 4
    return margin * eps * (8 + max(shape) ** 0.25 + growth * min(shape) ** 0.5)


def is_single(eps: float) -> bool:
    return eps > 1e-10


def eigen_of_gram(product: Array, shape: Shape) -> Eigen:
    """`shape` is that of the matrix whose Gram matrix this is."""
    # Dead columns, or rows, are common. A negative diagonal keeps them apart in the spectrum.
    dead, aside = jnp.diagonal(product) == 0, jnp.diagonal(product).max()
    squares, vectors = lapack.eigh(product - jnp.diag(jnp.where(dead, aside, 0)))
    squares, vectors, eps = squares[::-1], vectors[:, ::-1], epsilon(product)
    alive = squares > -aside / 2
    smallest = jnp.where(alive, squares, jnp.inf).min()
    condition = squares[0] / smallest
    rounding = rounding_of_qr(shape, eps) * jnp.sqrt(condition) + eps * condition
    underflowed = (aside == 0) | (dead[None] & (product != 0)).any()
    in_range = (smallest > smallest_safe_square(product)) & jnp.isfinite(aside) & ~underflowed
    accurate = in_range & (condition < condition_limit(product))
    return Eigen(jnp.sqrt(jnp.where(alive, squares, 0)), vectors, rounding, condition, accurate)


def by_gram_matrix(Z: Array, eps: float) -> tuple[Svd, Array]:
    """For a Z whose type has digits to spare. Also whether they were enough."""
    wide, norms = Z.shape[1] > len(Z), jnp.sqrt((Z**2).sum(0))
    product = outer(Z) if wide else gram(Z)
    vectors = eigen_of_gram(product, Z.shape).vectors
    # The Gram matrix cannot tell a null direction from a faint one, but the rows can.
    other = matmul(vectors.T, Z).T if wide else matmul(Z, vectors)
    possible = jnp.arange(len(product)) < (jnp.diagonal(product) > 0).sum()
    values = jnp.where(possible, jnp.sqrt((other**2).sum(0)), 0)
    other = jnp.where(values[None] > 0, other / values[None], 0)
    heights = _heights(values, other if wide else vectors, norms, len(Z))
    alive = _stands_out(heights / eps, _allowance(Z.shape, eps))
    resolved = values**2 * _DOUBLE_CONDITION > values[0] ** 2
    # Among columns of unequal length, what passes for rounding could hide a faint direction.
    null = (values < eps * _shortest(norms)) | ~_is_graded(norms)
    trusted = jnp.where(alive, resolved, null).all() & jnp.isfinite(values.sum())
    left, right = (vectors, other) if wide else (other, vectors)
    rounding = jnp.asarray(rounding_of_qr(Z.shape, eps), Z.dtype)
    return Svd(left, jnp.where(alive, values, 0), right, rounding), trusted & (epsilon(Z) < eps)


def by_two_gram_matrices(Z: Array, eps: float) -> tuple[Svd, Array]:
    """For float64 data, and whether to trust it.

    A second Cholesky factor, of the rows whitened by the first, wins back the digits that squaring
    lost (Fukaya and others 2020). Shifts let both pass over null directions.
    """
    wide, norms = Z.shape[1] > len(Z), jnp.sqrt((Z**2).sum(0))
    A = Z if wide else Z.T
    product, rounding = outer(A), rounding_of_qr(Z.shape, eps)
    squares, identity = jnp.diagonal(product), jnp.eye(len(A), dtype=A.dtype)
    first = lapack.cholesky(product + jnp.diag(jnp.where(squares > 0, _SHIFT * squares, 1)))
    whitened = lapack.divide_upper(first, A.T)
    second = lapack.cholesky(gram(whitened) + _SHIFT / 10 * identity)
    turn, values, axes = lapack.svd(jnp.where(squares[None] > 0, matmul(second, first), 0))
    long = matmul(whitened, matmul(lapack.divide_upper(second, identity), turn))
    # Along a null direction the shifts made up the value, and left this vector short.
    lengths = jnp.sqrt((long**2).sum(0))
    values, long = values * lengths, jnp.where(lengths[None] > 0, long / lengths[None], 0)
    alive = values > rounding * values[0]
    resolved = values**2 * _DOUBLE_CONDITION > values[0] ** 2
    # A short column could make a faint direction, but tall rows whiten it to its full length.
    null = (
        ~_is_graded(norms, _SIMILAR_SCALES**2)
        if wide
        else (jnp.where(alive, 0, lengths) ** 2).sum() < 0.1
    )
    trusted = jnp.where(alive, resolved, null).all()
    trusted &= (values[0] ** 2 > smallest_safe_square(Z) / eps) & jnp.isfinite(lengths.sum())
    left, right = (axes.T, long) if wide else (long, axes.T)
    return Svd(left, jnp.where(alive, values, 0), right, jnp.asarray(rounding, Z.dtype)), trusted


def by_reflections(Z: Array, eps: float, norms: Array | None = None) -> Svd:
    """`norms` are the columns' norms before any projection that left rounding in them."""
    (n, p), own_norms = Z.shape, column_norms(Z)
    # Double precision can spare more digits for the faster SVD.
    graded = _is_graded(own_norms, _SIMILAR_SCALES ** (1 if is_single(epsilon(Z)) else 2))
    norms = own_norms if norms is None else norms
    left, values, right = _tall_svd(Z.T if p > n else Z, graded)
    left, right = (right, left) if p > n else (left, right)
    possible = jnp.arange(min(n, p)) < (own_norms > 0).sum()
    heights = jnp.where(possible, _heights(values, right, norms, n), 0)
    # The size whose rounding the SVD itself left in each value.
    sizes = jnp.maximum(values / heights, jnp.where(graded | (min(n, p) <= _SMALL), 0, values[0]))
    alive = values > rounding_of_qr(Z.shape, epsilon(Z)) * sizes
    if is_single(eps):
        alive &= _stands_out(heights / eps, _allowance(Z.shape, eps))
    rounding = jnp.asarray(rounding_of_qr(Z.shape, eps), Z.dtype)
    return Svd(left, jnp.where(alive, values, 0), right, rounding)


def _shortest(norms: Array) -> Array:
    return jnp.where(norms > 0, norms, jnp.inf).min()


def _is_graded(norms: Array, ratio: float = _SIMILAR_SCALES) -> Array:
    return norms.max() > ratio * _shortest(norms)


def _heights(values: Array, right: Array, norms: Array, n: int) -> Array:
    """What is left along each direction of the columns that cancel in it, whatever their units."""
    terms = jnp.abs(norms[:, None] * right / values[None])
    cancelling = jnp.sqrt((terms**2).sum(0)) + terms.sum(0) / n**0.5
    return jnp.where(values > 0, 1 / cancelling, 0)


def _allowance(shape: Shape, eps: float) -> float:
    """A square matrix may be the triangle of a longer one, and hold the rounding of that QR."""
    return rounding_of_qr(shape, eps) / eps / 2 if 0 <= shape[0] - shape[1] <= 1 else _ALONE


def _stands_out(roundings: Array, allowance: float) -> Array:
    """Which values are more than rounding, given their heights in roundings.

    The smallest are not if one error, of a norm up to `allowance`, could make them all.
    """
    below = jnp.where(roundings[None] <= roundings[:, None], roundings[None] ** 2, 0).sum(1)
    clear = (roundings > _CLEAR) & (below > allowance**2)
    weakest = jnp.where(clear, roundings, jnp.inf).min()
    return roundings > jnp.maximum(weakest / _TAIL, _CLEAR)


def _tall_svd(A: Array, graded: Array) -> tuple[Array, Array, Array]:
    """With large rows and columns first, reflections and the QR iteration get even the smallest
    singular values right to a few roundings. Divide and conquer is much faster but does not.
    """
    norms = column_norms(A)
    rows, columns = jnp.argsort(-jnp.abs(A).max(1)), jnp.argsort(-norms)
    Q, R = lapack.qr(A[rows[:, None], columns[None]])
    if len(R) <= _SMALL:
        left, values, right = lapack.svd(R)
    else:
        left, values, right = fall_back(graded, lambda: lapack.graded_svd(R), lambda: lapack.svd(R))
    right = _with_small_entries(R, norms[columns], left, values, right.T)

    def unsorted(x: Array, order: Array) -> Array:
        return jnp.zeros_like(x).at[order].set(x, unique_indices=True, mode="promise_in_bounds")

    return unsorted(matmul(Q, left), rows), values, unsorted(right, columns)


def _with_small_entries(R: Array, norms: Array, left: Array, values: Array, right: Array) -> Array:
    """An SVD rounds all entries of `right` alike, though a long column magnifies its own.

    So take out what R·right holds of far larger directions. Each pass gains the type's digits.
    """
    eps, apart = epsilon(R), values[None] < values[:, None] / 1000

    def refine(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        right, _, passes = state
        stray = matmul(left.T, matmul(R, right))
        # More than this product's own rounding, yet no more than the SVD's.
        spoilt = apart & (jnp.abs(stray) > 4 * eps * matmul(norms, jnp.abs(right))[None])
        spoilt &= jnp.abs(stray) < 1000 * eps * values[:, None]
        angles = jnp.where(spoilt, stray / values[:, None], 0)
        return right - matmul(right, angles), spoilt.any(), passes + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return any_in_batch(state[1]) & (state[2] < _MOST_PASSES)

    start = tied_to(R, (right, _is_graded(norms), jnp.int32(0)))
    return lax.while_loop(unfinished, refine, start)[0]

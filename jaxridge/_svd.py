"""A thin SVD that knows its rank, and stays accurate when columns differ in scale."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge import _solvers
from jaxridge._branching import fall_back
from jaxridge._cholesky import condition_limit, worth_a_gram_matrix
from jaxridge._linalg import epsilon, matmul
from jaxridge._products import gram, outer

# Up to this size LAPACK's default SVD is already the QR iteration.
_SMALL = 25
# eigh saves so much over an SVD that a Gram matrix pays from this many multiply-adds.
LEAST_WORK_FOR_EIGH = 1500
# Columns whose norms lie within this ratio lose at most that many roundings to the default SVD.
_SIMILAR_SCALES = 64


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


def _tolerance(Z: Array) -> float:
    # Double precision has digits to spare for a margin.
    margin = 1 if Z.dtype == jnp.float32 else 8
    # Wider designs are factored in longer blocks of rows, which round more.
    growth = 2.5 if min(Z.shape) < 64 else 4
    return margin * epsilon(Z) * (8 + max(Z.shape) ** 0.25 + growth * min(Z.shape) ** 0.5)


def by_reflections(Z: Array, norms: Array | None = None) -> Svd:
    """`norms` are the columns' norms before any projection that left rounding in them."""
    if Z.shape[1] > Z.shape[0]:
        own_norms = column_norms(Z)
        order = jnp.argsort(-own_norms)  # reflections keep small rows only after the large ones
        Q, R = _solvers.qr(Z.T[order])
        right, values, left, floor = _graded_svd(R, own_norms)
        right = matmul(Q, right)[jnp.argsort(order)]
    else:
        Q, R = _solvers.qr(Z)
        own_norms = column_norms(R)
        left, values, right, floor = _graded_svd(R, own_norms)
        left = matmul(Q, left)
    # Rank is decided on unit-norm columns: a direction is null if its columns cancel to rounding.
    cancelled = column_norms((own_norms if norms is None else norms)[:, None] * right)
    alive = values > _tolerance(Z) * jnp.maximum(cancelled, floor)
    alive &= jnp.arange(len(values)) < (own_norms > 0).sum()
    return Svd(left, jnp.where(alive, values, 0), right, jnp.asarray(_tolerance(Z), Z.dtype))


def _graded_svd(R: Array, norms: Array) -> tuple[Array, Array, Array, Array]:
    """The SVD of a square R, and the size of the errors that it spreads over all values.

    With large columns first, the QR iteration gets even the smallest singular values right to
    a few roundings of their own size. Divide and conquer is much faster but does not.
    """

    def graded() -> tuple[Array, Array, Array, Array]:
        order = jnp.argsort(-column_norms(R))
        Q, sorted_R = _solvers.qr(R[:, order])
        left, values, right = _solvers.graded_svd(sorted_R)
        return matmul(Q, left), values, right.T[jnp.argsort(order)], jnp.zeros((), R.dtype)

    def plain() -> tuple[Array, Array, Array, Array]:
        left, values, right = _solvers.svd(R)
        return left, values, right.T, norms.max()

    if len(R) <= _SMALL:
        return graded()
    smallest = jnp.where(norms > 0, norms, jnp.inf).min()
    return fall_back(norms.max() > _SIMILAR_SCALES * smallest, graded, plain)


def reflect(direction: Array, rows: Array) -> Array:
    """Apply the reflection that swaps a non-negative unit `direction` with minus the first axis."""
    normal = lax.stop_gradient(direction).at[0].add(1)
    return rows - (normal / normal[0])[:, None] * matmul(normal, rows)[None]

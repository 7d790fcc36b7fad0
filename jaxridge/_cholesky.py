"""Gram matrices: the fast route, and the test of when it is accurate enough."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._linalg import cholesky_and_inverse, matmul

# Below this many multiply-adds a Gram matrix saves less than its extra code takes to compile.
_LEAST_WORK = 20_000


def worth_a_gram_matrix(rows: int, columns: int) -> bool:
    return max(rows, columns) * min(rows, columns) ** 2 >= _LEAST_WORK


def condition_limit(x: Array) -> float:
    """Gram matrices this well conditioned give about 1e-5 in float32 and 1e-11 in float64."""
    return 300.0 if x.dtype == jnp.float32 else 1e5


class Cholesky(NamedTuple):
    """A = rootᵀ root and A⁻¹ = inverse inverseᵀ, both upper triangular."""

    root: Array
    inverse: Array
    # An estimate for A scaled to a unit diagonal, which is what limits the accuracy.
    condition: Array


def cholesky(A: Array) -> Cholesky:
    """Factor a frozen A. If it is not positive definite the condition is infinite."""
    A = lax.stop_gradient(A)
    scale = jnp.sqrt(jnp.diagonal(A))
    unit = A / (scale[:, None] * scale[None])
    root, inverse = cholesky_and_inverse(unit)
    largest = _largest_eigenvalue(lambda v: matmul(unit, v), (unit**2).sum(1))
    inverse_of_smallest = _largest_eigenvalue(
        lambda v: matmul(inverse, matmul(v, inverse)), (inverse**2).sum(1)
    )
    condition = jnp.nan_to_num(largest * inverse_of_smallest, nan=jnp.inf, posinf=jnp.inf)
    return Cholesky(root * scale[None], inverse / scale[:, None], condition)


def _largest_eigenvalue(apply: Callable[[Array], Array], promise: Array) -> Array:
    """Power iteration from the most promising coordinate."""

    def step(_: Array, v: Array) -> Array:
        return apply(v) / jnp.sqrt((v**2).sum())

    start = (jnp.arange(len(promise)) == jnp.argmax(promise)).astype(promise.dtype)
    return jnp.sqrt((lax.fori_loop(0, 3, step, start) ** 2).sum())

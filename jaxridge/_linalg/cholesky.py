"""Gram matrices: the fast route, and the test of when it is accurate enough."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.types import Shape
from jaxridge._linalg import lapack
from jaxridge._linalg.products import matmul

# Below this many multiply-adds a Gram matrix saves less than its extra code takes to compile.
_LEAST_WORK = 20_000
# Up to this size an explicit inverse is quicker than the solver calls that it replaces.
_SMALL = 128
# It is quicker too for this many right-hand sides per row.
_MANY_COLUMNS = 2


def worth_a_gram_matrix(shape: Shape, least: int = _LEAST_WORK) -> bool:
    return max(shape) * min(shape) ** 2 >= least


def condition_limit(x: Array) -> float:
    """Gram matrices this well conditioned give about 1e-5 in float32 and 1e-11 in float64."""
    return 300.0 if x.dtype == jnp.float32 else 1e5


class Cholesky(NamedTuple):
    """A = rootᵀ root, with an upper triangular root."""

    root: Array
    small_inverse: Array | None
    # An estimate for A scaled to a unit diagonal, which is what limits the accuracy.
    condition: Array

    def inverse(self) -> Array:
        """Of the root."""
        if self.small_inverse is not None:
            return self.small_inverse
        return lapack.divide_upper(self.root, jnp.eye(len(self.root), dtype=self.root.dtype))

    def solve(self, B: Array) -> Array:
        """A⁻¹B, frozen."""
        if self.small_inverse is None and B.shape[1] < _MANY_COLUMNS * len(B):
            return lapack.cholesky_solve(self.root, B)
        inverse = self.inverse()
        return matmul(inverse, matmul(inverse.T, lax.stop_gradient(B)))


def cholesky(A: Array) -> Cholesky:
    """Factor a frozen A. If it is not positive definite the condition is infinite."""
    A = lax.stop_gradient(A)
    if len(A) <= _SMALL:
        root, inverse = lapack.cholesky_and_inverse(A)
    else:
        root, inverse = lapack.cholesky(A), None
    factor, scale = Cholesky(root, inverse, A[0, 0]), jnp.sqrt(jnp.diagonal(A))[:, None]
    largest = _largest_eigenvalue(lambda v: matmul(A, v / scale) / scale, scale)
    condition = largest * _largest_eigenvalue(lambda v: scale * factor.solve(scale * v), scale)
    return factor._replace(condition=jnp.nan_to_num(condition, nan=jnp.inf, posinf=jnp.inf))


def _largest_eigenvalue(apply: Callable[[Array], Array], like: Array) -> Array:
    """Three steps of power iteration, from a fixed vector that no data is likely to miss.

    Only a condition far past every limit overflows.
    """
    start = np.random.default_rng(0).normal(size=like.shape).astype(like.dtype)
    last = apply(apply(jnp.asarray(start / np.linalg.norm(start))))[:, 0]
    following = apply(last[:, None])[:, 0]
    return jnp.sqrt(matmul(following, following) / matmul(last, last))

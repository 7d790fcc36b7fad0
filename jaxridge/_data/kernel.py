"""A kernel matrix in place of a design."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.checks import as_array, is_traced, poison, require_axes, require_shape
from jaxridge._core.pytrees import pytree, set_fields
from jaxridge._core.types import ArrayLike
from jaxridge._data.checked import checked
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows
from jaxridge._linalg import lapack
from jaxridge._linalg.arrays import unit_of

# Eigenvalues down to this, relative to the size of K, pass for rounding. It allows for a kernel
# that was computed in float32.
_NEGATIVE = 1e-5


@pytree
class Kernel:
    """Stands in for `X`, and makes a fit kernel ridge regression.

    `coef` is then the dual coefficients, and the features of a new point are its kernel with the
    n training points. With `K = X @ X.T`, every prediction, error and score is that of `X`.

    Args:
        K: `(n, n)`, symmetric and positive semi-definite. Derivatives reach it.

    >>> K = jnp.exp(-((X[:, None] - X[None]) ** 2).sum(2) / 20)
    >>> ridge.fit(ridge.Kernel(K), y, 1e-3).predict(K[:2])
    Array([0.185, 0.700], dtype=float32)
    """

    K: Array

    def __init__(self, K: ArrayLike) -> None:
        K = as_array("K", K)
        require_axes("K", K.shape, "n, n")
        require_shape("K", K.shape, [K.shape[:1] * 2], "it is the kernel of n points")
        set_fields(self, K=K)


@checked(undefined="K is not a kernel matrix: it is indefinite or asymmetric beyond rounding")
def _verdict(X: Problem) -> Array:
    K = lax.stop_gradient(X.X.values)
    K /= unit_of(K)
    margin = _NEGATIVE * (jnp.sqrt((K**2).sum()) + len(K) ** 0.5)
    root = lapack.cholesky(K + margin * jnp.eye(len(K), dtype=K.dtype))
    valid = jnp.isfinite(root[-1, -1]) & (jnp.abs(K - K.T).max() < 100 * _NEGATIVE)
    return poison(jnp.ones((), K.dtype), valid)


def require_kernel(problem: Problem) -> Problem:
    """Raise unless it holds a kernel matrix, or under a trace make that NaN."""
    if problem.penalty.gamma is not None:
        raise ValueError("tikhonov has no meaning for a Kernel, whose penalty is its own norm")
    if problem.shape[0] < 2:
        raise ValueError("a Kernel needs at least two points")
    verdict = _verdict(X=problem)
    return replace(problem, X=Rows(problem.X.values * verdict)) if is_traced(verdict) else problem

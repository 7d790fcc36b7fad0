"""Differentiable Gaussian draws."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import fall_back
from jaxridge._core.types import Shape
from jaxridge._linalg.arrays import epsilon
from jaxridge._linalg.autodiff import safe_sqrt
from jaxridge._linalg.cholesky import cholesky


def as_shape(shape: int | Shape) -> Shape:
    return (shape,) if isinstance(shape, int) else tuple(shape)


@jax.jit
def with_noise(key: Array, X: Array, mean: Array, noise_var: Array) -> tuple[Array, Array, Array]:
    """A model's `(X, y, mean)`."""
    scale = jnp.broadcast_to(safe_sqrt(noise_var.astype(mean.dtype)), mean.shape)
    return X, mean + scale * jax.random.normal(key, mean.shape, mean.dtype), mean


def covariance_root(cov: Array) -> Array:
    """An upper triangular U with UᵀU = cov. Where cov is singular, rows of U are zero."""
    cov = (cov + cov.T) / 2
    floor = 4 * len(cov) ** 0.5 * epsilon(cov) * jnp.diagonal(cov)

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        spent = rest[j, j] <= floor[j]
        row = rest[j] / jnp.sqrt(jnp.where(spent, 1, rest[j, j]))
        row = jnp.where(spent | (jnp.arange(len(cov)) < j), 0, row)
        return rest - row[:, None] * row[None], row

    return fall_back(
        cholesky(cov).condition * epsilon(cov) > 0.01,
        lambda: lax.scan(eliminate, cov, jnp.arange(len(cov)))[1],
        lambda: jnp.linalg.cholesky(cov, upper=True),
    )

"""Full-precision products, and small operations on rows."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

# Rounding on repeated values, such as those of dummy variables, adds up along a sum until a null
# direction passes for data. So long sums are cut into runs of about this length.
_FLOAT32_RUN = 2048

# A GPU's default float32 product keeps about three digits.
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def matmul(A: Any, B: Any) -> Array:
    if A.ndim == B.ndim == 2 and A.dtype == jnp.float32 and len(B) >= 4 * _FLOAT32_RUN:
        runs = A.shape[1] // max(_FLOAT32_RUN, 4 * min(len(A), B.shape[1]))
        if runs > 1:
            size = -(-len(B) // runs)
            A, B = (pad_to(x, runs * size).reshape(runs, size, x.shape[1]) for x in (A.T, B))
            return einsum("rsi,rsj->rij", A, B).sum(0)
    return jnp.matmul(A, B, precision=lax.Precision.HIGHEST)


def epsilon(x: Any) -> float:
    return float(jnp.finfo(x.dtype).eps)


def power_of_two(sizes: Array) -> Array:
    """The nearest to each size, or 1 for zero: a frozen unit that divides without rounding."""
    info = jnp.finfo(sizes.dtype)
    sizes = jnp.minimum(lax.stop_gradient(sizes), 1 / info.tiny)
    return lax.reduce_precision(jnp.where(sizes > 0, sizes, 1), info.nexp, 0)


def weigh(weights: Array | None, rows: Array) -> Array:
    """Multiply each row by its weight; None stands for all ones."""
    return rows if weights is None else jnp.expand_dims(weights, range(1, rows.ndim)) * rows


def sqrt_or_none(weights: Array | None) -> Array | None:
    return None if weights is None else jnp.sqrt(weights)


def pad_to(x: Array, *shape: int) -> Array:
    """Append zeros until the leading axes have at least the given sizes."""
    sizes = shape + x.shape[len(shape) :]
    return jnp.pad(x, [(0, max(size - have, 0)) for size, have in zip(sizes, x.shape, strict=True)])


def resize(x: Array, *shape: int) -> Array:
    """Pad or crop the leading axes to the given sizes."""
    return pad_to(x, *shape)[tuple(map(slice, shape))]

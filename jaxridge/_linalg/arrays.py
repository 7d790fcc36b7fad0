"""Weigh, pad and rescale arrays. XLA flushes what is subnormal to zero, so units matter."""

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.types import AnyArray


def epsilon(x: AnyArray) -> float:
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


def pad_to(x: AnyArray, *shape: int) -> Array:
    """Append zeros until the leading axes have at least the given sizes."""
    sizes = shape + x.shape[len(shape) :]
    return jnp.pad(x, [(0, max(size - have, 0)) for size, have in zip(sizes, x.shape, strict=True)])


def resize(x: Array, *shape: int) -> Array:
    """Pad or crop the leading axes to the given sizes."""
    return pad_to(x, *shape)[tuple(map(slice, shape))]


def unit_of(x: Array, axis: int | None = None) -> Array:
    """A power of two near the largest entry, or near that of each slice along `axis`."""
    return power_of_two(jnp.abs(x).max(axis, keepdims=axis is not None))


def times_square(x: Array, unit: Array) -> Array:
    """x·unit², also where unit² itself is out of range."""
    # XLA would regroup the factors.
    return lax.optimization_barrier(x * unit) * unit


def too_small_to_square(x: Array) -> Array:
    """Whether sums of products of such entries may lose terms to underflow."""
    return jnp.abs(x).max() < float(jnp.finfo(x.dtype).tiny) ** 0.375

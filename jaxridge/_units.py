"""Keep squares in range, whatever the units of the data. XLA flushes what is subnormal to zero."""

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._linalg import power_of_two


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

"""Map over a long axis in pieces, so that memory stays bounded, under `grad` too."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.host import on_cpu
from jaxridge._core.types import PyTree
from jaxridge._linalg.autodiff import graft

# Temporaries of about this many numbers stay in cache on a CPU and still fill a GPU.
_NUMBERS_ON_A_CPU = 2**21
_NUMBERS_ON_AN_ACCELERATOR = 2**27


def even_size(total: int, most: int) -> int:
    """The size, at most `most`, that splits `total` into the fewest pieces with least padding."""
    pieces = -(-total // max(most, 1))
    return -(-total // pieces)


def map_chunks(fn: Callable[[PyTree], PyTree], xs: PyTree, most: int) -> PyTree:
    """`fn` maps leading axes to leading axes; give it at most `most` entries at a time.

    The last chunk repeats the final entry, since a remainder would compile `fn` twice.
    """
    total = len(jax.tree.leaves(xs)[0])
    size = even_size(total, most)
    if size == total:
        return fn(xs)
    count = -(-total // size)

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, count * size - total)] + [(0, 0)] * (x.ndim - 1), mode="edge")
        return padded.reshape(count, size, *x.shape[1:])

    results = lax.map(jax.checkpoint(fn, prevent_cse=False), jax.tree.map(split, xs))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:total], results)


def each(fn: Callable[[PyTree], PyTree], xs: PyTree) -> PyTree:
    """`lax.map`, without a loop for a single entry."""
    if len(jax.tree.leaves(xs)[0]) > 1:
        return lax.map(fn, xs)
    return jax.tree.map(lambda x: x[None], fn(jax.tree.map(lambda x: x[0], xs)))


def _most_at_once(numbers_each: int) -> int:
    return (_NUMBERS_ON_A_CPU if on_cpu() else _NUMBERS_ON_AN_ACCELERATOR) // numbers_each


def map_penalties(
    fn: Callable[[PyTree], PyTree], a: PyTree, numbers_each: int, more_for_derivatives: int = 0
) -> PyTree:
    """Apply `fn` to a grid of penalties, each of which needs about `numbers_each` temporaries.

    If derivatives need far more, they alone are taken in smaller chunks.
    """
    most = min(_most_at_once(numbers_each), len(jax.tree.leaves(a)[0]))
    fewer = max(_most_at_once(numbers_each + more_for_derivatives), 1)
    values = map_chunks(fn, a, most)
    return values if 2 * fewer > most else jax.tree.map(graft, values, map_chunks(fn, a, fewer))

"""Sums over a short axis, in the forms that XLA fuses with the work around them."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.host import on_cpu
from jaxridge._linalg.products import matmul

# On a CPU, XLA vectorises a reduction of two or more operands over at most this many entries.
_LONGEST_RUN = 16
# On a GPU, one thread takes a whole sum of up to this many.
_LONGEST_IN_A_THREAD = 28


def foldable(size: int) -> int:
    """The next length that `fold` splits into even runs."""
    step = 1 if not on_cpu() else 4 if size <= 40 else 8
    return -(-size // step) * step


def stored(x: Array) -> Array:
    """`x`, computed once. On a CPU, XLA would copy its formula into each `fold` that reads it.

    Such a loop is then too long to vectorise. A division is never copied, unless XLA knows the
    divisor.
    """
    one = lax.optimization_barrier(np.ones((), x.dtype))
    return x / jnp.where(x > 0, one, 1) if on_cpu() else x


def fold(
    terms: Sequence[Array],
    op: Callable[[Array, Array], Array] = lax.add,
    unit: int = 0,
    longest: int = _LONGEST_RUN,
) -> Sequence[Array]:
    """Reduce the first axis of several arrays of one shape, in one pass over them.

    The longer their formulas, the shorter the `longest` run that a CPU vectorises.
    """
    size, start = len(terms[0]), np.array(unit, terms[0].dtype)
    if not on_cpu() and (size > _LONGEST_IN_A_THREAD or len(terms) == 1):
        return [lax.reduce(x, start, op, (0,)) for x in terms]
    if len(terms) == 1 and size % 2 == 0:
        return [op(*fold(jnp.split(terms[0], 2), op, unit, longest))]

    def reduce(terms: Sequence[Array], axis: int) -> Sequence[Array]:
        starts = (start,) * len(terms)
        return lax.reduce(tuple(terms), starts, lambda a, b: tuple(map(op, a, b)), (axis,))

    if on_cpu() and size > longest:
        run = next(run for run in range(longest, 0, -1) if size % run == 0)
        terms = reduce([x.reshape(-1, run, *x.shape[1:]) for x in terms], 1)
    return reduce(terms, 0)


def squared_misses(targets: Array, A: Array, B: Array) -> Array:
    """The squared norm of each column of `targets` − A B."""
    if on_cpu() or len(B) > _LONGEST_IN_A_THREAD:
        return fold([(targets - matmul(A, B)) ** 2])[0]
    # Written out, the product is never stored.
    terms = (A[:, i : i + 1] * B[i : i + 1] for i in range(len(B)))
    return (functools.reduce(jnp.subtract, terms, targets) ** 2).sum(0)

"""Fallbacks that an eager call compiles only once it meets one.

Each has a depth. An eager call is first compiled without any, and gives NaN where one was needed.
It is then compiled one depth further, and remembers that for inputs of the same shapes. Under a
user's trace nothing can be tried again, so all are compiled in.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxridge._core.branching import fall_back
from jaxridge._core.checks import is_eager, poison
from jaxridge._core.types import PyTree

# Whether its result can be trusted, and a function that finishes the work.
type Attempt[T] = tuple[Array | bool, Callable[[], T]]

DEEPEST = 2

_depth = jax.make_user_context(DEEPEST)
_left_out = threading.local()


def compiles(depth: int) -> bool:
    """Whether fallbacks of this depth are wanted. If not, give NaN where one is needed."""
    if depth > _depth.value:
        _left_out.depth = min(depth, getattr(_left_out, "depth", DEEPEST))
    return depth <= _depth.value


def fall_back_lazily[T](
    needed: Array,
    careful: Callable[[], T],
    fast: Callable[[], T],
    depth: int = 1,
    spoil: Callable[[T, Array], T] = poison,
) -> T:
    """`fall_back`, where what `spoil` does to `fast` reaches the result of the whole call."""
    return fall_back(needed, careful, fast) if compiles(depth) else spoil(fast(), ~needed)


def first_trusted[T](
    routes: Sequence[Callable[[], Attempt[T]]], spoil: Callable[[T, Array], T] = poison
) -> T:
    """The result of the first route that vouches for it, or else of the last."""

    def from_place(place: int) -> T:
        trusted, finish = routes[place]()
        if place == len(routes) - 1:
            return finish()
        rest, depth = partial(from_place, place + 1), min(place + 1, DEEPEST)
        return fall_back_lazily(jnp.logical_not(trusted), rest, finish, depth, spoil)

    return from_place(0)


class Deepening:
    """Jit `fn(inputs) -> (result, good, a part of the result that shows any NaN)`."""

    def __init__(self, fn: Callable[[dict], tuple], static: Sequence[str]) -> None:
        def attempt(depth: int, /, **inputs: PyTree) -> tuple:
            outer, _left_out.depth = getattr(_left_out, "depth", DEEPEST), DEEPEST
            with _depth(depth):
                result, good, witness = fn(inputs)
            following, _left_out.depth = _left_out.depth, min(outer, _left_out.depth)
            if depth < DEEPEST:
                good &= ~jnp.isnan(witness).any()
            return result, {following: good}  # a key is static

        # Inlined, so that `tune` sees which steps do not depend on λ.
        self.attempt = jax.jit(attempt, static_argnums=0, static_argnames=static, inline=True)
        self.depths: dict[Hashable, int] = {}

    def __call__(self, inputs: dict, diagnose: Callable[[], None]) -> tuple[PyTree, Array]:
        """`diagnose` raises if the inputs are to blame for a result that is not good."""
        eager, first = is_eager(inputs), _depth.value
        if eager:
            first = self.depths.get(_signature(inputs), 0) if self.depths else 0
        depth = first
        while True:
            result, verdict = self.attempt(depth, **inputs)
            ((following, good),) = verdict.items()
            if eager and good:
                if depth > first:
                    self.depths[_signature(inputs)] = depth
                return result, good
            diagnose()
            if not eager or depth == DEEPEST:
                return result, good
            depth = following


def _signature(inputs: dict) -> Hashable:
    leaves, structure = jax.tree.flatten(inputs)
    return structure, *((x.shape, x.dtype) if hasattr(x, "shape") else x for x in leaves)

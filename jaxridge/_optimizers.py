"""The default optimisers of `tune`. Both take a loss scaled to about unit curvature in log λ."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

# The longest step in log λ. Longer ones land on the plateaus at either end, and stall there.
_LONGEST_STEP = 2.0


class _SecantState(NamedTuple):
    low: Array
    high: Array
    position: Array
    slope: Array


def bracketed_secant(low: Array, high: Array) -> optax.GradientTransformation:
    """Find where each entry's own slope crosses zero, between `low` and `high`.

    It reads no loss values, which near a minimum keep only half of their digits.
    """

    def init(position: Any) -> _SecantState:
        return _SecantState(low, high, position, jnp.zeros_like(position))

    def update(slope: Any, state: Any, position: Any = None) -> tuple[Array, _SecantState]:
        low = jnp.where(slope < 0, position, state.low)
        high = jnp.where(slope > 0, position, state.high)
        curvature = (slope - state.slope) / (position - state.position)
        target = position - slope / jnp.where(position == state.position, 1, curvature)
        target = jnp.where((low <= target) & (target <= high), target, (low + high) / 2)
        return target - position, _SecantState(low, high, position, slope)

    return optax.GradientTransformation(init, update)


def cautious_lbfgs() -> optax.GradientTransformation:
    def shorten(step: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        longest = jnp.stack([jnp.abs(x).max() for x in jax.tree.leaves(step)]).max()
        # Where the loss is concave, L-BFGS can point uphill.
        sign = jnp.where(optax.tree.vdot(step, extra["grad"]) > 0, -1, 1).astype(longest.dtype)
        return jax.tree.map(
            lambda x: sign * x / jnp.maximum(1, longest / _LONGEST_STEP), step
        ), state

    search = optax.scale_by_backtracking_linesearch(
        12, decrease_factor=0.4, increase_factor=jnp.inf
    )
    return optax.chain(
        optax.lbfgs(1.0, memory_size=20, linesearch=None),
        optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), shorten),
        search,
    )

"""The default optimisers of `tune`. Both take a loss scaled to about unit curvature in log λ."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxridge._core.branching import tied_to
from jaxridge._core.types import PyTree

# The longest step in log λ. Longer ones land on the plateaus at either end, and stall there.
_LONGEST_STEP = 2.0
# A step shrinks by this, this often at most, until it gains this share of what its slope promises.
_SHRINK, _MOST_RETREATS, _ENOUGH_GAIN = 0.4, 12, 1e-4


class _SecantState(NamedTuple):
    low: Array
    high: Array
    position: Array
    slope: Array


def bracketed_secant(low: Array, high: Array) -> optax.GradientTransformation:
    """Find where each entry's own slope crosses zero, between `low` and `high`.

    It reads no loss values, which near a minimum keep only half of their digits.
    """

    def init(position: PyTree) -> _SecantState:
        return _SecantState(low, high, position, jnp.zeros_like(position))

    def update(slope: PyTree, state: PyTree, position: PyTree = None) -> tuple[Array, _SecantState]:
        low = jnp.where(slope < 0, position, state.low)
        high = jnp.where(slope > 0, position, state.high)
        curvature = (slope - state.slope) / (position - state.position)
        target = position - slope / jnp.where(position == state.position, 1, curvature)
        target = jnp.where((low <= target) & (target <= high), target, (low + high) / 2)
        return target - position, _SecantState(low, high, position, slope)

    return optax.GradientTransformation(init, update)


def _backtrack(
    step: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
) -> tuple[PyTree, PyTree]:
    """Armijo's line search. That of optax cannot run inside `shard_map`."""
    value, slope = extra["value"], optax.tree.vdot(step, extra["grad"])

    def unfinished(trial: tuple) -> Array:
        tries, _, excess = trial
        return ~(excess <= 0) & (tries <= _MOST_RETREATS)

    def retreat(trial: tuple) -> tuple:
        tries, rate, _ = trial
        rate = jnp.where(tries > 0, _SHRINK * rate, rate)
        reached = extra["value_fn"](optax.tree.add_scale(params, rate, step))
        return tries + 1, rate, reached - value - _ENOUGH_GAIN * rate * slope

    first = jnp.zeros((), jnp.int32), jnp.ones_like(value), jnp.full_like(value, jnp.inf)
    _, rate, excess = lax.while_loop(unfinished, retreat, tied_to(value, first))
    return optax.tree.scale(jnp.where(jnp.isfinite(excess), rate, 0), step), state


def cautious_lbfgs() -> optax.GradientTransformation:
    def shorten(
        step: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, PyTree]:
        longest = jnp.stack([jnp.abs(x).max() for x in jax.tree.leaves(step)]).max()
        # Where the loss is concave, L-BFGS can point uphill.
        sign = jnp.where(optax.tree.vdot(step, extra["grad"]) > 0, -1, 1).astype(longest.dtype)
        return jax.tree.map(
            lambda x: sign * x / jnp.maximum(1, longest / _LONGEST_STEP), step
        ), state

    return optax.chain(
        optax.lbfgs(1.0, memory_size=20, linesearch=None),
        optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), shorten),
        optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), _backtrack),
    )

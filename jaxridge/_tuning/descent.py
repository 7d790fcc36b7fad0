"""The second half of tuning: run an optax optimiser from the valley that the scan found."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxridge._core.branching import tied_to
from jaxridge._core.types import PyTree
from jaxridge._linalg.arrays import epsilon
from jaxridge._tuning.optimizers import bracketed_secant, cautious_lbfgs
from jaxridge._tuning.scan import Search, Valley

_STEPS_KEPT = 32
# Of the loss, in one step of L-BFGS.
_NEGLIGIBLE_GAIN = 1e-9


class Descent(NamedTuple):
    step: Array
    position: Array
    optimizer_state: optax.OptState
    previous: tuple[Array, Array]  # position and slope
    best: Array
    loss: Array
    converged: Array
    stopped: Array
    # Whether L-BFGS forgets its past before the next step.
    restarts: Array
    path: tuple[Array, Array]


class _Rules(NamedTuple):
    """How a descent steps and when it stops. Slopes are divided by the valley's curvature."""

    search: Search
    valley: Valley
    low: Array
    high: Array

    @property
    def eps(self) -> float:
        return max(self.search.loss_epsilon, epsilon(self.low))

    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        search, chosen = self.search, self.search.optimizer
        if chosen is None and search.separate:
            chosen = bracketed_secant(*map(search.unravel, self.valley.bracket))
        return optax.with_extra_args_support(cautious_lbfgs() if chosen is None else chosen)

    def scaled(self, value: Array, stopped: Array) -> Array:
        """The loss that the optimiser sees."""
        change = jnp.nan_to_num((value - self.valley.loss) / self.valley.curvature, nan=jnp.inf)
        # A problem that has stopped, perhaps at a NaN, must not hold up the others' line searches.
        return jnp.where(stopped, 0, change).sum()

    def inward(self, position: Array, slope: Array) -> Array:
        blocked = ((position <= self.low) & (slope > 0)) | ((position >= self.high) & (slope < 0))
        return jnp.where(blocked, 0, slope / self.valley.curvature)

    def judge(self, state: Descent, value: Array, slope: Array) -> Descent:
        """`state` with its best point and flags brought up to date for its own position."""
        search, valley, eps = self.search, self.valley, self.eps
        size, default = jnp.abs(valley.loss) / valley.curvature, search.optimizer is None
        # Line searches compare losses, so they cannot take the slope below its square root.
        by_slope = search.separate and default
        precision = eps**0.5 / 10 if by_slope else eps**0.5 * (1 + jnp.sqrt(size))
        flat_enough = precision + 4 * eps * size

        steepest = search.per_problem(jnp.max, jnp.abs(slope))
        moved = search.per_problem(jnp.max, jnp.abs(state.position - state.previous[0]))
        arrived, restarts = steepest <= flat_enough, state.restarts
        if search.separate:
            arrived |= (moved <= precision) & (by_slope | (slope * state.previous[1] < 0))
        elif default:
            # A λ on its way to zero or infinity gains ever less, and would never arrive.
            negligible = max(eps, _NEGLIGIBLE_GAIN) * (jnp.abs(value) + valley.curvature)
            stalled = (state.step > 2) & (jnp.abs(state.loss - value) <= negligible)
            # A memory of concave ground can stall it too, so only a steepest descent may decide.
            arrived, restarts = arrived | (stalled & restarts), (stalled | (moved == 0)) & ~restarts
        slack = jnp.where(arrived, eps**0.75 * (jnp.abs(state.loss) + valley.curvature), 0)
        better = ~state.stopped & jnp.isfinite(value) & (value <= state.loss + slack)

        sound = jnp.isfinite(value) & search.per_problem(jnp.all, jnp.isfinite(slope))
        stuck = ((moved == 0) & ~restarts) | ~sound
        arrived |= stuck & (steepest <= 30 * flat_enough)
        plateau = search.per_problem(
            jnp.any, (valley.best <= self.low) | (valley.best >= self.high)
        )
        return state._replace(
            best=jnp.where(better, state.position, state.best),
            loss=jnp.where(better, value, state.loss),
            converged=jnp.where(
                state.stopped, state.converged, arrived & sound & (better | plateau)
            ),
            stopped=state.stopped | arrived | stuck,
            restarts=restarts,
        )


def _with_path(state: Descent, lam: Array, value: Array) -> Descent:
    """Later entries of the path repeat the latest step."""
    later = jnp.arange(_STEPS_KEPT, dtype=jnp.int32) >= state.step
    kept = later[:, None] & ~state.stopped[None]
    lams, losses = state.path
    return state._replace(
        path=(jnp.where(kept, lam[None], lams), jnp.where(kept, value[None], losses))
    )


def descend(search: Search, prepared: list, valley: Valley, low: Array, high: Array) -> Descent:
    rules = _Rules(search, valley, low, high)
    optimizer = rules.optimizer()

    def value_fn(stopped: Array, lam: PyTree) -> Array:
        position = ravel_pytree(lam)[0]
        position = jnp.where(stopped, lax.stop_gradient(position), position)
        # Unlike `clip`, this keeps the whole slope on a bound.
        inside = jnp.where(position < low, low, jnp.where(position > high, high, position))
        return rules.scaled(search.objective(inside, prepared), stopped)

    def step(state: Descent) -> Descent:
        position = state.position
        value, slope = search.value_and_slope(position, prepared)
        slope = rules.inward(position, slope)
        state = _with_path(state, jnp.exp(search.per_problem(jnp.mean, position)), value)
        state = rules.judge(state, value, slope)
        slope = jnp.where(state.stopped, 0, slope)
        stopped = state.stopped
        grad, at = search.unravel(slope), search.unravel(position)
        memory = state.optimizer_state
        if not search.separate and search.optimizer is None:
            memory = optax.tree.where(state.restarts[0], optimizer.init(at), memory)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its step count with floats
            change, optimizer_state = optimizer.update(
                grad,
                memory,
                at,
                value=rules.scaled(value, stopped),
                grad=grad,
                value_fn=lambda lam: value_fn(stopped, lam),
            )
        target = jnp.clip(position + ravel_pytree(change)[0], low, high)
        return state._replace(
            step=state.step + 1,
            position=jnp.where(state.stopped, position, target),
            optimizer_state=optimizer_state,
            previous=(position, slope),
        )

    path = jnp.full((_STEPS_KEPT, len(valley.loss)), jnp.nan, low.dtype)
    initial = Descent(
        step=jnp.zeros((), jnp.int32),
        position=valley.start,
        optimizer_state=optimizer.init(search.unravel(valley.start)),
        previous=(jnp.full_like(low, jnp.inf), jnp.zeros_like(low)),
        best=valley.best,
        loss=valley.loss,
        converged=jnp.zeros_like(valley.loss, bool),
        stopped=~jnp.isfinite(valley.loss),
        restarts=jnp.zeros_like(valley.loss, bool),
        path=(path, path),
    )
    return lax.while_loop(
        lambda state: (state.step < search.max_steps) & ~state.stopped.all(),
        step,
        tied_to(low, initial),
    )

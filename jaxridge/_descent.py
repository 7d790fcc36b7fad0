"""The second half of tuning: run an optax optimiser from the valley that the scan found."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxridge._linalg import epsilon
from jaxridge._optimizers import bracketed_secant, cautious_lbfgs
from jaxridge._scan import Search, Valley

_STEPS_KEPT = 32
# Of the loss, in one step of L-BFGS.
_NEGLIGIBLE_GAIN = 1e-9


class Descent(NamedTuple):
    step: Array
    position: Array
    optimizer_state: Any
    previous: tuple[Array, Array]  # position and slope
    best: Array
    loss: Array
    converged: Array
    stopped: Array
    path: tuple[Array, Array]


def descend(search: Search, closure: list, valley: Valley, low: Array, high: Array) -> Descent:
    eps = max(search.loss_epsilon, epsilon(low))
    hopeless = ~jnp.isfinite(valley.loss)
    optimizer = search.optimizer
    if optimizer is None:
        optimizer = (
            bracketed_secant(*map(search.unravel, valley.bracket))
            if search.separate
            else cautious_lbfgs()
        )
    optimizer = optax.with_extra_args_support(optimizer)
    size = jnp.abs(valley.loss) / valley.curvature
    # Line searches compare losses, so they cannot take the slope below its square root.
    by_slope = search.separate and search.optimizer is None
    precision = eps**0.5 / 10 if by_slope else eps**0.5 * (1 + jnp.sqrt(size))
    flat_enough = precision + 4 * eps * size
    settles = max(eps, _NEGLIGIBLE_GAIN) if not search.separate and search.optimizer is None else 0

    def inward(position: Array, slope: Array) -> Array:
        return jnp.where(
            ((position <= low) & (slope > 0)) | ((position >= high) & (slope < 0)), 0, slope
        )

    def scaled(value: Array) -> Array:
        # A problem without any finite loss must not hold up the line searches of its batch.
        return jnp.where(
            hopeless, 0, jnp.nan_to_num((value - valley.loss) / valley.curvature, nan=jnp.inf)
        ).sum()

    def value_fn(lam: Any) -> Array:
        position = ravel_pytree(lam)[0]
        return scaled(
            search.objective(
                jnp.where(position < low, low, jnp.where(position > high, high, position)),
                closure,
            )
        )

    def step(state: Descent) -> Descent:
        position = state.position
        value, slope = search.value_and_slope(position, closure)
        slope = inward(position, slope / valley.curvature)
        sound = jnp.isfinite(value) & search.per_problem(jnp.all, jnp.isfinite(slope))
        arrived = search.per_problem(jnp.max, jnp.abs(slope)) <= flat_enough
        moved = search.per_problem(jnp.max, jnp.abs(position - state.previous[0]))
        if search.separate:
            arrived |= (moved <= precision) & (by_slope | (slope * state.previous[1] < 0))
        if settles:
            # A λ on its way to zero or infinity gains ever less, and would never arrive.
            arrived |= (state.step > 2) & (
                jnp.abs(state.loss - value) <= settles * (jnp.abs(value) + valley.curvature)
            )
        slack = jnp.where(arrived, eps**0.75 * (jnp.abs(state.loss) + valley.curvature), 0)
        better = ~state.stopped & jnp.isfinite(value) & (value <= state.loss + slack)
        stuck = (moved == 0) | ~sound
        arrived |= stuck & (search.per_problem(jnp.max, jnp.abs(slope)) <= 30 * flat_enough)
        stopped = state.stopped | arrived | stuck
        slope = search.unravel(jnp.where(stopped, 0, slope))
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its step count with floats
            change, optimizer_state = optimizer.update(
                slope,
                state.optimizer_state,
                search.unravel(position),
                value=scaled(value),
                grad=slope,
                value_fn=value_fn,
            )
        # Later entries of the path repeat the latest step.
        later = jnp.arange(_STEPS_KEPT, dtype=jnp.int32) >= state.step
        kept = later[:, None] & ~state.stopped[None]
        now = jnp.exp(search.per_problem(jnp.mean, position)), value
        return Descent(
            state.step + 1,
            jnp.where(stopped, position, jnp.clip(position + ravel_pytree(change)[0], low, high)),
            optimizer_state,
            (position, ravel_pytree(slope)[0]),
            jnp.where(better, position, state.best),
            jnp.where(better, value, state.loss),
            jnp.where(state.stopped, state.converged, arrived & sound & (better | on_plateau)),
            stopped,
            tuple(jnp.where(kept, x[None], old) for x, old in zip(now, state.path, strict=True)),  # type: ignore[arg-type]
        )

    on_plateau = search.per_problem(jnp.any, (valley.best <= low) | (valley.best >= high))
    path = jnp.full((_STEPS_KEPT, len(valley.loss)), jnp.nan, low.dtype)
    initial = Descent(
        jnp.zeros((), jnp.int32),
        valley.start,
        optimizer.init(search.unravel(valley.start)),
        (jnp.full_like(low, jnp.inf), jnp.zeros_like(low)),
        valley.best,
        valley.loss,
        jnp.zeros_like(hopeless),
        hopeless,
        (path, path),
    )
    return lax.while_loop(
        lambda state: (state.step < search.max_steps) & ~state.stopped.all(), step, initial
    )

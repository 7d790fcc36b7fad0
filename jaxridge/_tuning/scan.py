"""The first half of tuning: scan log λ for the lowest valley."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxridge._core.checks import is_traced
from jaxridge._core.types import PyTree
from jaxridge._linalg.chunks import map_chunks

# Half decades from 1e-20 to 1e20, and longer steps on to 1e-30 and 1e30.
SCAN = math.log(10) * np.r_[-30:-20:2, -20:20.1:0.5, 22:31:2]
_SCANNED_AT_ONCE = 16


class Search(NamedTuple):
    """Positions are flat vectors of log λ."""

    objective: Callable[[Array, list], Array]
    unravel: Callable[[Array], PyTree]
    separate: bool
    # Separate problems get all their slopes from one forward pass, which compiles much faster.
    forward: bool
    # How many points to scan between bounds, or None without bounds.
    points: int | None
    optimizer: optax.GradientTransformation | None
    max_steps: int
    loss_epsilon: float

    def per_problem(self, reduce: Callable[..., Array], x: Array) -> Array:
        return x if self.separate else reduce(x, axis=-1, keepdims=True)

    def value_and_slope(self, position: Array, prepared: list) -> tuple[Array, Array]:
        def loss(position: Array) -> Array:
            return self.objective(position, prepared)

        if self.forward:
            return jax.jvp(loss, (position,), (jnp.ones_like(position),))
        value, pull = jax.vjp(loss, position)
        return value, pull(jnp.ones_like(value))[0]


class Valley(NamedTuple):
    """Where the scan found the loss lowest. Losses have one entry per separate problem."""

    best: Array
    loss: Array
    start: Array
    curvature: Array
    bracket: tuple[Array, Array]


def points_between(low: Array, high: Array) -> int:
    """Half a decade apart, as without bounds, if the bounds are known."""
    if is_traced((low, high)):
        return len(SCAN)
    return int(np.clip(2 * (np.log10(high).max() - np.log10(low).min()) + 2, 16, 2 * len(SCAN)))


def scan_levels(points: int | None, first: Array, last: Array) -> Array:
    """The values of log λ that each problem tries, `(points, problems)`, from its two ends."""
    if points is None:
        inner = jnp.tile(SCAN[1:-1, None].astype(first.dtype), (1, len(first)))
        return jnp.concatenate([first[None], inner, last[None]])
    fraction = jnp.linspace(0, 1, points, dtype=first.dtype)[:, None]
    return first[None] * (1 - fraction) + last[None] * fraction


def scan(
    search: Search, prepared: list, start: Array, low: Array, high: Array, losses: Array | None
) -> tuple[Valley, Array, Array]:
    """`losses` are those at the `scan_levels`, if the caller has a faster way to them."""
    shape = start - search.per_problem(jnp.mean, start)
    ends = (low, high) if search.points is None else (low - shape, high - shape)
    first, last = search.per_problem(jnp.min, ends[0]), search.per_problem(jnp.max, ends[1])
    levels = scan_levels(search.points, first, last)

    def at(level: Array) -> Array:
        return jnp.clip(level + shape, low, high)

    if losses is None:
        # With many separate problems, one point of the scan is a large job already.
        at_once = max(1, _SCANNED_AT_ONCE // levels.shape[1])
        objective = jax.vmap(lambda level: search.objective(at(level), prepared))
        losses = map_chunks(objective, levels, at_once)
    usable = jnp.where(jnp.isfinite(losses), losses, jnp.inf)

    # A parabola through each dip ranks the valleys better than their sampled points do.
    gaps = jnp.diff(levels, axis=0)
    slopes = jnp.diff(usable, axis=0) / gaps
    bend = 2 * jnp.diff(slopes, axis=0) / (gaps[1:] + gaps[:-1])
    slope = slopes[:-1] + bend * gaps[:-1] / 2
    dip = (slopes[:-1] <= 0) & (slopes[1:] >= 0) & (bend > 0) & jnp.isfinite(bend)
    shift = jnp.pad(jnp.where(dip, -slope / bend, 0), ((1, 1), (0, 0)))
    # Capped, since one steep wall makes a parabola promise too much.
    gain = jnp.where(dip, jnp.minimum(slope**2 / (2 * bend), jnp.abs(usable[1:-1]) / 20), 0)
    index = jnp.argmin(usable - jnp.pad(gain, ((1, 1), (0, 0))), axis=0)

    # A loss that is flat all the way to a bound has no minimum inside.
    lowest, end = usable.min(0), len(levels) - 1
    flat = usable <= (lowest + 16 * search.loss_epsilon * jnp.abs(lowest))[None]
    index = jnp.where(flat[-1], end, jnp.where(flat[0], 0, index))
    begin = index
    if not search.separate:
        # Coupled λ may yet gain by parting, but only where the loss has a slope.
        near = usable <= (lowest + 1e-3 * jnp.abs(lowest))[None]
        begin = jnp.where(
            flat[-1],
            jnp.argmax(near, 0),
            jnp.where(flat[0], end - jnp.argmax(near[::-1], 0), index),
        )

    def pick(x: Array, index: Array) -> Array:
        return jnp.take_along_axis(x, jnp.clip(index, 0, len(x) - 1)[None], 0)[0]

    loss = pick(usable, index)
    steepness = jnp.abs(
        jnp.stack([pick(bend, begin - 1), pick(slopes, begin - 1) / 8, pick(slopes, begin) / 8])
    )
    curvature = jnp.where(jnp.isfinite(steepness), steepness, 0).max(0)
    curvature = jnp.maximum(
        curvature, 100 * search.loss_epsilon * jnp.abs(loss) + jnp.finfo(loss.dtype).tiny
    )
    bracket = at(pick(levels, index - 1)), at(pick(levels, index + 1))
    valley = Valley(
        at(pick(levels, index)), loss, at(pick(levels + shift, begin)), curvature, bracket
    )
    return valley, jnp.exp(levels), losses

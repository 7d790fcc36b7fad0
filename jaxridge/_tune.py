"""Minimise a loss over positive parameters: scan for the right valley, then descend with optax."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.flatten_util import ravel_pytree

from jaxridge._autodiff import jvp_of_perturbed
from jaxridge._checks import as_array, is_traced, require_count, working_dtype
from jaxridge._chunks import map_chunks
from jaxridge._descent import bracketed_secant, cautious_lbfgs
from jaxridge._linalg import epsilon
from jaxridge._results import hidden_field, pytree

# Half decades from 1e-20 to 1e20, and longer steps on to 1e-30 and 1e30.
_SCAN = math.log(10) * np.r_[-30:-20:2, -20:20.1:0.5, 22:31:2]
_POINTS_BETWEEN_BOUNDS = 81
_SCANNED_AT_ONCE = 16
_STEPS_KEPT = 32


class History(NamedTuple):
    """The scan and the first steps of the descent. Several coupled λ appear as their geometric mean."""

    scan_lam: Array
    scan_loss: Array
    path_lam: Array
    path_loss: Array


@pytree
class Tuned:
    """The best `lam` found, shaped like `init`, and its `loss`.

    `converged` says that no allowed direction leads further down. `at_bound` says that some λ
    lies on a bound, or that the loss is flat all the way to it: there is no minimum inside.

    >>> ridge.tune(lambda lam: (jnp.log(lam) - 1) ** 2)
    Tuned(lam=2.71828, loss=..., converged=True, at_bound=False, steps=...)
    """

    lam: Any
    loss: Array
    converged: Array
    at_bound: Array
    steps: Array
    history: History | None = hidden_field()


def tune(
    loss: Callable[[Any], Array],
    init: Any = None,
    *,
    bounds: tuple[Any, Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 1000,
) -> Tuned:
    """Find the λ > 0 that minimises `loss(lam)`.

    It scans λ from 1e-30 to 1e30, or within `bounds`, ignoring losses that are not finite, and
    then runs `optimizer` on log λ from the best point. The optimiser sees the loss divided by its
    curvature there, so a learning rate does not depend on units. Close the loss over `factor(X)`
    and nothing is factored again.

    `init` may be any pytree of positive values. The scan then tries a common factor, so the
    minimum is local. If `init` is an array and the loss has its shape, each entry is a problem of
    its own, scanned and reported separately. `bounds` are scalars or shaped like `init`.

    >>> design = ridge.factor(X)
    >>> best = ridge.tune(lambda lam: ridge.loo(design, y, lam))
    >>> bool(best.converged), bool(best.at_bound)
    (True, False)
    """
    init = _read_init(init)
    start, unravel = ravel_pytree(init)
    low, high = _read_bounds(bounds, init, start)
    # What the loss closes over becomes an argument, so it is neither compiled in nor hidden
    # from the derivative rule.
    traced, shape = jax.make_jaxpr(lambda lam: loss(lam), return_shape=True)(init)
    separate = isinstance(init, jax.Array) and getattr(shape, "shape", None) == init.shape
    if not separate and getattr(shape, "shape", None) != ():
        raise ValueError(
            f"loss returns shape {jax.tree.map(np.shape, shape)} for lam of shape "
            f"{jax.tree.map(np.shape, init)}, but it must return a scalar (sum over targets), "
            "or one value for each entry of an array init"
        )

    def objective(position: Array, closure: list) -> Array:
        lam = jax.tree.leaves(unravel(jnp.exp(position)))
        value = jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, closure))(*lam)[0]
        return value.reshape(-1).astype(position.dtype)

    search = _Search(
        objective,
        unravel,
        separate,
        bounds is not None,
        optimizer,
        require_count("max_steps", max_steps),
        epsilon(shape),
    )

    def run(closure: list, start: Array, low: Array, high: Array) -> Tuned:
        position, value, report = _differentiable(search)(
            closure, jnp.log(start), jnp.log(low), jnp.log(high)
        )
        lam = jnp.where(
            position == jnp.log(low),
            low,
            jnp.where(position == jnp.log(high), high, jnp.exp(position)),
        )
        converged, at_bound, steps, history = report
        value, converged, at_bound = (x.reshape(shape.shape) for x in (value, converged, at_bound))
        history = History(*(x.reshape(-1, *shape.shape) for x in history))
        return Tuned(
            unravel(lam), value, converged > 0, at_bound > 0, steps.astype(jnp.int32), history
        )

    result = jax.jit(run)(list(traced.consts), start, low, high)
    if not is_traced(result) and not np.isfinite(result.loss).all():
        raise ValueError("loss is not finite at any lam that was scanned")
    return result


def _read_init(init: Any) -> Any:
    def is_array(x: Any) -> bool:
        return isinstance(x, list) and all(isinstance(item, int | float) for item in x)

    init = jax.tree.map(partial(as_array, "init"), 1.0 if init is None else init, is_leaf=is_array)
    leaves = jax.tree.leaves(init)
    if sum(x.size for x in leaves) == 0:
        raise ValueError("init is empty")
    for x in leaves:
        if not is_traced(x) and not (np.isfinite(x) & (np.asarray(x) > 0)).all():
            raise ValueError(f"init must be positive and finite, but it holds {x}")
    return jax.tree.map(lambda x: jnp.asarray(x.astype(working_dtype(*leaves))), init)


def _read_bounds(bounds: Any, init: Any, flat: Array) -> tuple[Array, Array]:
    ends = np.exp(_SCAN[[0, -1]]).astype(flat.dtype)
    if bounds is None:
        bounds = ends
    if not np.iterable(bounds) or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (low, high), not {bounds!r}")

    def spread(bound: Any, default: Any) -> Any:
        leaves = [as_array("bounds", x).astype(flat.dtype).ravel() for x in jax.tree.leaves(bound)]
        xp: Any = jnp if is_traced(leaves) else np
        values = xp.concatenate(leaves or [default[None]])
        if values.size not in (1, flat.size):
            shapes = [jax.tree.map(np.shape, x) for x in (bound, init)]
            raise ValueError(
                f"bounds has shape {shapes[0]}, but must be scalars or like init, {shapes[1]}"
            )
        return xp.broadcast_to(
            xp.where((values == 0) | (values == np.inf), default, values), flat.shape
        )

    low, high = spread(bounds[0], ends[0]), spread(bounds[1], ends[1])
    if not is_traced((low, high)) and not ((low > 0) & (low <= high)).all():
        raise ValueError(f"bounds must satisfy 0 <= low <= high, but they are {bounds}")
    return low, jnp.where(low <= high, high, jnp.nan) if is_traced((low, high)) else high


class _Valley(NamedTuple):
    """Where the scan found the loss lowest. Losses have one entry per separate problem."""

    best: Array
    loss: Array
    start: Array
    curvature: Array
    bracket: tuple[Array, Array]


class _Descent(NamedTuple):
    step: Array
    position: Array
    optimizer_state: Any
    previous: tuple[Array, Array]  # position and slope
    best: Array
    loss: Array
    converged: Array
    stopped: Array
    path: tuple[Array, Array]


class _Search(NamedTuple):
    """Positions are flat vectors of log λ."""

    objective: Callable[[Array, list], Array]
    unravel: Callable[[Array], Any]
    separate: bool
    bounded: bool
    optimizer: optax.GradientTransformation | None
    max_steps: int
    loss_epsilon: float

    def per_problem(self, reduce: Any, x: Array) -> Array:
        return x if self.separate else reduce(x, axis=-1, keepdims=True)

    def value_and_slope(self, position: Array, closure: list) -> tuple[Array, Array]:
        value, pull = jax.vjp(lambda x: self.objective(x, closure), position)
        return value, pull(jnp.ones_like(value))[0]

    def scan(
        self, closure: list, start: Array, low: Array, high: Array
    ) -> tuple[_Valley, Array, Array]:
        shape = start - self.per_problem(jnp.mean, start)
        if self.bounded:
            first, last = (
                self.per_problem(jnp.min, low - shape),
                self.per_problem(jnp.max, high - shape),
            )
            fraction = jnp.linspace(0, 1, _POINTS_BETWEEN_BOUNDS, dtype=start.dtype)[:, None]
            levels = first[None] * (1 - fraction) + last[None] * fraction
        else:
            inner = (
                jnp.asarray(_SCAN[1:-1], start.dtype)[:, None]
                + self.per_problem(jnp.mean, 0 * start)[None]
            )
            levels = jnp.concatenate(
                [self.per_problem(jnp.min, low)[None], inner, self.per_problem(jnp.max, high)[None]]
            )

        def at(level: Array) -> Array:
            return jnp.clip(level + shape, low, high)

        # With many separate problems, one point of the scan is a large job already.
        at_once = max(1, _SCANNED_AT_ONCE // levels.shape[1])
        losses = map_chunks(
            jax.vmap(lambda level: self.objective(at(level), closure)), levels, at_once
        )
        usable = jnp.where(jnp.isfinite(losses), losses, jnp.inf)

        # A parabola through each dip ranks the valleys better than their sampled points do.
        gaps = jnp.diff(levels, axis=0)
        slopes = jnp.diff(usable, axis=0) / gaps
        bend = 2 * jnp.diff(slopes, axis=0) / (gaps[1:] + gaps[:-1])
        slope = slopes[:-1] + bend * gaps[:-1] / 2
        dip = (slopes[:-1] <= 0) & (slopes[1:] >= 0) & (bend > 0) & jnp.isfinite(bend)
        shift = jnp.pad(jnp.where(dip, -slope / bend, 0), ((1, 1), (0, 0)))
        gain = jnp.where(dip, slope**2 / (2 * bend), 0)
        gain = jnp.minimum(
            gain,
            jnp.where(
                dip,
                jnp.minimum(-slopes[:-1], slopes[1:]) * gaps[1:] + jnp.abs(usable[1:-1]) / 20,
                0,
            ),
        )
        index = jnp.argmin(usable - jnp.pad(gain, ((1, 1), (0, 0))), axis=0)

        # A loss that is flat all the way to a bound has no minimum inside.
        lowest, last = usable.min(0), len(levels) - 1
        flat = usable <= (lowest + 16 * self.loss_epsilon * jnp.abs(lowest))[None]
        index = jnp.where(flat[-1], last, jnp.where(flat[0], 0, index))
        begin = index
        if not self.separate:
            # Coupled λ may yet gain by parting, but only where the loss has a slope.
            near = usable <= (lowest + 1e-3 * jnp.abs(lowest))[None]
            begin = jnp.where(
                flat[-1],
                jnp.argmax(near, 0),
                jnp.where(flat[0], last - jnp.argmax(near[::-1], 0), index),
            )

        def pick(x: Array, index: Array) -> Array:
            return jnp.take_along_axis(x, jnp.clip(index, 0, len(x) - 1)[None], 0)[0]

        loss = pick(usable, index)
        steepness = jnp.abs(
            jnp.stack([pick(bend, begin - 1), pick(slopes, begin - 1) / 8, pick(slopes, begin) / 8])
        )
        curvature = jnp.where(jnp.isfinite(steepness), steepness, 0).max(0)
        curvature = jnp.maximum(
            curvature, 100 * self.loss_epsilon * jnp.abs(loss) + jnp.finfo(loss.dtype).tiny
        )
        bracket = at(pick(levels, index - 1)), at(pick(levels, index + 1))
        valley = _Valley(
            at(pick(levels, index)), loss, at(pick(levels + shift, begin)), curvature, bracket
        )
        return valley, jnp.exp(levels), losses

    def descend(self, closure: list, valley: _Valley, low: Array, high: Array) -> _Descent:
        eps = max(self.loss_epsilon, epsilon(low))
        hopeless = ~jnp.isfinite(valley.loss)
        optimizer = self.optimizer
        if optimizer is None:
            optimizer = (
                bracketed_secant(*map(self.unravel, valley.bracket))
                if self.separate
                else cautious_lbfgs()
            )
        optimizer = optax.with_extra_args_support(optimizer)
        size = jnp.abs(valley.loss) / valley.curvature
        # Line searches compare losses, so they cannot take the slope below its square root.
        by_slope = self.separate and self.optimizer is None
        precision = eps**0.5 / 10 if by_slope else eps**0.5 * (1 + jnp.sqrt(size))
        flat_enough = precision + 4 * eps * size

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
                self.objective(
                    jnp.where(position < low, low, jnp.where(position > high, high, position)),
                    closure,
                )
            )

        def step(state: _Descent) -> _Descent:
            position = state.position
            value, slope = self.value_and_slope(position, closure)
            slope = inward(position, slope / valley.curvature)
            sound = jnp.isfinite(value) & self.per_problem(jnp.all, jnp.isfinite(slope))
            arrived = self.per_problem(jnp.max, jnp.abs(slope)) <= flat_enough
            moved = self.per_problem(jnp.max, jnp.abs(position - state.previous[0]))
            if self.separate:
                arrived |= (moved <= precision) & (by_slope | (slope * state.previous[1] < 0))
            slack = jnp.where(arrived, eps**0.75 * (jnp.abs(state.loss) + valley.curvature), 0)
            better = ~state.stopped & jnp.isfinite(value) & (value <= state.loss + slack)
            stuck = (moved == 0) | ~sound
            arrived |= stuck & (self.per_problem(jnp.max, jnp.abs(slope)) <= 30 * flat_enough)
            stopped = state.stopped | arrived | stuck
            slope = self.unravel(jnp.where(stopped, 0, slope))
            change, optimizer_state = optimizer.update(
                slope,
                state.optimizer_state,
                self.unravel(position),
                value=scaled(value),
                grad=slope,
                value_fn=value_fn,
            )
            kept = (jnp.arange(_STEPS_KEPT, dtype=jnp.int32) >= state.step)[
                :, None
            ] & ~state.stopped[None]
            now = jnp.exp(self.per_problem(jnp.mean, position)), value
            return _Descent(
                state.step + 1,
                jnp.where(
                    stopped, position, jnp.clip(position + ravel_pytree(change)[0], low, high)
                ),
                optimizer_state,
                (position, ravel_pytree(slope)[0]),
                jnp.where(better, position, state.best),
                jnp.where(better, value, state.loss),
                jnp.where(state.stopped, state.converged, arrived & sound & (better | on_plateau)),
                stopped,
                tuple(
                    jnp.where(kept, x[None], old) for x, old in zip(now, state.path, strict=True)
                ),  # type: ignore[arg-type]
            )

        on_plateau = self.per_problem(jnp.any, (valley.best <= low) | (valley.best >= high))
        path = jnp.full((_STEPS_KEPT, len(valley.loss)), jnp.nan, low.dtype)
        initial = _Descent(
            jnp.zeros((), jnp.int32),
            valley.start,
            optimizer.init(self.unravel(valley.start)),
            (jnp.full_like(low, jnp.inf), jnp.zeros_like(low)),
            valley.best,
            valley.loss,
            jnp.zeros_like(hopeless),
            hopeless,
            (path, path),
        )
        return lax.while_loop(
            lambda state: (state.step < self.max_steps) & ~state.stopped.all(), step, initial
        )


def _differentiable(search: _Search) -> Callable[..., tuple[Array, Array, tuple]]:
    """The search, with the derivatives that the implicit function theorem gives its result."""

    @jax.custom_jvp
    def solve(closure: list, start: Array, low: Array, high: Array) -> tuple[Array, Array, tuple]:
        valley, scan_lam, scan_loss = search.scan(closure, start, low, high)
        end = search.descend(closure, valley, low, high)
        found = jnp.isfinite(end.loss)
        at_bound = found & search.per_problem(jnp.any, (end.best <= low) | (end.best >= high))
        flags = (x.astype(low.dtype) for x in (end.converged, at_bound, end.step))
        report = *flags, (scan_lam, scan_loss, *end.path)
        return jnp.where(found, end.best, jnp.nan), jnp.where(found, end.loss, jnp.nan), report

    @partial(solve.defjvp, symbolic_zeros=True)
    def _(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        closure, _, low, high = primals
        position, _, report = result = solve(*primals)
        pinned = (position <= low) | (position >= high)

        def held(
            closure: list, _: Array, new_low: Array, new_high: Array
        ) -> tuple[Array, Array, Array]:
            """Position, loss and slope if only what sits on a bound moves with the inputs."""
            at = jnp.where(
                position <= low, new_low, jnp.where(position >= high, new_high, position)
            )
            return at, *search.value_and_slope(at, closure)

        def slope(position: Array) -> Array:
            return search.value_and_slope(position, closure)[1]

        carried, change, pushed = jvp_of_perturbed(held, primals, tangents)[1]
        pushed = jnp.where(pinned, 0, pushed)
        if search.separate:
            moved = pushed / jnp.where(
                pinned, 1, jax.jvp(slope, (position,), (jnp.ones_like(position),))[1]
            )
        else:
            identity = jnp.eye(len(position), dtype=position.dtype)
            hessian = jnp.where(
                pinned[:, None] | pinned[None], identity, jax.jacfwd(slope)(position)
            )
            moved = jnp.linalg.solve(hessian, pushed)
        return result, (carried - moved, change, jax.tree.map(jnp.zeros_like, report))

    return solve

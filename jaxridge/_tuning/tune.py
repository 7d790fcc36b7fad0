"""Minimise a loss over positive parameters: scan for the right valley, then descend with optax."""

from collections.abc import Callable
from functools import lru_cache, partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.interpreters.ad import zeros_like_aval

from jaxridge._core.branching import tied_to
from jaxridge._core.checks import as_array, is_traced, poison, require_count, working_dtype
from jaxridge._core.program import Program, trace_program
from jaxridge._core.pytrees import hidden_field, pytree
from jaxridge._core.types import PyTree
from jaxridge._linalg.arrays import epsilon
from jaxridge._linalg.autodiff import jvp_of_perturbed
from jaxridge._solvers.choose import searching
from jaxridge._tuning.descent import descend
from jaxridge._tuning.hoisting import split, steps_within
from jaxridge._tuning.scan import SCAN, Search, points_between, scan, scan_levels

_SEARCHES_KEPT = 16


class History(NamedTuple):
    """The scan and the descent's first steps. Coupled λ appear as their geometric mean."""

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

    lam: PyTree
    loss: Array
    converged: Array
    at_bound: Array
    steps: Array
    history: History | None = hidden_field()


def tune(
    loss: Callable[[PyTree], Array],
    init: PyTree = None,
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 1000,
) -> Tuned:
    """Find the λ > 0 that minimises `loss(lam)`.

    It scans λ from 1e-30 to 1e30, or within `bounds`, ignoring losses that are not finite, and
    then runs `optimizer` on log λ from the best point. The optimiser sees the loss divided by its
    curvature there, so a learning rate does not depend on units. Whatever the loss does without
    λ is done once. With the default optimiser, a loss that differs only in its arrays is not
    compiled again.

    Args:
        loss: Maps λ to a scalar. If it has the shape of an array `init`, each entry is a problem
            of its own: one whose loss is never finite gets NaN and has not converged.
        init: Any pytree of positive values, by default 1. For several coupled λ the scan tries a
            common factor, so the minimum is local.
        bounds: `(low, high)`, each a scalar or shaped like `init`.
        optimizer: Any of optax. By default a bracketed secant, or L-BFGS for coupled λ.
        max_steps: Of the optimiser.

    >>> design = ridge.factor(X)
    >>> best = ridge.tune(lambda lam: ridge.loo(design, y + X[:, 0] ** 2, lam))
    >>> bool(best.converged), bool(best.at_bound)
    (True, False)
    """
    return minimise(loss, init, bounds, optimizer, max_steps)


def minimise(
    loss: Callable[[PyTree], Array],
    init: PyTree,
    bounds: tuple[PyTree, PyTree] | None,
    optimizer: optax.GradientTransformation | None,
    max_steps: int = 1000,
    on_grid: Callable[[Array], Array] | None = None,
) -> Tuned:
    """`tune`. For separate problems with common bounds, `on_grid` maps `(L,)` λ to all losses."""
    init = _read_init(init)
    low, high = _read_bounds(bounds, init)

    def traced(init: PyTree) -> tuple[Program, list]:
        with searching(len(low) == 1):
            return trace_program(loss, init)

    program, closure = traced(init)
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Inside `shard_map`, λ differs between devices wherever the loss or a bound does.
        results = [zeros_like_aval(x.aval) for x in program.outputs]
        init, low, high = tied_to((results, init, low, high), (init, low, high))
        program, closure = traced(init)
    shape = program.out
    separate = isinstance(init, jax.Array) and getattr(shape, "shape", None) == init.shape
    if not separate and getattr(shape, "shape", None) != ():
        raise ValueError(
            f"loss returns shape {jax.tree.map(np.shape, shape)} for lam of shape "
            f"{jax.tree.map(np.shape, init)}, but it must return a scalar (sum over targets), "
            "or one value for each entry of an array init"
        )
    points = None if bounds is None else points_between(low, high)
    # A user's optimiser may hold a tracer or changing state, so its search is not kept.
    run = (_kept_search if optimizer is None else _search)(
        program, separate, points, optimizer, require_count("max_steps", max_steps)
    )
    scanned = None
    if on_grid is not None:
        lams = jnp.exp(scan_levels(points, jnp.log(low[:1]), jnp.log(high[:1])))[:, 0]
        scanned = on_grid(lams).reshape(len(lams), -1)
    result = run(closure, init, low, high, scanned)
    if not is_traced(result) and not np.isfinite(np.asarray(result.loss)).any():
        raise ValueError("loss is not finite at any lam that was scanned")
    return result


def _search(
    loss: Program,
    separate: bool,
    points: int | None,
    optimizer: optax.GradientTransformation | None,
    max_steps: int,
) -> Callable[..., Tuned]:
    """What the loss closes over is an argument, so neither compiled in nor hidden from `grad`."""
    shape = loss.out

    @jax.jit
    def run(closure: list, init: PyTree, low: Array, high: Array, scanned: Array | None) -> Tuned:
        start, unravel = ravel_pytree(init)
        prepared, finish = split(loss, closure, init)

        @jax.jit
        def objective(position: Array, prepared: list) -> Array:
            value = finish(prepared, unravel(jnp.exp(position)))
            return jnp.ravel(value).astype(position.dtype)

        forward = separate and _has_forward_mode(lambda at: objective(at, prepared), start)
        search = Search(
            objective, unravel, separate, forward, points, optimizer, max_steps, epsilon(shape)
        )
        ends = jnp.log(low), jnp.log(high)
        position, value, report = _differentiable(search)(prepared, jnp.log(start), *ends, scanned)
        lam = jnp.select([position == end for end in ends], [low, high], jnp.exp(position))
        converged, at_bound, steps, history = report
        value, converged, at_bound = (x.reshape(shape.shape) for x in (value, converged, at_bound))
        history = History(*(x.reshape(-1, *shape.shape) for x in history))
        flags = converged > 0, at_bound > 0
        return Tuned(unravel(lam), value, *flags, steps.astype(jnp.int32), history)

    return run


_kept_search = lru_cache(maxsize=_SEARCHES_KEPT)(_search)


def _has_forward_mode(fn: Callable[[Array], Array], x: Array) -> bool:
    """Forward mode leaves a `custom_lin` wherever it meets a `custom_vjp`, even inside a rule."""
    traced = jax.make_jaxpr(lambda x: jax.jvp(fn, (x,), (x,)))(x)
    return all(step.primitive.name != "custom_lin" for step in steps_within(traced.jaxpr))


def _read_init(init: PyTree) -> PyTree:
    def is_array(x: object) -> bool:
        return isinstance(x, list) and all(isinstance(item, int | float) for item in x)

    init = jax.tree.map(partial(as_array, "init"), 1.0 if init is None else init, is_leaf=is_array)
    leaves = jax.tree.leaves(init)
    if sum(x.size for x in leaves) == 0:
        raise ValueError("init is empty")
    for x in leaves:
        if not is_traced(x) and not (np.isfinite(x) & (np.asarray(x) > 0)).all():
            raise ValueError(f"init must be positive and finite, but it holds {x}")
    return jax.tree.map(lambda x: jnp.asarray(x.astype(working_dtype(*leaves))), init)


def _read_bounds(bounds: PyTree, init: PyTree) -> tuple[Array, Array]:
    leaves = jax.tree.leaves(init)
    flat = jax.ShapeDtypeStruct((sum(x.size for x in leaves),), leaves[0].dtype)
    ends = np.exp(SCAN[[0, -1]]).astype(flat.dtype)
    if bounds is None:
        bounds = ends
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (low, high), not {bounds!r}")

    def spread(bound: PyTree, default: PyTree) -> PyTree:
        leaves = [as_array("bounds", x).astype(flat.dtype).ravel() for x in jax.tree.leaves(bound)]
        xp: ModuleType = jnp if is_traced(leaves) else np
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


def _differentiable(search: Search) -> Callable[..., tuple[Array, Array, tuple]]:
    """The search, with the derivatives that the implicit function theorem gives its result."""

    @jax.custom_jvp
    def solve(
        prepared: list, start: Array, low: Array, high: Array, scanned: Array | None
    ) -> tuple[Array, Array, tuple]:
        valley, scan_lam, scan_loss = scan(search, prepared, start, low, high, scanned)
        end = descend(search, prepared, valley, low, high)
        found = jnp.isfinite(end.loss)
        at_bound = found & search.per_problem(jnp.any, (end.best <= low) | (end.best >= high))
        flags = (x.astype(low.dtype) for x in (end.converged, at_bound, end.step))
        report = *flags, (scan_lam, scan_loss, *end.path)
        return jnp.where(found, end.best, jnp.nan), jnp.where(found, end.loss, jnp.nan), report

    @partial(solve.defjvp, symbolic_zeros=True)
    def _(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        prepared, start, low, high, _ = primals
        position, _, report = result = solve(*primals)
        # A NaN from a problem without a solution would reach the derivatives of the others.
        lost = jnp.isnan(position)
        position = jnp.where(lost, start, position)
        pinned = (position <= low) | (position >= high) | lost

        def held(
            prepared: list, _: Array, new_low: Array, new_high: Array, __: PyTree
        ) -> tuple[Array, Array, Array]:
            """Position, loss and slope if only what sits on a bound moves with the inputs."""
            at = jnp.where(
                position <= low, new_low, jnp.where(position >= high, new_high, position)
            )
            return at, *search.value_and_slope(at, prepared)

        def slope(position: Array) -> Array:
            return search.value_and_slope(position, prepared)[1]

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
        shift, change = poison((carried - moved, change), ~lost.all())
        return result, (shift, change, jax.tree.map(jnp.zeros_like, report))

    return solve

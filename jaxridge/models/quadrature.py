"""Composite Gauss–Legendre rules, whose panels are halved until a finer rule agrees with them."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.checks import is_traced, poison
from jaxridge._core.types import AnyArray
from jaxridge._linalg.arrays import epsilon
from jaxridge.models.panels import NODES, Edges, Points, cut_at, even_cells, points_in

Function = Callable[[Array], Array]

_MOST_PANELS = 2**14
_MOST_VALUES = 2**26
_NARROWEST = 2.0**-42
# A scalar function is checked on this many pieces in all, so that narrow peaks are noticed.
_PIECES_FOR_PEAKS = 1024
# Errors are in units of each function's standard deviation. Beyond this one, a rule is refused.
_WORST_ERROR = 2e-4
# An unbounded support grows to this, in steps of the usual panel.
_FURTHEST = 2.75
_MOST_JUMPS, _CELLS_FOR_JUMPS = 16, 2048


class Integrable(Protocol):
    _bounded: bool

    @property
    def _dtype(self) -> np.dtype: ...

    def _at(self, points: Points, mass: AnyArray) -> tuple[Array, AnyArray]:
        """Nodes, and `mass` times the density there."""


class Rule(NamedTuple):
    """Nodes, weights that sum to one, and the values there of the functions that were resolved."""

    edges: Edges
    nodes: Array
    weights: Array
    values: list[Array]
    error: AnyArray | float

    def converged(self) -> AnyArray | bool:
        return self.error <= _WORST_ERROR

    def checked(self, what: str) -> "Rule":
        """Raise unless the rule has converged, or under a trace make its weights NaN."""
        if is_traced(self.error):
            return self._replace(weights=_spoil(self.weights, self.error))
        if math.isnan(self.error):
            raise ValueError(
                f"{what} is not finite on the support, or the density is negative or all zero"
            )
        if not self.converged():
            raise ValueError(
                f"the quadrature of {what} does not converge: with {len(self.edges) - 1} panels "
                f"it is off by {self.error:.1g}. The moments may be infinite, or need float64"
            )
        return self


@jax.jit
def _spoil(weights: Array, error: Array) -> Array:
    return poison(weights, error <= _WORST_ERROR)


def concretely() -> AbstractContextManager:
    """Even under a trace, compute at once whatever reads no tracer. `shard_map` forbids that."""
    inside = jax.sharding.get_abstract_mesh().manual_axes
    return nullcontext() if inside else jax.ensure_compile_time_eval()


@jax.jit
def normalised(mass: Array, density: Array) -> Array:
    """Weights shaped like `mass`, of which those of the panels' own nodes sum to one."""
    density = density.reshape(mass.shape).astype(mass.dtype)
    weights = mass * (density / lax.stop_gradient(density.max()))
    return weights / weights[:, :NODES].sum()


def standardise(
    values: AnyArray, at_nodes: AnyArray, weights: AnyArray, least: float = 0, xp: ModuleType = jnp
) -> Array:
    """`values` less their mean, over their deviation or `least` times the mean, in any units."""
    values, at_nodes = values.astype(weights.dtype), at_nodes.astype(weights.dtype)
    first, weights = at_nodes[xp.argmax(weights)][None], weights[:, None]
    gaps = xp.where(weights == 0, 0, at_nodes - first)
    unit = xp.maximum(abs(xp.sqrt(weights) * gaps).max(0, keepdims=True), least * abs(first))
    varies = unit > 0
    unit = xp.where(varies, lax.stop_gradient(unit) if xp is jnp else unit, 1)
    mean = (weights * (gaps / unit)).sum(0, keepdims=True)
    gaps = gaps / unit - mean
    variance = (weights * gaps * gaps).sum(0, keepdims=True) + (least * first / unit) ** 2
    return ((values - first) / unit - mean) / xp.sqrt(xp.where(varies, variance, 1))


def _tolerance(x: AnyArray) -> float:
    return 4e-6 if x.dtype == jnp.float32 else 1e-11


class _Errors(NamedTuple):
    total: AnyArray
    by_panel: AnyArray
    # What the outermost nodes hold, and so about what lies beyond them.
    tail: AnyArray


def _own_rule(nodes: AnyArray, weights: AnyArray, values: AnyArray, xp: ModuleType) -> tuple:
    """Without the nodes that only check it. Where there is no weight, values do not count."""
    nodes, own, values = (
        x.reshape(*weights.shape, *x.shape[1:])[:, :NODES].reshape(-1, *x.shape[1:])
        for x in (nodes, weights.ravel(), values.astype(weights.dtype))
    )
    return nodes, own, xp.where((own != 0).reshape(-1, *[1] * (values.ndim - 1)), values, 0)


def _errors(
    nodes: AnyArray, weights: AnyArray, values: AnyArray, bounded: bool, xp: ModuleType
) -> _Errors:
    """Of the panels' own rule, in the mass and in each column's first two moments."""
    flat, columns = weights.ravel(), values.reshape(weights.size, -1)
    # Rounding is all that varies in a constant, and no rule resolves it.
    z = standardise(columns, columns, flat / flat.sum(), epsilon(flat) / _tolerance(flat), xp)
    z = xp.where(flat[:, None] != 0, z, 0).reshape(*weights.shape, -1)
    own = np.arange(weights.shape[1]) < NODES
    signed = xp.where(own[None], weights, -weights)[..., None]
    squares = signed * z * z
    gaps = xp.concatenate([signed.sum(1), (signed * z).sum(1), squares.sum(1)], axis=1)
    # Rounding errors add like this, and shrink with more panels. Errors of one sign add fully.
    total = xp.maximum(xp.sqrt((gaps**2).sum(0)), abs(gaps.sum(0))).max()
    outermost = weights < 1e3 * np.finfo(flat.dtype).tiny
    if not bounded:
        low, high = nodes.min(), nodes.max()
        near_end = xp.minimum(nodes - low, high - nodes) < (high - low) / 100
        outermost |= near_end.reshape(weights.shape)
    tail = xp.where(outermost[..., None], abs(squares), 0).sum((0, 1)).max()
    total = xp.where((flat >= 0).all() & xp.isfinite(gaps.sum()), total + tail, np.nan)
    return _Errors(total, abs(gaps).max(1), tail)


_traced_rule = jax.jit(partial(_own_rule, xp=jnp))
_traced_errors = jax.jit(partial(_errors, xp=jnp), static_argnums=3)


def _assess(density: Integrable, nodes: Array, weights: AnyArray, fn: Function) -> tuple:
    """Concrete values are judged in NumPy, where a new number of panels compiles nothing."""
    found = nodes, weights, fn(nodes)
    traced = is_traced(found)
    frozen = lax.stop_gradient(found) if traced else found
    if is_traced(frozen):
        return _traced_rule(*found), _traced_errors(*frozen, density._bounded)
    at, mass, values = map(np.asarray, frozen)
    with np.errstate(all="ignore"):
        rule = _traced_rule(*found) if traced else _own_rule(at, mass, values, np)
        return rule, _errors(at, mass, values, density._bounded, np)


def resolve(
    density: Integrable, edges: Edges, *, basis: Function | None = None, f: Function | None = None
) -> Rule:
    """Refine `edges` for the density, and for the products of a `basis` and a scalar `f`.

    Whatever is traced cannot add panels. A fixed number of further edges go where it jumps.
    """

    def assessed(place: Callable[[int], tuple[Points, AnyArray]]) -> tuple[tuple, tuple]:
        pieces = max(2, _PIECES_FOR_PEAKS >> (len(edges) - 2).bit_length())
        jobs = ((fn, count) for fn, count in ((basis, 2), (f, pieces)) if fn is not None)
        found = [_assess(density, *density._at(*place(count)), fn) for fn, count in jobs]
        return tuple(rule for rule, _ in found), tuple(error for _, error in found)

    with concretely():
        while True:
            rules, errors = assessed(partial(points_in, edges, dtype=density._dtype))
            nodes, weights, values = rules[0]
            finer = _refined(edges, errors, weights, values.size // len(nodes), density._bounded)
            if finer is None:
                break
            edges = finer
    if is_traced(errors):
        functions = [fn for fn in (basis, f) if fn is not None]
        rules, errors = assessed(partial(cut_at, _jumps(density, edges, functions), edges))
    totals = [x.total for x in errors]
    error = jnp.stack(totals).sum() if is_traced(totals) else np.sum(totals)
    return Rule(edges, rules[0][0], rules[0][1], [rule[2] for rule in rules], error)


def _jumps(density: Integrable, edges: Edges, functions: list[Function]) -> Points:
    """The cells in which the integrands change most, each bisected down to a point."""
    dtype = density._dtype

    def integrands(points: Points) -> Array:
        nodes, heights = density._at(points, np.ones((points.offset.size, 1), dtype))
        columns = [fn(nodes).reshape(len(nodes), -1).astype(dtype) for fn in functions]
        values = jnp.concatenate([heights, *(heights * x for x in columns)], 1) / heights.max()
        return lax.stop_gradient(jnp.where(jnp.isfinite(values), values, 0))

    ends, widths = even_cells(edges, _CELLS_FOR_JUMPS, dtype)
    values = integrands(ends)
    spread = jnp.ptp(values, axis=0, keepdims=True)
    scale = jnp.where(spread > 0, 1 / spread, 0)
    cells = lax.top_k((abs(jnp.diff(values, axis=0)) * scale).max(1), _MOST_JUMPS)[1]
    anchor, start, width = (jnp.asarray(x)[cells] for x in (*ends, widths))

    def halve(span: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        start, half = span[0], span[1] / 2
        places = jnp.concatenate([start, start + half, start + 2 * half])
        values = (integrands(Points(jnp.tile(anchor, 3), places)) * scale).reshape(3, len(half), -1)
        first, second = abs(jnp.diff(values, axis=0)).max(2)
        return (jnp.where(second > first, start + half, start), half), None

    (start, width), _ = lax.scan(halve, (start, width), length=jnp.finfo(dtype).nmant - 8)
    return Points(anchor, start + width / 2)


def _refined(
    edges: Edges, errors: tuple[_Errors, ...], weights: Array, columns: int, bounded: bool
) -> Edges | None:
    """Finer edges, or None if there is no need or no room for them."""
    widths, tolerance = np.diff(edges), _tolerance(weights)
    known = [x for x in errors if not is_traced(x)]
    if not bounded and edges[-1] == 1 and any(x.tail > tolerance for x in known):
        outer = np.arange(_FURTHEST, 1 + widths.max() / 2, -widths.max()).tolist()
        return (*(-x for x in outer), *edges, *outer[::-1]) if outer else None
    # Without values to go by, a basis of p terms is taken to oscillate up to p times.
    split = np.full(len(widths), is_traced(errors[0]) and 2 * len(widths) < columns)
    for total, by_panel, tail in known:
        if math.isnan(total):
            # A narrow density may have fallen between all the nodes.
            split |= not is_traced(weights) and np.isnan(np.asarray(weights)).all()
        elif total - tail > tolerance:
            split |= by_panel[: len(widths)] >= max(by_panel.max() / 1e3, tolerance / len(widths))
    split &= widths > _NARROWEST
    panels = len(widths) + split.sum()
    if not split.any() or panels > min(_MOST_PANELS, _MOST_VALUES // (48 * columns)):
        return None
    return tuple(np.sort(np.r_[edges, (np.array(edges[:-1]) + widths / 2)[split]]).tolist())

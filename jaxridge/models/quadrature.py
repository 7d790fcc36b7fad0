"""Composite Gauss–Legendre rules, whose panels are halved until a finer rule agrees with them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxridge._core.checks import is_traced, poison
from jaxridge._linalg.arrays import epsilon

Function = Callable[[Array], Array]
# The ends of the panels, on a scale where the support is [-1, 1].
Edges = tuple[float, ...]

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_MOST_PANELS = 2**14
_MOST_VALUES = 2**26
_NARROWEST = 2.0**-42
# A scalar function is checked on this many pieces in all, so that narrow peaks are noticed.
_PIECES_FOR_PEAKS = 1024
# Errors are in units of each function's standard deviation. Beyond this one, a rule is refused.
_WORST_ERROR = 2e-4
# An unbounded support grows to this, in steps of the usual panel.
_FURTHEST = 2.75


class Points(NamedTuple):
    """Places on the scale of `Edges`, measured from the nearest of -1, 0 and 1 to keep digits."""

    anchor: Any
    offset: Any

    @classmethod
    def of(cls, start: Any, step: Any, dtype: DTypeLike) -> "Points":
        anchor = np.clip(np.round(start + step), -1, 1)
        return cls(anchor.astype(dtype).ravel(), ((start - anchor) + step).astype(dtype).ravel())

    @jax.jit
    def between(self, low: Array, high: Array) -> Array:
        base = jnp.where(
            self.anchor == 0, low / 2 + high / 2, jnp.where(self.anchor < 0, low, high)
        )
        return base + (high / 2 - low / 2) * self.offset


class Rule(NamedTuple):
    """Nodes, weights that sum to one, and the values there of the functions that were resolved."""

    edges: Edges
    nodes: Array
    weights: Array
    values: list[Array]
    error: Any

    def converged(self) -> Any:
        return self.error <= _WORST_ERROR

    def checked(self, what: str) -> "Rule":
        """Raise unless the rule has converged, or under a trace make its weights NaN."""
        if is_traced(self.error):
            return self._replace(weights=_spoil(self.weights, self.error))
        if np.isnan(self.error):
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


def even_edges(panels: int) -> Edges:
    return tuple(np.linspace(-1, 1, panels + 1).tolist())


@lru_cache(maxsize=8)
def points_in(edges: Edges, pieces: int, dtype: np.dtype) -> tuple[Points, np.ndarray]:
    """Each panel's nodes, then those of a rule that cuts it into `pieces`, and their masses."""
    starts, widths = np.array(edges[:-1]), np.diff(edges)
    if np.ptp(widths) > 1e-12 or edges[-1] > 1:
        # Empty panels keep the shapes few. They lie on a node, where functions must be finite.
        spare = 2 ** int(np.ceil(np.log2(len(widths)))) - len(widths)
        starts = np.r_[starts, np.full(spare, starts[0] + widths[0] * (1 + _NODES[0]) / 2)]
        widths = np.r_[widths, np.zeros(spare)]
    # Uneven pieces, since two symmetric rules would both miss a jump near the middle.
    cuts = np.linspace(0, 1, pieces + 1) ** 1.1
    left, size = np.r_[0, cuts[:-1]][:, None], np.r_[1, np.diff(cuts)][:, None]
    steps, mass = ((left + size * (1 + _NODES) / 2).ravel(), (size * _WEIGHTS / 4).ravel())
    points = Points.of(starts[:, None], widths[:, None] * steps, dtype)
    return points, (widths[:, None] * mass).astype(dtype)


@jax.jit
def normalised(mass: Array, density: Array) -> Array:
    """Weights shaped like `mass`, of which those of the panels' own nodes sum to one."""
    density = density.reshape(mass.shape).astype(mass.dtype)
    weights = mass * (density / lax.stop_gradient(density.max()))
    return weights / weights[:, : len(_NODES)].sum()


def standardise(
    values: Any, at_nodes: Any, weights: Any, least: float = 0, xp: ModuleType = jnp
) -> Any:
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


def _tolerance(x: Array) -> float:
    return 4e-6 if x.dtype == jnp.float32 else 1e-11


class _Errors(NamedTuple):
    total: Any
    by_panel: Any
    # What the outermost nodes hold, and so about what lies beyond them.
    tail: Any


def _own_rule(nodes: Any, weights: Any, values: Any, xp: ModuleType) -> tuple:
    """Without the nodes that only check it. Where there is no weight, values do not count."""
    nodes, own, values = (
        x.reshape(*weights.shape, *x.shape[1:])[:, : len(_NODES)].reshape(-1, *x.shape[1:])
        for x in (nodes, weights.ravel(), values.astype(weights.dtype))
    )
    return nodes, own, xp.where((own != 0).reshape(-1, *[1] * (values.ndim - 1)), values, 0)


def _errors(nodes: Any, weights: Any, values: Any, bounded: bool, xp: ModuleType) -> _Errors:
    """Of the panels' own rule, in the mass and in each column's first two moments."""
    flat, columns = weights.ravel(), values.reshape(weights.size, -1)
    # Rounding is all that varies in a constant, and no rule resolves it.
    z = standardise(columns, columns, flat / flat.sum(), epsilon(flat) / _tolerance(flat), xp)
    z = xp.where(flat[:, None] != 0, z, 0).reshape(*weights.shape, -1)
    own = np.arange(weights.shape[1]) < len(_NODES)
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


def _assess(density: Any, edges: Edges, fn: Function, pieces: int) -> tuple[tuple, _Errors]:
    """Concrete values are judged in NumPy, where a new number of panels compiles nothing."""
    nodes, weights = density._at(edges, pieces)
    found = nodes, weights, fn(nodes)
    traced = is_traced(found)
    frozen = lax.stop_gradient(found) if traced else found
    if is_traced(frozen):
        return _traced_rule(*found), _traced_errors(*frozen, density._bounded)
    nodes, weights, values = map(np.asarray, frozen)
    with np.errstate(all="ignore"):
        rule = _traced_rule(*found) if traced else _own_rule(nodes, weights, values, np)
        return rule, _errors(nodes, weights, values, density._bounded, np)


def resolve(
    density: Any, edges: Edges, *, basis: Function | None = None, f: Function | None = None
) -> Rule:
    """Refine `edges` for the density, and for the products of a `basis` and a scalar `f`.

    Whatever is traced cannot guide this, and only adds to the rule's `error`.
    """
    with concretely():
        while True:
            panels = len(edges) - 1
            pieces = max(2, _PIECES_FOR_PEAKS >> (panels - 1).bit_length())
            found = [
                _assess(density, edges, fn, count)
                for fn, count in ((basis, 2), (f, pieces))
                if fn is not None
            ]
            rules, errors = zip(*found, strict=True)
            nodes, weights, values = rules[0]
            finer = _refined(edges, errors, weights, values.size // len(nodes), density._bounded)
            if finer is None:
                totals = [x.total for x in errors]
                error = jnp.stack(totals).sum() if is_traced(totals) else np.sum(totals)
                return Rule(edges, nodes, weights, [rule[2] for rule in rules], error)
            edges = finer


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
        if np.isnan(total):
            # A narrow density may have fallen between all the nodes.
            split |= not is_traced(weights) and np.isnan(weights).all()
        elif total - tail > tolerance:
            split |= by_panel[: len(widths)] >= max(by_panel.max() / 1e3, tolerance / len(widths))
    split &= widths > _NARROWEST
    panels = len(widths) + split.sum()
    if not split.any() or panels > min(_MOST_PANELS, _MOST_VALUES // (48 * columns)):
        return None
    return tuple(np.sort(np.r_[edges, (np.array(edges[:-1]) + widths / 2)[split]]).tolist())

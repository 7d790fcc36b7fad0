"""Where composite Gauss–Legendre rules put their nodes."""

from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxridge._core.types import AnyArray

# The ends of the panels, on a scale where the support is [-1, 1].
Edges = tuple[float, ...]

NODES = 16
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(NODES)


class Points(NamedTuple):
    """Places on the scale of `Edges`, measured from the nearest of -1, 0 and 1 to keep digits."""

    anchor: AnyArray
    offset: AnyArray

    @classmethod
    def of(cls, start: np.ndarray, step: np.ndarray | float, dtype: DTypeLike) -> "Points":
        anchor = np.clip(np.round(start + step), -1, 1)
        return cls(anchor.astype(dtype).ravel(), ((start - anchor) + step).astype(dtype).ravel())

    @jax.jit
    def between(self, low: Array, high: Array) -> Array:
        base = jnp.where(
            self.anchor == 0, low / 2 + high / 2, jnp.where(self.anchor < 0, low, high)
        )
        return base + (high / 2 - low / 2) * self.offset


def even_edges(panels: int) -> Edges:
    return tuple(np.linspace(-1, 1, panels + 1).tolist())


def _in_a_panel(pieces: int) -> tuple[np.ndarray, np.ndarray]:
    # Uneven pieces, since two symmetric rules would both miss a jump near the middle.
    cuts = np.linspace(0, 1, pieces + 1) ** 1.1
    left, size = np.r_[0, cuts[:-1]][:, None], np.r_[1, np.diff(cuts)][:, None]
    return (left + size * (1 + _NODES) / 2).ravel(), (size * _WEIGHTS / 4).ravel()


@lru_cache(maxsize=8)
def points_in(edges: Edges, pieces: int, dtype: np.dtype) -> tuple[Points, np.ndarray]:
    """Each panel's nodes, then those of a rule that cuts it into `pieces`, and their masses."""
    starts, widths = np.array(edges[:-1]), np.diff(edges)
    if np.ptp(widths) > 1e-12 or edges[-1] > 1:
        # Empty panels keep the shapes few. They lie on a node, where functions must be finite.
        spare = 2 ** int(np.ceil(np.log2(len(widths)))) - len(widths)
        starts = np.r_[starts, np.full(spare, starts[0] + widths[0] * (1 + _NODES[0]) / 2)]
        widths = np.r_[widths, np.zeros(spare)]
    steps, mass = _in_a_panel(pieces)
    points = Points.of(starts[:, None], widths[:, None] * steps, dtype)
    return points, (widths[:, None] * mass).astype(dtype)


@jax.jit(static_argnames=("edges", "pieces"))
def cut_at(cuts: Points, edges: Edges, pieces: int) -> tuple[Points, Array]:
    """As `points_in`, with further edges that may be traced."""
    dtype = cuts.offset.dtype
    ends = jax.tree.map(jnp.append, Points.of(np.array(edges), 0, dtype), cuts)
    _, offset, anchor = lax.sort((ends.anchor + ends.offset, ends.offset, ends.anchor), num_keys=2)
    widths = jnp.maximum(jnp.diff(anchor) + jnp.diff(offset), 0)[:, None]
    steps, mass = (x.astype(dtype)[None] for x in _in_a_panel(pieces))
    points = jnp.repeat(anchor[:-1], steps.size), (offset[:-1, None] + widths * steps).ravel()
    return Points(*points), widths * mass


@lru_cache(maxsize=4)
def even_cells(edges: Edges, cells: int, dtype: np.dtype) -> tuple[Points, np.ndarray]:
    """The ends and widths of `cells` that are shared evenly between the panels."""
    ends = np.interp(np.linspace(0, len(edges) - 1, cells + 1), np.arange(len(edges)), edges)
    return Points.of(ends, 0, dtype), np.diff(ends).astype(dtype)

"""Centre data without losing it to a large offset.

A centre is an array `(2, ...)` of two parts whose sum is never formed before it is subtracted.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._checks import FLOAT32, FLOAT64, is_traced
from jaxridge._host import aligned, aligned_empty
from jaxridge._linalg import weigh

_ROWS_FOR_ORIGIN = 15
# Subtracting an outlier from n rows costs √n roundings, so longer columns move to their mean.
_ROWS_FOR_ONE_PASS = 32


class Table(NamedTuple):
    """Rows, stored as `values` relative to an optional two-part `origin`."""

    values: Array
    origin: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def as_matrix(self) -> "Table":
        """One column for a single target."""
        return Table(*(None if x is None else x.reshape(len(x), -1) for x in self))  # type: ignore[arg-type]

    def absolute(self) -> Array:
        return self.values if self.origin is None else self.values + self.origin.sum(0)[None]

    def relative_to(self, centre: Array) -> Array:
        if self.origin is None:
            return (self.values - centre[:1]) - centre[1:]
        return self.values + gap(self.origin, centre)[None]


def gap(centre: Array, other: Array) -> Array:
    return (centre - other).sum(0)


def centre_at(point: Array) -> Array:
    return jnp.stack([point, jnp.zeros_like(point)])


def pooled_centre(centres: Array, shares: Array) -> tuple[Array, Array]:
    """The mean of several centres, and how far each lies from it."""
    anchor = lax.stop_gradient(centres[jnp.argmax(shares)])
    gaps = (centres - anchor[None]).sum(1)
    offset = weigh(shares, gaps).sum(0)
    return anchor.at[1].add(offset), gaps - offset[None]


def to_table(rows: Any, dtype: np.dtype, shift: bool = True, weights: Any = None) -> Table:
    """Round to `dtype`, moving wider host data close to zero first."""
    if rows.dtype == dtype:
        return Table(aligned(rows))
    if not (shift and dtype == FLOAT32 and isinstance(rows, np.ndarray) and rows.itemsize >= 4):
        return Table(rows.astype(dtype))
    known = weights is not None and not is_traced(weights) and np.any(weights)
    counted = np.flatnonzero(weights) if known else np.arange(len(rows))
    few = rows[counted[:: -(-len(counted) // _ROWS_FOR_ORIGIN)]].astype(FLOAT64)
    median = np.sort(few, axis=0)[len(few) // 2]
    median = np.where(np.isfinite(median), median, 0)
    high = median.astype(dtype)
    origin: Any = np.array([high, median - high], dtype)
    values: Any = np.subtract(rows, median, out=aligned_empty(rows.shape, dtype), dtype=FLOAT64)
    return Table(values, origin)


def weighted_mean(rows: Array, weights: Array | None) -> Array:
    if weights is None:
        return rows.mean(0)
    total = weights.sum()
    return weigh(weights, rows).sum(0) / jnp.where(total == 0, 1, total)


class Rows(NamedTuple):
    """Rows that are stored as they came, and moved by a two-part `shift` only as they are read."""

    values: Array
    shift: Array | None = None

    def whole(self) -> Array:
        return self.values if self.shift is None else Table(self.values).relative_to(self.shift)

    def columns(self, span: slice) -> "Rows":
        return jax.tree.map(lambda x: x[:, span], self)


def centring(table: Table, weights: Array | None, enabled: bool = True) -> tuple[Rows, Array]:
    """The rows less their weighted mean, and that mean as a centre.

    One row is subtracted first. That is exact for values that share a large offset, and turns a
    constant column into zeros rather than into rounding that would be fitted as signal.
    """
    values, origin = table
    if not enabled:
        shift = None if origin is None else centre_at(-origin.sum(0))
        return Rows(values, shift), jnp.zeros((2, *values.shape[1:]), values.dtype)
    anchor = lax.stop_gradient(values[0 if weights is None else jnp.argmax(weights)])
    if values.dtype == FLOAT32 and len(values) > _ROWS_FOR_ONE_PASS:
        anchor += lax.stop_gradient(weighted_mean(values - anchor[None], weights))
    offset = weighted_mean(values - anchor[None], weights)
    shift = jnp.stack([anchor, offset])
    return Rows(values, shift), shift if origin is None else origin.at[1].add(anchor + offset)


def centred(table: Table, weights: Array | None, enabled: bool = True) -> tuple[Array, Array]:
    """`centring`, carried out."""
    rows, centre = centring(table, weights, enabled)
    return rows.whole(), centre

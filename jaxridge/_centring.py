"""Centre data without losing it to a large offset.

A centre is an array `(2, ...)` of two parts whose sum is never formed before it is subtracted.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._checks import FLOAT32, FLOAT64, is_traced
from jaxridge._host import aligned, aligned_empty
from jaxridge._linalg import weigh

_ROWS_FOR_ORIGIN = 15


class Table(NamedTuple):
    """Rows, stored as `values` relative to an optional two-part `origin`."""

    values: Array
    origin: Array | None = None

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


def centred(table: Table, weights: Array | None, enabled: bool = True) -> tuple[Array, Array]:
    """The rows less their weighted mean, and that mean as a centre.

    One row is subtracted first. That is exact for values that share a large offset, and turns a
    constant column into zeros rather than into rounding that would be fitted as signal.
    """
    if not enabled:
        zero = jnp.zeros((2, *table.values.shape[1:]), table.values.dtype)
        return table.absolute(), zero
    anchor = lax.stop_gradient(table.values[0 if weights is None else jnp.argmax(weights)])
    shifted = table.values - anchor[None]
    offset = weighted_mean(shifted, weights)
    centre = jnp.stack([anchor, offset])
    if table.origin is not None:
        centre = table.origin.at[1].add(anchor + offset)
    return shifted - offset[None], centre

"""Centre data without losing it to a large offset.

A centre is an array `(2, ...)` of two parts whose sum is never formed before it is subtracted.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.checks import FLOAT32, FLOAT64, cast, is_traced
from jaxridge._core.host import aligned, aligned_empty
from jaxridge._core.types import AnyArray, Inputs
from jaxridge._linalg.arrays import weigh
from jaxridge._linalg.products import matmul

_ROWS_FOR_ORIGIN = 15
# Subtracting an outlier from n rows costs √n roundings, so longer columns move to their mean.
_ROWS_FOR_ONE_PASS = 32


class Rows(NamedTuple):
    """Rows, stored as `values` relative to an optional two-part `origin`."""

    values: Array
    origin: Array | None = None
    # The table as it came, once it has been centred or rows of weight zero have been overwritten.
    given: "Rows | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def checked_inputs(self) -> Inputs:
        return {"": (self.values, self.origin)}

    def with_values(self, values: Array) -> "Rows":
        return Rows(values, self.origin, self.unaltered())

    def unaltered(self) -> "Rows":
        """With what the caller put in rows of weight zero, which may be anything.

        Ask a function's own argument, or `problem.X` of one. Its origin may differ from this one.
        """
        return self if self.given is None else self.given

    def as_matrix(self) -> "Rows":
        """One column for a single target."""
        return jax.tree.map(lambda x: x.reshape(len(x), -1), self)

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


def to_rows(
    rows: AnyArray, dtype: np.dtype, shift: bool = True, weights: AnyArray | None = None
) -> Rows:
    """Round to `dtype`, moving wider host data close to zero first.

    Rows of weight zero have no say in the origin. For a batch `(draws, n, P)` with weights `(n,)`
    or `(draws, n)`, call `to_rows(X.swapaxes(0, 1), dtype, shift, weights.T)` and swap back.
    """
    if rows.dtype == dtype:
        return Rows(aligned(rows))
    if not (shift and _loses_digits(rows, dtype)):
        return Rows(cast("rows", rows, dtype))
    return _rows_about(rows, dtype, partial(median_of_few, weights=weights), is_traced(weights))


def to_rows_near(rows: AnyArray, dtype: np.dtype, centre: Array) -> Rows:
    """`to_rows` for new rows, each of which keeps its digits whatever the others hold."""
    if rows.dtype == dtype or not _loses_digits(rows, dtype):
        return to_rows(rows, dtype, shift=False)
    if is_traced(centre):
        return _rows_about(rows, dtype, lambda _: lax.stop_gradient(centre.sum(0)), True)
    return _rows_about(rows, dtype, lambda _: np.asarray(centre, FLOAT64).sum(0), False)


def _loses_digits(rows: AnyArray, dtype: np.dtype) -> bool:
    return dtype == FLOAT32 and isinstance(rows, np.ndarray) and rows.itemsize >= 4


def median_of_few(rows: AnyArray, weights: AnyArray | None) -> Any:
    """A point among the rows that count, which no few outliers can move far."""
    xp = jnp if is_traced((rows, weights)) else np
    steps = np.arange(_ROWS_FOR_ORIGIN, dtype=np.int32)
    if weights is None:
        few = rows[steps * np.int64(len(rows)) // _ROWS_FOR_ORIGIN]
    else:
        counted = (weights if xp is jnp else np.asarray(weights)) != 0
        counted = counted.reshape(counted.shape + (1,) * (rows.ndim - counted.ndim))
        seen = counted.astype(np.int32).cumsum(0, dtype=np.int32)
        ranks = steps.reshape(-1, *[1] * rows.ndim) * seen[-1][None, None] // _ROWS_FOR_ORIGIN
        few = xp.take_along_axis(rows, (seen[None] > ranks).argmax(1), 0)
    return xp.sort(few, axis=0)[_ROWS_FOR_ORIGIN // 2]


def _rows_about(
    rows: AnyArray, dtype: np.dtype, point_of: Callable[[Any], Any], traced: bool
) -> Rows:
    """Round host rows about a point. If that is `traced`, they go to the device in two parts."""
    with np.errstate(over="ignore", invalid="ignore"):
        if traced:
            high = rows.astype(dtype)
            # The barrier keeps XLA from adding the two constants first.
            high, low = lax.optimization_barrier((high, (rows - high).astype(dtype)))
            point = jnp.nan_to_num(point_of(high), posinf=0, neginf=0)
            return Rows((high - point[None]) + low, centre_at(point))
        exact = np.asarray(point_of(rows), FLOAT64)
        exact = np.where(np.isfinite(exact.astype(dtype)), exact, 0)
        high = exact.astype(dtype)
        origin: Any = np.array([high, exact - high], dtype)
        values: Any = np.subtract(rows, exact, out=aligned_empty(rows.shape, dtype), dtype=FLOAT64)
    return Rows(values, origin)


def weighted_mean(rows: Array, weights: Array | None) -> Array:
    if weights is None:
        # XLA reduces the short side of a wide array several times slower than it multiplies.
        wide = rows.ndim == 2 and len(rows) < rows.shape[1]
        return matmul(jnp.ones(len(rows), rows.dtype), rows) / len(rows) if wide else rows.mean(0)
    total = weights.sum()
    return weigh(weights, rows).sum(0) / jnp.where(total == 0, 1, total)


class LazyRows(NamedTuple):
    """Rows that are stored as they came, and moved by a two-part `shift` only as they are read."""

    values: Array
    shift: Array | None = None

    def whole(self) -> Array:
        return self.values if self.shift is None else Rows(self.values).relative_to(self.shift)

    def columns(self, span: slice) -> "LazyRows":
        return jax.tree.map(lambda x: x[:, span], self)


def centring(table: Rows, weights: Array | None, enabled: bool = True) -> tuple[LazyRows, Array]:
    """The rows less their weighted mean, and that mean as a centre.

    A value of each column is subtracted first. That is exact for a large offset, and turns a
    constant column into zeros rather than into rounding that would be fitted as signal.
    """
    values, origin = table.values, table.origin
    if not enabled:
        shift = None if origin is None else centre_at(-origin.sum(0))
        return LazyRows(values, shift), jnp.zeros((2, *values.shape[1:]), values.dtype)
    if weights is None:
        # The median of three rows, which no single outlier moves.
        a, b, c = (lax.stop_gradient(values[i]) for i in (0, len(values) // 2, -1))
        anchor = jnp.clip(a, jnp.minimum(b, c), jnp.maximum(b, c))
    else:
        anchor = lax.stop_gradient(values[jnp.argmax(weights)])
        if values.dtype == FLOAT32 and len(values) > _ROWS_FOR_ONE_PASS:
            anchor += lax.stop_gradient(weighted_mean(values - anchor[None], weights))
    offset = weighted_mean(values - anchor[None], weights)
    shift = jnp.stack([anchor, offset])
    return LazyRows(values, shift), shift if origin is None else origin.at[1].add(anchor + offset)


def centred(table: Rows, weights: Array | None, enabled: bool = True) -> tuple[Array, Array]:
    """`centring`, carried out."""
    rows, centre = centring(table, weights, enabled)
    return rows.whole(), centre


def _pivot(weights: Array | None) -> Array | int:
    """The row that gives way to the constant. An absent one must keep a direction of its own."""
    return 0 if weights is None else jnp.argmax(weights)


def _reflect(weights: Array | None, rows: Array) -> Array:
    """Swap the constant direction, times the weights' square roots, with minus the pivot's axis."""
    root = jnp.ones(len(rows), rows.dtype) if weights is None else jnp.sqrt(weights)
    normal = (root / jnp.sqrt((root**2).sum())).at[_pivot(weights)].add(1)
    return rows - (normal / normal[_pivot(weights)])[:, None] * matmul(normal, rows)[None]


def without_constant(rows: Array, weights: Array | None) -> Array:
    """n − 1 orthonormal combinations of the rows, which hold nothing of their mean."""
    rows = _reflect(weights, rows)
    if weights is None:
        return rows[1:]
    return jnp.where(_is_pivot(weights)[1:], rows[:1], rows[1:])


def with_constant(combinations: Array, weights: Array | None) -> Array:
    """Undoes `without_constant`, for rows without a mean."""
    rows = jnp.pad(combinations, ((1, 0), (0, 0)))
    if weights is not None:
        rows = jnp.where(_is_pivot(weights), 0, rows.at[0].set(rows[_pivot(weights)]))
    return _reflect(weights, rows)


def _is_pivot(weights: Array) -> Array:
    return jax.nn.one_hot(_pivot(weights), len(weights), dtype=bool)[:, None]

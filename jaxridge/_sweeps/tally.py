"""Mergeable statistics of non-negative values over draws, in memory that does not grow."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxridge._core.checks import cast, is_traced
from jaxridge._core.host import on_cpu
from jaxridge._core.pytrees import hidden_field, pytree, summary
from jaxridge._core.types import ArrayLike
from jaxridge._linalg.autodiff import safe_sqrt

# A float's bits, read as an integer, are a piecewise linear logarithm. A value's bin is the same
# logarithm of its distance from the pivot in float32 steps, with 16 bins to a doubling. So
# bins are finest where most values are, yet reach any heavy tail.
_FINEST = 256
_SHIFT = 19
_FIRST = int(np.float32(_FINEST).view(np.int32)) >> _SHIFT
_BINS_EACH_SIDE = 24 * 16
BINS = 2 * _BINS_EACH_SIDE
_DISTANCES = ((_FIRST + np.arange(_BINS_EACH_SIDE + 1, dtype=np.int32)) << _SHIFT).view(
    np.float32
) - _FINEST
_EDGES = np.concatenate([-_DISTANCES[:0:-1], _DISTANCES])
# Rounding the pivot to this many bits makes it the same from run to run.
_PIVOT_BITS = 10


def _bits(x: Array) -> Array:
    """In the order of the values, with all that are negative at zero."""
    return jnp.maximum(
        lax.bitcast_convert_type(lax.stop_gradient(x), np.dtype(f"i{x.dtype.itemsize}")), 0
    )


def _rounded_down(bits: Array, kept: int, dtype: DTypeLike) -> Array:
    return lax.bitcast_convert_type(bits & -(1 << (jnp.finfo(dtype).nmant - kept)), dtype)


def _step(x: Array) -> float:
    """How many steps of x's precision make one of float32."""
    return 2.0 ** (jnp.finfo(x.dtype).nmant - np.finfo(np.float32).nmant)


def _origin(pivot: Array) -> Array:
    """The bits that distances are measured from. Zero is too far from any float64."""
    return _bits(jnp.where(pivot > 0, pivot, float(np.finfo(np.float32).tiny)))


def _distance(bits: Array, pivot: Array) -> Array:
    return (bits - _origin(pivot)).astype(jnp.float32) / _step(pivot)


def _bin_at(distance: Array) -> Array:
    outward = jnp.minimum(
        (_bits(jnp.abs(distance) + _FINEST) >> _SHIFT) - _FIRST, _BINS_EACH_SIDE - 1
    )
    return jnp.where(distance < 0, _BINS_EACH_SIDE - 1 - outward, _BINS_EACH_SIDE + outward)


def _add_exactly(total: Array, term: Array) -> Array:
    """`total[0] + total[1]` is a sum whose second part collects what the first rounds away."""
    high = total[0] + term
    taken = high - total[0]
    return jnp.stack([high, total[1] + ((total[0] - (high - taken)) + (term - taken))])


@pytree
class Tally:
    """Statistics over draws for every cell, each `(len(ps), len(lams))`, plus `(q,)`.

    >>> tally = ridge.sweep_summary(key, model, n=30, ps=[1, 2], lams=[1.0], draws=50).test
    >>> tally.mean
    Array([[0.239],
           [0.227]], dtype=float32)
    """

    count: Array
    min: Array
    max: Array
    # Near the median. Sums are of deviations from it, in `_unit`s, so they cancel little.
    pivot: Array = hidden_field()
    sums: Array = hidden_field()  # (two parts, first and second power, cells...)
    histogram: Array = hidden_field()  # (cells..., bins), with no bins if quantiles are off

    def __repr__(self) -> str:
        return summary(self, "count", "mean")

    def _moments(self) -> tuple[Array, Array, Array]:
        n = self.count.astype(self.pivot.dtype)
        first, second = self.sums.sum(0) / n
        return n, first, second

    @property
    def mean(self) -> Array:
        """Near p = n a few draws dominate it: prefer the median there.

        >>> tally = ridge.sweep_summary(key, model, n=30, ps=[1, 2], lams=[1.0], draws=50).test
        >>> tally.mean
        Array([[0.239],
               [0.227]], dtype=float32)
        """
        unit = _unit(self.pivot, self.max)
        return (self.pivot / unit + self._moments()[1]) * unit

    @property
    def std(self) -> Array:
        """The standard deviation over draws, with n − 1; NaN for a single draw.

        >>> tally = ridge.sweep_summary(key, model, n=30, ps=[1, 2], lams=[1.0], draws=50).test
        >>> tally.std
        Array([[0.026],
               [0.035]], dtype=float32)
        """
        n, first, second = self._moments()
        return (
            _unit(self.pivot, self.max)
            * safe_sqrt(second - first**2)
            * jnp.sqrt(n / jnp.where(n > 1, n - 1, jnp.nan))
        )

    @property
    def stderr(self) -> Array:
        """The standard error of `mean`.

        >>> tally = ridge.sweep_summary(key, model, n=30, ps=[1, 2], lams=[1.0], draws=50).test
        >>> tally.stderr
        Array([[0.004],
               [0.005]], dtype=float32)
        """
        return self.std / jnp.sqrt(self.count.astype(self.pivot.dtype))

    @property
    def median(self) -> Array:
        """`quantile(0.5)`.

        >>> tally = ridge.sweep_summary(key, model, n=30, ps=[1, 2], lams=[1.0], draws=50).test
        >>> tally.median
        Array([[0.235],
               [0.218]], dtype=float32)
        """
        return self.quantile(0.5)

    def quantile(self, q: ArrayLike) -> Array:
        """Quantiles from the histogram, with the axes of `q` leading. They have no derivative.

        >>> tally = ridge.sweep_summary(key, model, n=30, ps=[1, 2], lams=[1.0], draws=50).test
        >>> tally.quantile([0.1, 0.5, 0.9])[:, 1, 0]
        Array([0.197, 0.218, 0.257], dtype=float32)
        """
        q = cast("q", q, np.dtype("float32"))
        if self.histogram.shape[-1] == 0:
            raise ValueError("this summary was made with quantiles=False")
        if not is_traced(q) and not ((np.asarray(q) >= 0) & (np.asarray(q) <= 1)).all():
            raise ValueError(f"q must lie between 0 and 1, not {q}")
        return _quantile(self, q)


def _unit(pivot: Array, largest: Array) -> Array:
    """A power of two near the largest value, in which no sum overflows. It has an inverse."""
    tiny = jnp.asarray(jnp.finfo(pivot.dtype).tiny)
    bits = jnp.clip(jnp.maximum(_bits(pivot), _bits(largest)), _bits(tiny), _bits(1 / tiny))
    return _rounded_down(bits, 0, pivot.dtype)


def _sums_in(unit: Array, tally: Tally) -> Array:
    ratio = _unit(tally.pivot, tally.max) / unit
    return tally.sums * jnp.stack([ratio, ratio**2])[None]


def empty_tally(pilot: Array, quantiles: bool) -> Tally:
    """`pilot` holds a few draws of the values."""
    ordered = jnp.sort(_bits(pilot), axis=0)
    middle = ordered[len(pilot) // 2]
    largest = _bits(jnp.asarray(jnp.finfo(pilot.dtype).max))
    bits = jnp.minimum(jnp.where(middle > 0, middle, ordered[-1]), largest)
    pivot = _rounded_down(bits, _PIVOT_BITS, pilot.dtype)
    sums = jnp.zeros((2, 2, *pivot.shape), pivot.dtype)
    histogram = jnp.zeros((*pivot.shape, BINS * quantiles), jnp.int32)
    return Tally(jnp.zeros((), jnp.int32), pivot + jnp.inf, pivot - jnp.inf, pivot, sums, histogram)


def add_draws(tally: Tally, values: Array, real: Array) -> Tally:
    """Draws that are not `real` repeat a real one, or are absent from a device altogether."""
    largest = jnp.maximum(tally.max, values.max(0))
    unit = _unit(tally.pivot, largest)
    flat, pivot, scale = values.reshape(len(values), -1), tally.pivot.ravel(), 1 / unit.ravel()
    deviations = (flat * scale[None] - (pivot * scale)[None]) * real.astype(flat.dtype)[:, None]
    sums = jnp.stack([deviations.sum(0), (deviations**2).sum(0)]).reshape(tally.sums.shape[1:])
    spoilt = jnp.isnan(sums[0])  # a large `min` or `max` may drop NaN
    histogram = tally.histogram
    if histogram.size:
        # By cell and bin, since one int32 cannot index every bin of a large grid.
        def count(counts: Array, draws: Array, real: Array) -> Array:
            bins = _bin_at(_distance(_bits(draws), pivot[None]))
            cells = jnp.arange(len(pivot), dtype=jnp.int32)[None]
            return counts.at[cells, bins].add(
                real[:, None], mode="promise_in_bounds", wrap_negative_indices=False
            )

        counts, ones = histogram.reshape(-1, BINS), real.astype(jnp.int32)
        if on_cpu():
            # Draw by draw: the places then stay in cache, and no two of them collide.
            draws = flat[:, None], ones[:, None]
            counts = lax.scan(lambda counts, draw: (count(counts, *draw), None), counts, draws)[0]
        else:
            counts = count(counts, flat, ones)
        histogram = counts.reshape(histogram.shape)
    return Tally(
        tally.count + real.sum(dtype=jnp.int32),
        jnp.where(spoilt, jnp.nan, jnp.minimum(tally.min, values.min(0))),
        jnp.where(spoilt, jnp.nan, largest),
        tally.pivot,
        _add_exactly(_sums_in(unit, tally), sums),
        histogram,
    )


@jax.jit
def merge_tallies(first: Tally, second: Tally) -> Tally:
    """Where the pivots differ, the second tally is moved to the first one's."""
    extremes = jnp.minimum(first.min, second.min), jnp.maximum(first.max, second.max)
    unit = _unit(first.pivot, extremes[1])
    shift = second.pivot / unit - first.pivot / unit
    linear, square = _sums_in(unit, second).sum(0)
    n = second.count.astype(unit.dtype)
    moved = jnp.stack([linear + n * shift, square + 2 * shift * linear + n * shift**2])
    histogram = first.histogram
    if histogram.size:
        offset = _distance(_origin(second.pivot), first.pivot).reshape(-1, 1)
        bins = _bin_at(offset + (_EDGES[None, 1:] / 2 + _EDGES[None, :-1] / 2))
        cells = jnp.arange(len(offset), dtype=jnp.int32)[:, None]
        histogram = (
            histogram.reshape(-1, BINS)
            .at[cells, bins]
            .add(second.histogram.reshape(-1, BINS))
            .reshape(histogram.shape)
        )
    return Tally(
        first.count + second.count,
        *extremes,
        first.pivot,
        _add_exactly(_sums_in(unit, first), moved),
        histogram,
    )


@jax.jit
def _quantile(tally: Tally, q: Array) -> Array:
    counts = tally.histogram.reshape(-1, BINS)
    up_to, pivot = jnp.cumsum(counts, axis=1, dtype=jnp.int32), _origin(tally.pivot).ravel()
    low, high = lax.stop_gradient((tally.min.ravel(), tally.max.ravel()))

    def order_statistic(rank: Array) -> Array:
        """A bin's values are taken to be evenly spread over it."""
        bins = jnp.minimum((up_to <= rank).sum(1, dtype=jnp.int32), BINS - 1)
        inside, through = (jnp.take_along_axis(x, bins[:, None], 1)[:, 0] for x in (counts, up_to))
        share = ((rank - through + inside).astype(jnp.float32) + 0.5) / inside.astype(jnp.float32)
        edges = jnp.asarray(_EDGES)
        distance = (edges[bins] * (1 - share) + edges[bins + 1] * share) * _step(low)
        reach = jnp.iinfo(pivot.dtype).max * (1 - 2.0**-20)
        steps = jnp.clip(distance, -reach, reach).astype(pivot.dtype)
        bits = pivot + jnp.clip(steps, -pivot, _bits(high) - pivot)
        value = jnp.clip(lax.bitcast_convert_type(bits, low.dtype), low, high)
        return jnp.where(rank == 0, low, jnp.where(rank >= tally.count - 1, high, value))

    def one(q: Array) -> Array:
        position = q * (tally.count - 1).astype(jnp.float32)
        rank, fraction = position.astype(jnp.int32), (position % 1).astype(low.dtype)
        value = order_statistic(rank) * (1 - fraction) + order_statistic(rank + 1) * fraction
        return jnp.where((q >= 0) & (q <= 1), value, jnp.nan)

    return lax.map(one, q.ravel()).reshape(q.shape + tally.pivot.shape)

"""Keep the digits that a large offset would take from a model's rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.checks import is_traced
from jaxridge._core.types import AnyArray
from jaxridge._data.rows import Rows, centre_at
from jaxridge._linalg.autodiff import graft
from jaxridge._linalg.products import matmul

_TYPICAL_ROWS = 15
# Rounding may cost a column this many units in the last place of its spread.
_HARMLESS = 8


def _few(rows: AnyArray) -> Any:
    return rows[:: -(-len(rows) // _TYPICAL_ROWS)]


def remainder_of(rows: AnyArray, dtype: np.dtype) -> Array | None:
    """What rounding `rows` to `dtype` loses, or None if that is nothing beside their spread."""
    if is_traced(rows) or np.can_cast(rows.dtype, dtype):
        return None
    rows = np.asarray(rows, float)
    remainder, few = rows - rows.astype(dtype), _few(rows)
    spread = np.median(np.abs(few - np.median(few, axis=0)), axis=0)
    harmless = np.abs(remainder).mean(0) <= _HARMLESS * np.finfo(dtype).eps * spread
    return None if harmless.all() else jnp.asarray(remainder.astype(dtype))


def rows_near_origin(values: Array, remainder: Array | None, rows: Array | None) -> Rows:
    """Those `rows` of `values + remainder`, or all of them."""
    if remainder is None:
        return Rows(values if rows is None else values[rows])
    return _from_median(values, remainder, rows)


@jax.jit
def _from_median(values: Array, remainder: Array, rows: Array | None) -> Rows:
    few = lax.stop_gradient(_few(values))
    origin = jnp.sort(few, axis=0)[len(few) // 2]
    if rows is not None:
        values, remainder = values[rows], remainder[rows]
    return Rows((values - origin[None]) + remainder, centre_at(origin))


def exact_product(x: Array, coef: Array) -> Array:
    """`x @ coef` in two parts, to twice the precision, however the compiler orders its sums."""
    info = jnp.finfo(x.dtype)

    def halves(a: Array) -> tuple[Array, Array]:
        high = lax.reduce_precision(lax.stop_gradient(a), info.nexp, info.nmant // 2)
        return high, lax.stop_gradient(a) - high

    columns = x.reshape(-1, *[1] * (coef.ndim - 1))
    terms = jnp.concatenate([a * b for a in halves(columns) for b in halves(coef)])
    parts = []
    for _ in range(2):
        # Multiples of this power of two add up without rounding.
        exponent = jnp.frexp(jnp.abs(terms).sum(0, keepdims=True))[1] - info.nmant + 1
        step = jnp.ldexp(jnp.ones((), x.dtype), jnp.maximum(exponent, info.minexp))
        whole = jnp.round(terms / step) * step
        parts.append(whole.sum(0))
        terms -= whole
    high = parts[0] + parts[1]
    low = (parts[1] - (high - parts[0])) + terms.sum(0)
    return jnp.stack([graft(high, matmul(x, coef)), low])

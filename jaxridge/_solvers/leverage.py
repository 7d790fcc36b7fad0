"""Rows of the residual operator of `residuals`, accurate also where leverage is near 1.

There 1 − leverage cancels, and the row's tiny shares of the other directions are lost in the
basis' rounding. So such a row's unit vector is split as e = X b + d, where b fits e and the small
remainder d is taken from the rows as they came. Then P e = P d, a direction's share of X b follows
from the penalty, and the basis is asked about small vectors alone.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import any_in_batch, fall_back, tied_to
from jaxridge._core.fallbacks import DEEPEST, compiles
from jaxridge._linalg.arrays import epsilon, weigh
from jaxridge._linalg.products import matmul
from jaxridge._solvers.design import Design
from jaxridge._solvers.residuals import Residuals

# Below this, 1 − leverage has lost too many digits.
LEAST_ROOM = 1 / 32
_ROWS_AT_ONCE = 32
# Targets this many times the norm of all others would drown them in rounding.
DROWNING = 32


class OperatorRows(NamedTuple):
    """In a row that P misses, its diagonal and P y are exactly zero."""

    left: Array  # (n, k)
    along: Array  # (k, q): UᵀW y
    diagonal: Array  # (n,): of P
    outside: Array  # (n, q): P y
    unpredictable: Array  # (n,): whether unpenalised directions alone fit the row
    room: Array  # (n,): the share of its terms that a row's usual formula leaves uncancelled
    typical: Array  # the number of a row that is no outlier


def operator_rows(residuals: Residuals, given: Array) -> OperatorRows:
    """`given` is X before centring, which spreads an outlier's rounding over its whole column."""
    residuals, given = lax.stop_gradient((residuals, given))
    design, y, n = residuals.design, residuals.y, len(residuals.y)
    left, rounding = design.maps().left, design.basis.rounding
    weights = jnp.ones(n, y.dtype) if design.weights is None else design.weights
    counted, saturated = weights > 0, residuals.dimensions <= 0

    # Where P vanishes, the shrinkages are all that is left of a row.
    ratios = residuals.relative_shrinkage(jnp.zeros((), y.dtype))[..., 0]
    shrunk = weights * (left**2 * ratios).sum(1)
    average = ratios.sum() / residuals.row_count
    room = jnp.where(saturated, shrunk / average, residuals.outside_diagonal)
    doubtful = counted & ~(room >= LEAST_ROOM) & ~jnp.isnan(shrunk)
    plain = OperatorRows(
        left,
        residuals.along,
        residuals.outside_diagonal,
        residuals.outside,
        doubtful,
        jnp.where(counted, room if design.problem.dual else residuals.outside_diagonal, 1),
        jnp.argmax(jnp.where(counted, room, -1)),
    )
    if design.problem.is_kernel:
        return plain._replace(unpredictable=jnp.zeros(n, bool))
    if not compiles(DEEPEST):
        return plain

    def remeasure(state: tuple[OperatorRows, Array]) -> tuple[OperatorRows, Array]:
        found, pending = state
        # Leverages sum to at most p + 1.
        at_once = min(n, design.shape[1] + 1, _ROWS_AT_ONCE)
        chosen, at = lax.top_k(pending.astype(y.dtype), at_once)
        root, at = jnp.sqrt(weights[at]), jnp.where(chosen > 0, at, n)
        own = jnp.arange(n, dtype=at.dtype)[:, None] == at[None]
        units = jnp.where(own, 1 / root[None], 0)
        # How much of an error in each row gets past P, and past P or the shrinkages.
        past_p = weights * jnp.where(found.diagonal > rounding, found.diagonal, 0)
        passing = jnp.stack([past_p, past_p + weights * shrunk])
        typical = jnp.argmax(jnp.where(doubtful, 0, passing[1]))
        centres = design.problem.centres
        rows = given - given[typical][None] if centres else design.rows

        shares, outside, blurs = _split_units(design, found.left, rows, units, passing)
        diagonal = matmul(weights, outside**2)
        missed = saturated | (diagonal <= jnp.minimum(blurs[0] ** 2, rounding))
        outside = jnp.where(missed[None] & counted[:, None], 0, outside)
        shrinking = jnp.where(ratios.T > 0, shares**2, 0).sum(0)
        unpredictable = missed & (shrinking <= jnp.minimum((32 * blurs[1]) ** 2, rounding))

        # If these rows' targets are outliers too, they go through the sharper vectors.
        targets = y - y[typical][None] if centres else y
        spikes = matmul(units.T, weigh(weights, targets))
        rest = jnp.where(own.any(1, keepdims=True), 0, targets)
        drowned = ((spikes**2).sum(0) > DROWNING**2 * matmul(weights, rest**2))[None]
        done = counted & ~pending & (doubtful | saturated)

        def respread() -> tuple[Array, Array]:
            along, past = _split(design, found.left, rest)
            along, past = along + matmul(shares, spikes), past + matmul(outside, spikes)
            past = jnp.where(drowned & ~done[:, None], past, found.outside)
            return jnp.where(drowned, along, found.along), past

        along, past = fall_back(drowned.any(), respread, lambda: (found.along, found.outside))

        def put(old: Array, new: Array) -> Array:
            return old.at[at].set(new, mode="drop")

        return OperatorRows(
            put(found.left, shares.T / root[:, None]),
            along,
            put(found.diagonal, jnp.where(missed, 0, diagonal)),
            put(past, matmul(weigh(weights, outside).T, past) / root[:, None]),
            put(found.unpredictable, unpredictable),
            found.room,
            found.typical,
        ), pending & ~own.any(1)

    state = tied_to(
        (residuals, given), (plain._replace(unpredictable=jnp.zeros(n, bool)), doubtful)
    )
    return lax.while_loop(lambda state: any_in_batch(state[1].any()), remeasure, state)[0]


def without_mean(design: Design, columns: Array) -> Array:
    return columns - matmul(design.shares(), columns)[None] if design.problem.centres else columns


def _split(design: Design, left: Array, columns: Array) -> tuple[Array, Array]:
    """UᵀW and P times `columns`. An outlier's rounding leaves a mean in `left` as well."""
    columns = without_mean(design, columns)
    along = matmul(left.T, weigh(design.weights, columns))
    return along, without_mean(design, columns - matmul(left, along))


def _split_units(
    design: Design, left: Array, rows: Array, units: Array, passing: Array
) -> tuple[Array, Array, Array]:
    """`_split` of some rows' `units`, and its rounding as each row of `passing` weighs it."""
    right, penalty = design.basis.right, design.problem.penalty
    inverse_squares = (design.basis.inverse_squares * design.basis.alive)[:, None]
    shares = matmul(left.T, weigh(design.weights, without_mean(design, units)))
    b = matmul(right, shares)
    d = units - matmul(rows, b)
    if design.problem.centres:
        d -= jnp.where(units > 0, d, 0).sum(0, keepdims=True)
    terms = jnp.where(units > 0, 0, matmul(jnp.abs(rows), jnp.abs(b)))
    cancelled = jnp.sqrt(matmul(passing, terms**2))
    # Where X b cancels more than the basis does, d is e itself.
    helps = cancelled[1:] < 1 / 4
    b, d = jnp.where(helps, b, 0), jnp.where(helps, d, units)

    along, outside = _split(design, left, d)
    strains, strain = penalty.apply(right).T, penalty.apply(b)
    sharper = matmul(jnp.abs(strains), jnp.abs(strain)) < 4 * inverse_squares
    shares = jnp.where(sharper, along + matmul(strains, strain) / inverse_squares, shares)
    size = jnp.sqrt(weigh(design.weights, d**2).sum(0, keepdims=True))
    return shares, outside, design.basis.rounding * size + 16 * epsilon(d) * cancelled

"""The spectrum of every n at one p, by one rank-one update a row.

Helmert's contrasts √(j/(j+1)) (row j+1 − the mean of the first j) are centred rows that nest: the
first n − 1 of them stand for the first n. A row of X is a column of Xᵀ, so `updates` serves, with
the roles of the targets and the test rows exchanged.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge._core.types import PyTree
from jaxridge._data.root import Root
from jaxridge._data.rows import Rows, centre_at
from jaxridge._linalg import lapack
from jaxridge._linalg.arrays import pad_to, weigh
from jaxridge._linalg.products import matmul
from jaxridge._sweeps.kernels.plan import Plan
from jaxridge._sweeps.kernels.spectrum import rows_to_test
from jaxridge._sweeps.kernels.triangle import Draw, Factors, Triangle, Units, squarable_unit
from jaxridge._sweeps.kernels.updates import by_updates

# Rows are rounded as a whole, so a short column is not spared as it is in `updates`. The largest
# ratio of singular values that leaves enough digits, by the size of the data's type.
_CONDITION = {4: 1e5, 8: 1e7}


def _first_row(rows: Rows) -> Array:
    first = rows.values[0]
    return centre_at(first) if rows.origin is None else rows.origin.at[1].add(first)


def _nested(rows: Array, centres: bool) -> Array:
    if not centres:
        return rows
    j = np.arange(1, len(rows), dtype=rows.dtype)[:, None]
    return np.sqrt(j / (j + 1)) * (rows[1:] - jnp.cumsum(rows, 0)[:-1] / j)


def by_row_updates(
    draw: Draw, plan: Plan, itemsize: int, visit: Callable[[Factors, Triangle, Root, Array], PyTree]
) -> tuple[PyTree, Array]:
    """As `by_grams`, for one p, equal weights and noise, and no Γ. `draw.test` is a triangle."""
    problem, centres, walk = draw.problem, draw.problem.centres, plan.along_rows
    assert walk is not None
    given = problem.X, draw.mean.as_matrix()
    # The first row is the first mean.
    centre_x, centre_y = (int(centres) * _first_row(x) for x in given)
    X, y = (
        _nested(x.relative_to(centre), centres)
        for x, centre in zip(given, (centre_x, centre_y), strict=True)
    )
    (count, q), nothing = y.shape, jnp.zeros((), X.dtype)
    units = Units(squarable_unit(y), jnp.ones(1, X.dtype))
    rows = Triangle(X, y, 0 * y[0], nothing, None, centre_x, centre_y, units, None)
    test, y = rows_to_test(rows, draw.test, problem.intercept), y / units.y[None]
    # Each contrast's share of the mean.
    j = np.arange(1, count + 1, dtype=X.dtype)
    shares = int(centres) / np.sqrt(j * (j + 1))
    squares, means = jnp.cumsum(y**2, 0), jnp.cumsum(weigh(shares, y), 0)
    Q, R = lapack.qr(X.T)
    transposed = rows._replace(X=R, y=matmul(test.x, Q).T)
    sums = pad_to(jnp.concatenate([y.T, shares[None]]), q + 1 + count)

    def read(swapped: Factors, size: Array) -> tuple[PyTree, Array]:
        alive, inverse = swapped.alive, swapped.inverse_values
        root_n, values = (
            jnp.sqrt((size + int(centres)).astype(X.dtype)),
            jnp.where(alive > 0, 1 / inverse, 0),
        )
        along = (swapped.tested[:q] * values[None]).T
        tested = (swapped.along.T * inverse[None]).at[0].add(-swapped.tested[q] * values)
        unreached = jnp.maximum(squares[size - 1] - (along**2).sum(0), 0)
        factors = Factors(
            alive, inverse * root_n, along / root_n, unreached / root_n**2, tested * root_n, None
        )
        found = visit(
            factors,
            rows._replace(dimensions=size.astype(X.dtype)),
            test._replace(y=test.y.at[0].add(-means[size - 1])),
            jnp.asarray(plan.columns, size.dtype),
        )
        expected = jnp.arange(len(alive), dtype=size.dtype) < jnp.minimum(size, len(R))
        return found, (expected & (values * _CONDITION[itemsize] <= values[0])).any()

    (found, faint), doubtful = by_updates(transposed, sums, None, walk.stages, read, False)
    return jax.tree.map(lambda x: x[:, None], found), doubtful | faint.any()

"""The exact errors over a grid of (draw, p, λ), for given designs."""

from typing import Any

import jax
import numpy as np

from jaxridge._arguments import read_intercept, require_targets
from jaxridge._cells import Inputs, find_cells
from jaxridge._centring import Table, to_table
from jaxridge._checks import (
    as_array,
    cast,
    require_axes,
    require_shape,
    require_values,
    working_dtype,
)
from jaxridge._devices import stage
from jaxridge._grid_results import GridErrors
from jaxridge._host import on_cpu
from jaxridge._moments import require_moments
from jaxridge._request import read_grid, runs_eagerly


def error_grid(
    X: Any,
    mean: Any,
    lams: Any,
    *,
    ps: Any,
    noise_var: Any,
    test: Any,
    intercept: str = "fit",
    weights: Any = None,
    tikhonov: Any = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> GridErrors:
    """`errors` of the first p columns, for every draw, p in `ps` and λ in `lams`.

    `X` is `(draws, n, P)` and `mean` is `(draws, n)` or `(draws, n, q)`. The fields of the result
    are `(draws, len(ps), len(lams))`, plus `(q,)`. `noise_var` and `weights` are as in `errors`;
    those given per row may also have a leading axis of draws, and so may `test`. Model p uses
    the first p columns of `tikhonov`. `batch_size` and `progress` are as in `sweep`.

    >>> designs, means = X.reshape(2, 10, 5), mean.reshape(2, 10)
    >>> given = dict(ps=[1, 3, 5], noise_var=0.01, test=population)
    >>> ridge.error_grid(designs, means, [0.1, 1.0], **given).test.shape
    (2, 3, 2)
    """
    X, mean = as_array("X", X), as_array("mean", mean)
    require_axes("X", X.shape, "draws, n, P")
    require_targets("mean", mean.shape, X.shape)
    dtype, draws = working_dtype(X, mean), len(X)
    reason = f"X has shape {X.shape} and mean {mean.shape}"
    noise = cast("noise_var", noise_var, dtype)
    require_shape(
        "noise_var", noise.shape, [(), mean.shape[2:], mean.shape[1:], mean.shape], reason
    )
    if weights is not None:
        weights = cast("weights", weights, dtype)
        require_shape("weights", weights.shape, [X.shape[1:2], X.shape[:2]], reason)
    require_moments("test", test, X.shape[2], mean.shape[2:], reason, ((), (draws,)))
    centres = read_intercept(intercept) != "none"
    own = dict(X=_tables(X, dtype, centres), mean=_tables(mean, dtype, centres))
    shared = dict(noise_var=noise, weights=weights, test=test.astype(dtype))
    per_draw = dict(
        noise_var=noise.ndim == mean.ndim, weights=np.ndim(weights) == 2, test=test.count.ndim == 1
    )
    own |= {name: shared.pop(name) for name in per_draw if per_draw[name]}
    eager = runs_eagerly((own, shared, lams, tikhonov))
    grid = read_grid(
        own, shared, lams, ps, intercept, tikhonov, range(draws), batch_size, None, eager
    )
    grid.require_room("Pass fewer draws at a time, or use sweep_summary.")
    if not grid.eager:
        require_values(**own)
        found = stage(find_cells, None, grid.job, False)(own, grid.shared)
        return grid.result(grid.fields(found))

    # On a CPU, slices of a NumPy view cost nothing.
    source = jax.tree.map(np.asarray, own) if on_cpu() else own

    def chunk(start: int) -> Inputs:
        stop = start + grid.schedule.chunk
        index = (
            slice(start, stop) if stop <= draws else np.minimum(np.arange(start, stop), draws - 1)
        )
        return jax.tree.map(lambda x: x[index], source)

    chunks = grid.run(chunk, progress, diagnose=lambda _: require_values(**own))
    return grid.result(grid.gather(chunks))


def _tables(rows: Any, dtype: np.dtype, centres: bool) -> Table:
    if rows.dtype == dtype:
        return Table(rows)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), to_table(rows.swapaxes(0, 1), dtype, centres))

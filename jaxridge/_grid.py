"""The exact errors over a grid of (draw, p, λ), for given designs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxridge._arguments import read_intercept, require_targets
from jaxridge._cells import find_cells
from jaxridge._centring import Table, to_table
from jaxridge._checks import as_array, cast, require_axes, require_shape, working_dtype
from jaxridge._draws import Inputs, require_good_draws
from jaxridge._grid_results import GridErrors
from jaxridge._host import on_cpu
from jaxridge._moments import require_moments
from jaxridge._request import NO_LAMS, Grid, read_grid
from jaxridge._sharding import replicated
from jaxridge._spectra import Spectra, find_spectra


def _on_device(x: Any) -> jax.Array:
    return replicated(jnp.asarray(x))


class _Given(NamedTuple):
    """Draws that the caller made."""

    own: Inputs
    draws: range

    def choose_mesh(self, eager: bool) -> None:
        return None

    def outline(self) -> Inputs:
        return self.own

    def arrays(self) -> Inputs:
        return self.own

    def diagnose(self, chunk: Inputs, shared: Inputs) -> None:
        require_good_draws(self.own, shared)

    def reader(self, size: int, mesh: Any, eager: bool) -> Callable[[Any], Inputs]:
        # On a CPU, slices of a NumPy view cost nothing.
        own = jax.tree.map(np.asarray if eager and on_cpu() else _on_device, self.own)
        places, last = np.arange(size, dtype=np.int32), len(self.draws) - 1

        def read(start: Any) -> Inputs:
            if size == len(self.draws):
                return own
            if eager and start + size - 1 <= last:
                return jax.tree.map(lambda x: x[start : start + size], own)
            index = (np if eager else jnp).minimum(start + places, last)
            return jax.tree.map(lambda x: x[index], own)

        return read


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
    grid = _read(X, mean, lams, ps, noise_var, test, intercept, weights, tikhonov, batch_size)
    grid.require_room("Pass fewer draws at a time, or use sweep_summary.")
    return grid.labelled(grid.gather(find_cells, progress))


def factor_grid(
    X: Any,
    mean: Any,
    *,
    ps: Any,
    noise_var: Any,
    test: Any,
    intercept: str = "fit",
    weights: Any = None,
    tikhonov: Any = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Spectra:
    """All that `error_grid` computes before it sees λ, from the same arguments.

    >>> designs, means = X.reshape(2, 10, 5), mean.reshape(2, 10)
    >>> ridge.factor_grid(designs, means, ps=[1, 3, 5], noise_var=0.01, test=population)
    Spectra(draws=2, ps=(1, 3, 5), float32)
    """
    grid = _read(X, mean, NO_LAMS, ps, noise_var, test, intercept, weights, tikhonov, batch_size)
    return find_spectra(grid, progress)


def _read(
    X: Any,
    mean: Any,
    lams: Any,
    ps: Any,
    noise_var: Any,
    test: Any,
    intercept: str,
    weights: Any,
    tikhonov: Any,
    batch_size: int | None,
) -> Grid:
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

    def tables(rows: Any) -> Table:
        if rows.dtype == dtype:
            return Table(rows)
        table = to_table(
            rows.swapaxes(0, 1), dtype, centres, None if weights is None else weights.T
        )
        return jax.tree.map(lambda x: x.swapaxes(0, 1), table)

    own = dict(X=tables(X), mean=tables(mean))
    shared = dict(noise_var=noise, weights=weights, test=test.astype(dtype))
    per_draw = dict(
        noise_var=noise.ndim == mean.ndim, weights=np.ndim(weights) == 2, test=test.count.ndim == 1
    )
    own |= {name: shared.pop(name) for name in per_draw if per_draw[name]}
    grid = read_grid(_Given(own, range(draws)), shared, lams, ps, intercept, tikhonov, batch_size)
    if not grid.eager:
        require_good_draws(own, shared)
    return grid

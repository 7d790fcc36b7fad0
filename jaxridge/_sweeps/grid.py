"""The exact errors over a grid of (draw, p, λ), for given designs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxridge._core.checks import as_array, cast, require_axes, require_shape, working_dtype
from jaxridge._core.host import on_cpu
from jaxridge._core.sharding import replicated
from jaxridge._core.types import AnyArray, ArrayLike, Inputs, PyTree
from jaxridge._data.arguments import read_intercept, read_sizes, require_targets
from jaxridge._data.rows import Rows, to_rows
from jaxridge._estimates.moments import Moments, require_moments
from jaxridge._sweeps.cells import find_cells
from jaxridge._sweeps.draws import require_good_draws
from jaxridge._sweeps.request import NO_LAMS, Grid, read_grid
from jaxridge._sweeps.results import GridErrors
from jaxridge._sweeps.spectra import Spectra, find_spectra


def _on_device(x: AnyArray) -> jax.Array:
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

    def reader(self, size: int, mesh: Mesh | None, eager: bool) -> Callable[[PyTree], Inputs]:
        # On a CPU, slices of a NumPy view cost nothing.
        hosted = eager and on_cpu()
        own = jax.tree.map(lambda x: np.asarray(x) if hosted else _on_device(x), self.own)
        places, last = np.arange(size, dtype=np.int32), len(self.draws) - 1

        def read(start: PyTree) -> Inputs:
            if size == len(self.draws):
                return own
            if eager and start + size - 1 <= last:
                return jax.tree.map(lambda x: x[start : start + size], own)
            index = (np if eager else jnp).minimum(start + places, last)
            return jax.tree.map(lambda x: x[index], own)

        return read


def error_grid(
    X: ArrayLike,
    mean: ArrayLike,
    lams: ArrayLike,
    *,
    ps: ArrayLike,
    ns: ArrayLike | None = None,
    noise_var: ArrayLike,
    test: Moments,
    intercept: str = "fit",
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> GridErrors:
    """`errors` of the first p columns, for every draw, p in `ps` and λ in `lams`.

    The fields of the result are `(draws, len(ps), len(lams))`, plus `(q,)`. `test`, and `weights`
    and noise by row, may have a leading axis of draws. Size p uses p columns of `tikhonov`.

    Args:
        X: `(draws, n, P)`.
        mean: E[y | x] at those rows, `(draws, n)` or `(draws, n, q)`.

    >>> designs, means = X.reshape(2, 10, 5), mean.reshape(2, 10)
    >>> given = dict(ps=[1, 3, 5], noise_var=0.01, test=population)
    >>> ridge.error_grid(designs, means, [0.1, 1.0], **given).test[0]
    Array([[5.181, 5.344],
           [3.293, 3.370],
           [0.228, 1.494]], dtype=float32)
    """
    grid = _read(X, mean, lams, ps, ns, noise_var, test, intercept, weights, tikhonov, batch_size)
    grid.require_room("Pass fewer draws at a time, or use sweep_summary.")
    return grid.labelled(grid.gather(find_cells, progress))


def factor_grid(
    X: ArrayLike,
    mean: ArrayLike,
    *,
    ps: ArrayLike,
    ns: ArrayLike | None = None,
    noise_var: ArrayLike,
    test: Moments,
    intercept: str = "fit",
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Spectra:
    """All that `error_grid` computes before it sees λ, from the same arguments.

    Args:
        X: `(draws, n, P)`.
        mean: E[y | x] at those rows, `(draws, n)` or `(draws, n, q)`.

    >>> designs, means = X.reshape(2, 10, 5), mean.reshape(2, 10)
    >>> ridge.factor_grid(designs, means, ps=[1, 3, 5], noise_var=0.01, test=population)
    Spectra(draws=2, ps=(1, 3, 5), float32)
    """
    grid = _read(
        X, mean, NO_LAMS, ps, ns, noise_var, test, intercept, weights, tikhonov, batch_size
    )
    return find_spectra(grid, progress)


def _read(
    X: ArrayLike,
    mean: ArrayLike,
    lams: ArrayLike,
    ps: ArrayLike,
    ns: ArrayLike | None,
    noise_var: ArrayLike,
    test: Moments,
    intercept: str,
    weights: ArrayLike | None,
    tikhonov: ArrayLike | None,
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

    def tables(rows: Array) -> Rows:
        if rows.dtype == dtype:
            return Rows(rows)
        table = to_rows(rows.swapaxes(0, 1), dtype, centres, None if weights is None else weights.T)
        return jax.tree.map(lambda x: x.swapaxes(0, 1), table)

    own = dict(X=tables(X), mean=tables(mean))
    shared = dict(noise_var=noise, weights=weights, test=test.astype(dtype))
    per_draw = dict(
        noise_var=noise.ndim == mean.ndim,
        weights=weights is not None and np.ndim(weights) == 2,
        test=test.count.ndim == 1,
    )
    own |= {name: shared.pop(name) for name in per_draw if per_draw[name]}
    ns = None if ns is None else read_sizes("ns", ns, X.shape[1], "rows of X")
    grid = read_grid(
        _Given(own, range(draws)), shared, lams, ps, ns, intercept, tikhonov, batch_size
    )
    if not grid.eager:
        require_good_draws(own, shared)
    return grid

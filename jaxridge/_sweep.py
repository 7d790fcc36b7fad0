"""Sweeps: the error grid over training sets drawn from a model."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxridge._arguments import read_weights
from jaxridge._cells import find_cells
from jaxridge._devices import choose_mesh, collect, snapshot
from jaxridge._drawing import Sampler, read_draws, read_model
from jaxridge._draws import Inputs, require_good_draws
from jaxridge._grid_results import GridErrors
from jaxridge._moments import require_moments
from jaxridge._request import NO_LAMS, Chunk, Grid, read_grid
from jaxridge._running import with_progress
from jaxridge._spectra import Spectra, find_spectra


class Drawn(NamedTuple):
    """Draws from a model, made on the devices that use them."""

    sampler: Sampler
    draws: range
    mesh: Mesh | None

    def choose_mesh(self, eager: bool) -> Mesh | None:
        return choose_mesh(self.mesh, eager)

    def outline(self) -> Inputs:
        return self.sampler.outline()

    def arrays(self) -> Any:
        return self.sampler.arguments

    def diagnose(self, chunk: Inputs, shared: Inputs) -> None:
        require_good_draws(chunk, shared)

    def reader(self, size: int, mesh: Mesh | None, eager: bool) -> Callable[[Any], Inputs]:
        draws, xp = self.draws, np if eager else jnp
        draw, arguments = self.sampler.stage(mesh), self.sampler.arguments

        def numbers(start: Any) -> Any:
            places = xp.minimum(xp.arange(size, dtype=np.int32), len(draws) - 1 - start)
            return (draws.start + draws.step * (start + places)).astype(np.int32)

        if eager:
            arguments = snapshot(arguments, mesh)
            draw = draw.lower(numbers(0), arguments).compile()
        return lambda start: draw(numbers(start), arguments)


def read_sweep(
    key: Any,
    model: Any,
    n: int,
    ps: Any,
    lams: Any,
    draws: Any,
    test: Any,
    batch_size: int | None,
    intercept: str,
    weights: Any,
    tikhonov: Any,
    mesh: Mesh | None,
    may_be_empty: bool = False,
) -> Grid:
    sampler, test = read_model(key, model, n, test)
    draws = read_draws(draws)
    if not draws and not may_be_empty:
        raise ValueError(f"draws is empty: {draws}")
    own = sampler.outline()
    X, mean = own["X"].values, own["mean"].values
    shared = dict(weights=read_weights(weights, X.shape[1:], X.dtype))
    if "test" not in own:
        reason = f"X has shape {X.shape[1:]} and mean {mean.shape[1:]}"
        require_moments("test", test, X.shape[2], mean.shape[2:], reason)
        shared["test"] = test.astype(X.dtype)
    return read_grid(Drawn(sampler, draws, mesh), shared, lams, ps, intercept, tikhonov, batch_size)


def sweep(
    key: Array,
    model: Any,
    *,
    n: int,
    ps: Any,
    lams: Any,
    draws: int | range,
    test: Any = None,
    batch_size: int | None = None,
    intercept: str = "fit",
    weights: Any = None,
    tikhonov: Any = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> GridErrors:
    """`error_grid` over training sets of n rows drawn from `model`.

    Fields are `(draws, len(ps), len(lams))`, plus `(q,)`. `draws` is a count or a range, and draw
    i depends only on `key` and i. `test` is `Moments`, or a function from the drawn model to
    them; by default the model's own. `batch_size`, the draws computed side by side on a device,
    is chosen from the shapes. An eager call uses all local devices unless given a `mesh`, and
    shows a progress bar in a terminal or notebook unless `progress` says otherwise.

    >>> ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4).test.shape
    (4, 2, 2)
    """
    grid = read_sweep(
        key, model, n, ps, lams, draws, test, batch_size, intercept, weights, tikhonov, mesh
    )
    grid.require_room(
        "Use sweep_summary for a summary over draws (means, quantiles, the best cells), "
        "or sweep_chunks to take the cells a chunk at a time."
    )
    return grid.labelled(grid.gather(find_cells, progress))


def factor_sweep(
    key: Array,
    model: Any,
    *,
    n: int,
    ps: Any,
    draws: int | range,
    test: Any = None,
    batch_size: int | None = None,
    intercept: str = "fit",
    weights: Any = None,
    tikhonov: Any = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Spectra:
    """All that `sweep` computes before it sees λ, from the same arguments and the same draws.

    >>> spectra = ridge.factor_sweep(key, model, n=30, ps=[1, 2, 3], draws=100)
    >>> best = ridge.tune(lambda lam: spectra.errors_at(lam).test.mean(0), jnp.ones(3))
    >>> best.converged.tolist()
    [True, True, True]
    """
    grid = read_sweep(
        key, model, n, ps, NO_LAMS, draws, test, batch_size, intercept, weights, tikhonov, mesh
    )
    return find_spectra(grid, progress)


def sweep_chunks(
    key: Array,
    model: Any,
    *,
    n: int,
    ps: Any,
    lams: Any,
    draws: int | range,
    test: Any = None,
    batch_size: int | None = None,
    intercept: str = "fit",
    weights: Any = None,
    tikhonov: Any = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Iterator[GridErrors]:
    """`sweep`, yielded in order as chunks finish. Each chunk's `draws` is its range.

    Save them as you like, and resume with `draws=range(chunk.draws.stop, total)`.

    >>> chunks = ridge.sweep_chunks(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4)
    >>> [i for chunk in chunks for i in chunk.draws]
    [0, 1, 2, 3]
    """
    grid = read_sweep(
        key, model, n, ps, lams, draws, test, batch_size, intercept, weights, tikhonov, mesh, True
    )
    if not grid.eager:
        raise ValueError("sweep_chunks runs eagerly only; under jit, vmap or grad use sweep")

    run, starts, threads = grid.runner(find_cells), grid.starts, grid.schedule.threads

    def chunks() -> Iterator[Chunk]:
        # Nothing runs ahead, so BLAS has its threads back whenever the caller's code runs.
        for i in range(0, len(starts), threads):
            yield from list(run(starts[i : i + threads]))

    def labelled(start: int, count: int, errors: Any) -> GridErrors:
        errors = jax.tree.map(
            lambda x: x if count == len(x) else x[:count], collect(errors, grid.mesh)
        )
        return grid.labelled(errors, grid.draws[start : start + count])

    return (labelled(*chunk) for chunk in with_progress(chunks(), len(grid.draws), progress))

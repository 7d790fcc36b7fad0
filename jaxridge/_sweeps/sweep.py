"""Sweeps: the error grid over training sets drawn from a model."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxridge._core.types import ArrayLike, Inputs, PyTree
from jaxridge._data.arguments import read_sizes, read_weights
from jaxridge._estimates.moments import require_moments
from jaxridge._sweeps.cells import find_cells
from jaxridge._sweeps.drawing import Sampler, read_draws, read_model
from jaxridge._sweeps.draws import require_good_draws
from jaxridge._sweeps.model import Model, TestLike, full_width
from jaxridge._sweeps.request import NO_LAMS, Chunk, Grid, read_grid
from jaxridge._sweeps.results import GridErrors
from jaxridge._sweeps.running.devices import choose_mesh, collect, snapshot
from jaxridge._sweeps.running.threads import with_progress
from jaxridge._sweeps.spectra import Spectra, find_spectra


class Drawn(NamedTuple):
    """Draws from a model, made on the devices that use them."""

    sampler: Sampler
    draws: range
    mesh: Mesh | None

    def choose_mesh(self, eager: bool) -> Mesh | None:
        return choose_mesh(self.mesh, eager)

    def outline(self) -> Inputs:
        return self.sampler.outline()

    def arrays(self) -> PyTree:
        return self.sampler.arguments

    def diagnose(self, chunk: Inputs, shared: Inputs) -> None:
        require_good_draws(chunk, shared)

    def reader(self, size: int, mesh: Mesh | None, eager: bool) -> Callable[[PyTree], Inputs]:
        draws, xp = self.draws, np if eager else jnp
        stage, arguments = self.sampler.stage(mesh), self.sampler.arguments

        def numbers(start: PyTree) -> PyTree:
            places = xp.minimum(xp.arange(size, dtype=np.int32), len(draws) - 1 - start)
            return (draws.start + draws.step * (start + places)).astype(np.int32)

        arguments = snapshot(arguments, mesh) if eager else arguments
        draw = stage.lower(numbers(0), arguments).compile() if eager else stage
        return lambda start: draw(numbers(start), arguments)


def read_sweep(
    key: Array,
    model: Model,
    n: int | None,
    ns: ArrayLike | None,
    ps: ArrayLike,
    lams: ArrayLike,
    draws: int | range,
    test: TestLike,
    batch_size: int | None,
    intercept: str,
    weights: ArrayLike | None,
    tikhonov: ArrayLike | None,
    mesh: Mesh | None,
    may_be_empty: bool = False,
) -> Grid:
    if (n is None) == (ns is None):
        raise ValueError("give either n, the number of training rows, or a list ns of them")
    ns = None if ns is None else read_sizes("ns", ns, math.inf, "")
    sampler, population = read_model(key, model, n if ns is None else max(ns), test)
    draws = read_draws(draws)
    if not draws and not may_be_empty:
        raise ValueError(f"draws is empty: {draws}")
    own = sampler.outline()
    X, mean = own["X"].values, own["mean"].values
    shared: Inputs = dict(weights=read_weights(weights, X.shape[1:], X.dtype))
    if "test" not in own:
        reason = f"X has shape {X.shape[1:]} and mean {mean.shape[1:]}"
        shared["test"] = require_moments(
            "test", population, X.shape[2], mean.shape[2:], reason
        ).astype(X.dtype)
    return read_grid(
        Drawn(sampler, draws, mesh),
        shared,
        lams,
        ps,
        ns,
        intercept,
        tikhonov,
        batch_size,
        full_width(model),
    )


def sweep(
    key: Array,
    model: Model,
    *,
    n: int | None = None,
    ns: ArrayLike | None = None,
    ps: ArrayLike,
    lams: ArrayLike,
    draws: int | range,
    test: TestLike = None,
    batch_size: int | None = None,
    intercept: str = "fit",
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> GridErrors:
    """`error_grid` over training sets of n rows drawn from `model`.

    Fields are `(draws, len(ps), len(lams))`, plus `(q,)`. Give `n` or `ns`.

    >>> ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4).test[0]
    Array([[0.133, 0.227],
           [0.114, 0.214]], dtype=float32)
    """
    grid = read_sweep(
        key, model, n, ns, ps, lams, draws, test, batch_size, intercept, weights, tikhonov, mesh
    )
    grid.require_room(
        "Use sweep_summary for a summary over draws (means, quantiles, the best cells), "
        "or sweep_chunks to take the cells a chunk at a time."
    )
    return grid.labelled(grid.gather(find_cells, progress))


def factor_sweep(
    key: Array,
    model: Model,
    *,
    n: int | None = None,
    ns: ArrayLike | None = None,
    ps: ArrayLike,
    draws: int | range,
    test: TestLike = None,
    batch_size: int | None = None,
    intercept: str = "fit",
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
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
        key, model, n, ns, ps, NO_LAMS, draws, test, batch_size, intercept, weights, tikhonov, mesh
    )
    return find_spectra(grid, progress)


def sweep_chunks(
    key: Array,
    model: Model,
    *,
    n: int | None = None,
    ns: ArrayLike | None = None,
    ps: ArrayLike,
    lams: ArrayLike,
    draws: int | range,
    test: TestLike = None,
    batch_size: int | None = None,
    intercept: str = "fit",
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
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
        key,
        model,
        n,
        ns,
        ps,
        lams,
        draws,
        test,
        batch_size,
        intercept,
        weights,
        tikhonov,
        mesh,
        True,
    )
    if not grid.eager:
        raise ValueError("sweep_chunks runs eagerly only; under jit, vmap or grad use sweep")

    run, starts, threads = grid.runner(find_cells), grid.starts, grid.schedule.threads

    def chunks() -> Iterator[Chunk]:
        # Nothing runs ahead, so no thread is left working while the caller's code runs.
        for i in range(0, len(starts), threads):
            yield from list(run(starts[i : i + threads]))

    def labelled(start: int, count: int, errors: PyTree) -> GridErrors:
        errors = jax.tree.map(
            lambda x: x if count == len(x) else x[:count], collect(errors, grid.mesh)
        )
        return grid.labelled(errors, grid.draws[start : start + count])

    return (labelled(*chunk) for chunk in with_progress(chunks(), len(grid.draws), progress))

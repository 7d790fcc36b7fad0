"""The best λ for every draw and p, by gradient."""

from dataclasses import replace
from typing import Any

import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from jaxridge._cells import Inputs, Job, make_draw, map_draws
from jaxridge._checks import poison, require_values, values_are_good
from jaxridge._devices import collect, require_room, stage
from jaxridge._errors import exact_errors
from jaxridge._factor import regress
from jaxridge._problem import Problem
from jaxridge._running import join_chunks, run_chunks
from jaxridge._sizes import for_each_size
from jaxridge._sweep import read_sweep
from jaxridge._tune import Tuned, tune

# For sizing batches, a search costs about as much as a grid this long.
_LIKE_A_GRID_OF = 1024


def sweep_tune(
    key: Array,
    model: Any,
    *,
    n: int,
    ps: Any,
    draws: int | range,
    bounds: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    test: Any = None,
    batch_size: int | None = None,
    intercept: str = "fit",
    weights: Any = None,
    tikhonov: Any = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Tuned:
    """`tune` the test error, summed over targets, on each training set of `sweep` and each p.

    The fields are `(draws, len(ps))`, and there is no `history`.

    >>> ridge.sweep_tune(key, model, n=30, ps=[1, 2], draws=4).lam.shape
    (4, 2)
    """
    stand_in = np.ones(_LIKE_A_GRID_OF, np.float32)
    job = read_sweep(
        key, model, n, ps, stand_in, draws, test, batch_size, intercept, weights, tikhonov, mesh
    )
    grid, inputs = job.grid, job.inputs()
    shape = len(grid.draws), len(grid.job.plan.ps)
    require_room(
        f"The result, of shape {shape},", 22 * shape[0] * shape[1], "Pass fewer draws at a time."
    )
    if bounds is not None:
        bounds = tuple(None if bound is None else float(bound) for bound in bounds)
    search = stage(_tune_draws, grid.mesh, (grid.job, bounds, optimizer), grid.eager)
    if not grid.eager:
        return job.scan(lambda _, start: (None, search(inputs(start), grid.shared)))[1]

    def work(start: int) -> Tuned:
        own = inputs(start)
        tuned = collect(search(own, grid.shared), grid.mesh)
        if np.isnan(tuned.loss).any():
            require_values(**collect(own, grid.mesh))
        return tuned

    return join_chunks(run_chunks(work, shape[0], grid.schedule, progress), shape[0])


def _tune_draws(own: Inputs, shared: Inputs, static: tuple[Job, Any, Any]) -> Tuned:
    job, bounds, optimizer = static

    def one(own: Inputs) -> Tuned:
        draw, good = make_draw({**shared, **own}, job), values_are_good(**shared, **own)

        def search(problem: Problem) -> Tuned:
            test, regression = draw.test.leading(problem.shape[1]), regress(problem, draw.mean)

            def loss(lam: Array) -> Array:
                flat = poison(lam, good).reshape(1, 1, 1)
                _, bias2, variance = exact_errors(regression, flat, draw.noise_var, test)
                return (bias2 + variance).sum()

            tuned = tune(
                loss, np.ones((), shared["lams"].dtype), bounds=bounds, optimizer=optimizer
            )
            return replace(tuned, loss=tuned.loss + test.noise_var.sum(), history=None)

        return for_each_size(search, draw.problem, job.plan.ps)

    return map_draws(one, own, job.batch)

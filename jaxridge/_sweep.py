"""Sweeps: the error grid over training sets drawn from a model."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxridge._arguments import read_weights
from jaxridge._cells import Found, Inputs, find_cells
from jaxridge._checks import is_traced, require_values
from jaxridge._devices import choose_mesh, stage
from jaxridge._drawing import Sampler, read_draws, read_model
from jaxridge._grid_results import GridErrors
from jaxridge._moments import require_moments
from jaxridge._request import Grid, read_grid, runs_eagerly


class Sweep(NamedTuple):
    """A checked request, ready to run."""

    grid: Grid
    sampler: Sampler

    def numbers(self, start: Any) -> Any:
        """The draws of the chunk at `start`. The last chunk repeats the final draw."""
        draws, xp = self.grid.draws, jnp if is_traced(start) else np
        places = xp.minimum(
            xp.arange(self.grid.schedule.chunk, dtype=np.int32), len(draws) - 1 - start
        )
        return (draws.start + draws.step * (start + places)).astype(np.int32)

    def inputs(self) -> Callable[[Any], Inputs]:
        draw = self.sampler.compiled(self.grid.mesh, self.grid.eager)
        return lambda start: draw(self.numbers(start), self.sampler.key)

    def chunks(self, progress: bool | None) -> Iterator[tuple[int, int, Found]]:
        return self.grid.run(self.inputs(), progress, lambda own: require_values(**own))

    def find(self) -> Callable[[Array], Found]:
        """The traced form of `chunks`, for the chunk at a given start."""
        inputs, cells = self.inputs(), stage(find_cells, self.grid.mesh, self.grid.job, False)
        return lambda start: cells(inputs(start), self.grid.shared)

    def scan(
        self, step: Callable[[Any, Array], tuple[Any, Any]], carry: Any = None
    ) -> tuple[Any, Any]:
        """Scan `step(carry, start)` over the chunks, and join what it gives per draw."""
        draws = len(self.grid.draws)
        starts = jnp.arange(0, draws, self.grid.schedule.chunk, dtype=jnp.int32)
        carry, parts = lax.scan(jax.checkpoint(step, prevent_cse=False), carry, starts)
        return carry, jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:draws], parts)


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
) -> Sweep:
    sampler, test = read_model(key, model, n, test)
    draws = read_draws(draws)
    if not draws and not may_be_empty:
        raise ValueError(f"draws is empty: {draws}")
    own, sources = sampler.outline()
    X, mean = own["X"].values, own["mean"].values
    shared = dict(weights=read_weights(weights, X.shape[1:], X.dtype))
    if "test" not in own:
        reason = f"X has shape {X.shape[1:]} and mean {mean.shape[1:]}"
        require_moments("test", test, X.shape[2], mean.shape[2:], reason)
        shared["test"] = test.astype(X.dtype)
    eager = runs_eagerly((sources, shared, lams, tikhonov))
    mesh = choose_mesh(mesh, eager)
    grid = read_grid(own, shared, lams, ps, intercept, tikhonov, draws, batch_size, mesh, eager)
    return Sweep(grid, sampler)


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
    job = read_sweep(
        key, model, n, ps, lams, draws, test, batch_size, intercept, weights, tikhonov, mesh
    )
    grid = job.grid
    grid.require_room(
        "Use sweep_summary for a summary over draws (means, quantiles, the best cells), "
        "or sweep_chunks to take the cells a chunk at a time."
    )
    if grid.eager:
        return grid.result(grid.gather(job.chunks(progress)))
    find = job.find()
    return grid.result(job.scan(lambda _, start: (None, grid.fields(find(start))))[1])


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
    job = read_sweep(
        key, model, n, ps, lams, draws, test, batch_size, intercept, weights, tikhonov, mesh, True
    )
    grid = job.grid
    if not grid.eager:
        raise ValueError("sweep_chunks runs eagerly only; under jit, vmap or grad use sweep")

    def labelled(start: int, count: int, found: Found) -> GridErrors:
        errors = jax.tree.map(lambda x: x if count == len(x) else x[:count], grid.fields(found))
        return grid.result(errors, grid.draws[start : start + count])

    return (labelled(*chunk) for chunk in job.chunks(progress))

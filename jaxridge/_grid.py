"""The exact errors over a grid of (draw, p, λ), for given designs."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxridge._cells import Found, Inputs, Job, find_cells
from jaxridge._centring import Table, to_table
from jaxridge._checks import (
    FLOAT32,
    Shape,
    as_array,
    cast,
    is_traced,
    require_axes,
    require_shape,
    require_values,
    working_dtype,
)
from jaxridge._devices import collect, on_cpu, stage
from jaxridge._errors import Errors, assemble
from jaxridge._grid_results import GridErrors
from jaxridge._moments import require_moments
from jaxridge._plan import make_plan
from jaxridge._problem import read_intercept, read_ps, read_tikhonov, require_targets
from jaxridge._schedule import (
    Schedule,
    join_chunks,
    make_schedule,
    require_room,
    run_chunks,
    working_numbers,
)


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
    dtype, draws, reason = (
        working_dtype(X, mean),
        len(X),
        f"X has shape {X.shape} and mean {mean.shape}",
    )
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
    grid = read_grid(
        own, shared, lams, ps, intercept, tikhonov, range(draws), batch_size, None, True
    )
    grid.require_room("Pass fewer draws at a time, or use sweep_summary.")
    if not grid.eager:
        require_values(**own)
        return grid.result(
            all_fields(stage(find_cells, None, grid.job, False)(own, grid.shared), grid.targets)
        )

    # On a CPU, slices of a NumPy view cost nothing.
    source = jax.tree.map(np.asarray, own) if on_cpu() else own

    def chunk(start: int) -> Inputs:
        stop = start + grid.schedule.chunk
        index = (
            slice(start, stop) if stop <= draws else np.minimum(np.arange(start, stop), draws - 1)
        )
        return jax.tree.map(lambda x: x[index], source)

    return grid.result(
        grid.gather(grid.run(chunk, progress, diagnose=lambda _: require_values(**own)))
    )


def _tables(rows: Any, dtype: np.dtype, centres: bool) -> Table:
    if rows.dtype == dtype:
        return Table(rows)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), to_table(rows.swapaxes(0, 1), dtype, centres))


@partial(jax.jit, static_argnums=1)
def all_fields(found: Found, targets: Shape) -> Errors:
    errors = assemble(*found.cells, found.noise[:, None, None])
    return jax.tree.map(lambda x: x.reshape(x.shape[:3] + targets), errors)


class Grid(NamedTuple):
    """A checked request, ready to run."""

    job: Job
    shared: Inputs
    targets: Shape
    draws: range
    schedule: Schedule
    mesh: Mesh | None
    eager: bool

    @property
    def cell_shape(self) -> Shape:
        return (len(self.job.plan.ps), len(self.shared["lams"]), *self.targets)

    @property
    def cell_dims(self) -> tuple[str, ...]:
        return ("p", "lam", "target")[: len(self.cell_shape)]

    def require_room(self, advice: str) -> None:
        shape = (len(self.draws), *self.cell_shape)
        size = 5 * math.prod(shape) * self.shared["lams"].dtype.itemsize
        require_room(f"The result, five arrays of shape {shape},", size, advice)

    def result(self, errors: Errors, draws: range | None = None) -> GridErrors:
        labels = self.job.plan.ps, ("draw", *self.cell_dims), jnp.asarray(self.shared["lams"])
        return GridErrors(*jax.tree.leaves(errors), *labels, self.draws if draws is None else draws)  # type: ignore[call-arg]

    def fields(self, found: Found) -> Errors:
        return all_fields(collect(found, self.mesh) if self.eager else found, self.targets)

    def gather(self, chunks: Iterable[tuple[int, int, Found]]) -> Errors:
        return join_chunks(
            ((start, count, self.fields(found)) for start, count, found in chunks), len(self.draws)
        )

    def run(
        self,
        inputs: Callable[[int], Inputs],
        progress: bool | None,
        diagnose: Callable[[Inputs], None],
    ) -> Iterator[tuple[int, int, Found]]:
        """Eagerly compute the chunk at each start. `diagnose` raises for one with bad values."""
        quick, careful = (
            stage(find_cells, self.mesh, self.job._replace(repairs=x), True) for x in (False, True)
        )
        met_doubt = False

        def work(start: int) -> Found:
            nonlocal met_doubt
            own = inputs(start)
            found = (careful if met_doubt else quick)(own, self.shared)
            good, doubtful = map(np.asarray, collect((found.good, found.doubtful), self.mesh))
            if not good.all():
                diagnose(collect(own, self.mesh))
                raise ValueError("the weights of some draw are all zero, or its values overflow")
            if doubtful.any():
                met_doubt, found = True, careful(own, self.shared)
            return found

        return run_chunks(work, len(self.draws), self.schedule, progress)


def read_grid(
    own: Inputs,
    shared: Inputs,
    lams: Any,
    ps: Any,
    intercept: str,
    tikhonov: Any,
    draws: range,
    batch_size: int | None,
    mesh: Mesh | None,
    may_be_eager: bool,
) -> Grid:
    """Of `own`, only shapes are read."""
    X, mean = own["X"].values, own["mean"].values
    (n, P), targets, dtype = X.shape[1:], mean.shape[2:], np.dtype(X.dtype)
    lams = cast("lams", lams, dtype)
    require_axes("lams", lams.shape, "number of λ,")
    ps, intercept = read_ps(ps, P), read_intercept(intercept)
    gamma, all_penalised = read_tikhonov(tikhonov, (n, P), dtype)
    shared = {**shared, "lams": lams, "tikhonov": gamma}
    require_values(**shared)
    eager = may_be_eager and runs_eagerly((own, shared))

    rank, q = n - (intercept != "none"), math.prod(targets)
    noise_axes = own["noise_var"].ndim - 1 if "noise_var" in own else shared["noise_var"].ndim
    use_kernel = rank > 0 and noise_axes < 2 and np.ndim(gamma) < 2
    plan = make_plan(
        max(rank, 1), ps, len(lams), q, dtype == FLOAT32, working_numbers(dtype), on_cpu()
    )
    stored = 2 * n * (P + q) + len(ps) * len(lams) * q + 3 * P * P * ("test" in own)
    schedule = make_schedule(len(draws), plan, stored, len(lams), dtype, batch_size, mesh, eager)
    job = Job(plan, intercept, all_penalised, use_kernel, schedule.batch)
    return Grid(job, shared, targets, draws, schedule, mesh, eager)


def runs_eagerly(inputs: Any) -> bool:
    # Inside jit even an operation on constants is traced.
    return not is_traced((inputs, jnp.add(0, 0)))

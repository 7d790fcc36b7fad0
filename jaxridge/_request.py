"""A request for a grid of (draw, p, λ): checked, planned, and run chunk by chunk."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxridge._arguments import read_intercept, read_ps, read_tikhonov
from jaxridge._cells import Found, Inputs, Job, find_cells
from jaxridge._checks import FLOAT32, Shape, cast, is_traced, require_axes, require_values
from jaxridge._devices import collect, require_room, stage
from jaxridge._errors import Errors, assemble
from jaxridge._grid_results import GridErrors
from jaxridge._host import on_cpu
from jaxridge._plan import make_plan
from jaxridge._running import join_chunks, run_chunks
from jaxridge._schedule import Schedule, make_schedule, working_numbers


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
        compiled = partial(
            stage, find_cells, self.mesh, eager=True, tiny_steps=bool(self.job.plan.stages)
        )
        quick, careful = (compiled(self.job._replace(repairs=x)) for x in (False, True))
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
    eager: bool,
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

"""A request for a grid of (draw, p): checked, planned, and run chunk by chunk."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxridge._core.branching import tied_to
from jaxridge._core.checks import cast, is_eager, require_axes, require_values
from jaxridge._core.host import on_cpu
from jaxridge._core.memory import require_room
from jaxridge._core.sharding import on_any_mesh, replicated
from jaxridge._core.types import ArrayLike, Inputs, PyTree, Shape
from jaxridge._data.arguments import read_intercept, read_ps
from jaxridge._data.penalty import read_penalty
from jaxridge._risk.errors import Errors
from jaxridge._sweeps.draws import Found, Job, noise_is_by_row
from jaxridge._sweeps.kernels.block_plan import plan_blocks
from jaxridge._sweeps.kernels.plan import make_plan
from jaxridge._sweeps.kernels.triangle import as_triangle
from jaxridge._sweeps.results import GridErrors, labelled
from jaxridge._sweeps.running.devices import collect, make_stage, snapshot, stage
from jaxridge._sweeps.running.schedule import Schedule, make_schedule
from jaxridge._sweeps.running.threads import in_threads, join_chunks, with_progress
from jaxridge._sweeps.slopes import SLOPES

# What to find for a chunk of draws, from its own inputs and the shared ones.
Task = Callable[[Inputs, Inputs, Job], Found]
# A chunk's start, its count of real draws, and its result.
Chunk = tuple[int, int, PyTree]

# A traced grid compiles its repairs and derivatives too, so stages need this many nanoseconds.
_LONG_TRACED_JOB = 1e9
# In place of `lams`, it asks for spectra.
NO_LAMS = np.empty(0)

_as_triangle = jax.jit(as_triangle, static_argnums=1)


class Source(Protocol):
    """Where the draws come from."""

    @property
    def draws(self) -> range: ...

    def choose_mesh(self, eager: bool) -> Mesh | None: ...

    def outline(self) -> Inputs:
        """The shapes of a batch of draws."""

    def arrays(self) -> PyTree:
        """All that the draws depend on."""

    def diagnose(self, chunk: Inputs, shared: Inputs) -> None:
        """Raise for the first bad value, given a chunk that holds one."""

    def reader(self, size: int, mesh: Mesh | None, eager: bool) -> Callable[[PyTree], Inputs]:
        """Maps a start to `size` draws, which repeat the final draw past the end.

        If `eager`, it runs in any thread and traces nothing.
        """


class Grid(NamedTuple):
    """A checked request, ready to run."""

    source: Source
    job: Job
    shared: Inputs
    schedule: Schedule
    mesh: Mesh | None
    eager: bool
    # Not for a task that holds a user's function, which may read changing state.
    keeps_code: bool = True

    @property
    def draws(self) -> range:
        return self.source.draws

    @property
    def dtype(self) -> np.dtype:
        return self.source.outline()["X"].values.dtype

    @property
    def cell_shape(self) -> Shape:
        plan = self.job.plan
        return *plan.shape, plan.lams, *self.source.outline()["mean"].shape[2:]

    def require_room(self, advice: str) -> None:
        require_room_for_cells((len(self.draws), *self.cell_shape), self.dtype, advice)

    def labelled(self, errors: Errors, draws: range | None = None) -> GridErrors:
        draws = self.draws if draws is None else draws
        return labelled(errors, self.job.plan, self.n, self.shared["lams"], draws)

    @property
    def n(self) -> int:
        return self.source.outline()["X"].shape[1]

    def _stage(self, task: Task, job: Job) -> jax.stages.Wrapped:
        return (stage if self.keeps_code else make_stage)(task, self.mesh, job)

    def runner(self, task: Task) -> Callable[[range], Iterator[Chunk]]:
        """Compile `task` in this thread, and so under its settings, to run at any starts."""
        if not self.draws:
            return lambda _: iter(())
        mesh, size, x64 = self.mesh, self.schedule.chunk, jax.enable_x64.value
        read, shared = self.source.reader(size, mesh, True), snapshot(self.shared, mesh)
        example = read(0)

        # Each is compiled only once those before it leave a draw in doubt.
        first = self.job._replace(repairs=False)
        jobs = iter(dict.fromkeys([first, first._replace(blocks=None), self.job]))

        def compile_next() -> Callable[..., Found]:
            with jax.enable_x64(x64):
                return self._stage(task, next(jobs)).lower(example, shared).compile()

        finders = [compile_next()]

        def flags(found: Found) -> tuple[np.ndarray, ...]:
            return tuple(map(np.asarray, collect((found.good, found.doubtful), mesh)))

        def run(starts: range) -> Iterator[Chunk]:
            def work(start: int) -> tuple[Inputs, int, Found]:
                own, place = read(start) if start else example, len(finders) - 1
                return own, place, finders[place](own, shared)

            results = in_threads(work, starts, self.schedule.threads)
            for start, (own, place, found) in zip(starts, results, strict=True):
                good, doubtful = flags(found)
                if not good.all():
                    self.source.diagnose(collect(own, mesh), self.shared)
                    raise ValueError(
                        "the weights of some draw are all zero, or its values overflow"
                    )
                while doubtful.any():
                    place += 1
                    if place == len(finders):
                        finders.append(compile_next())
                    found = finders[place](own, shared)
                    doubtful = flags(found)[1]
                yield start, min(size, len(self.draws) - start), found.result

        return run

    @property
    def starts(self) -> range:
        return range(0, len(self.draws), self.schedule.chunk)

    def reduce(
        self,
        task: Task,
        step: Callable[[PyTree, PyTree, Array], tuple[PyTree, PyTree]],
        carry: PyTree,
        progress: bool | None,
        keep_slopes: bool = True,
    ) -> tuple[PyTree, PyTree]:
        """Scan `step(carry, result, count of real draws)`, and join what it gives per draw."""
        draws = len(self.draws)
        if self.eager:

            def steps() -> Iterator[Chunk]:
                nonlocal carry
                chunks = with_progress(self.runner(task)(self.starts), draws, progress)
                for start, count, result in chunks:
                    carry, each = step(carry, result, np.int32(count))  # type: ignore[arg-type]
                    yield start, count, collect(each, self.mesh)

            joined = join_chunks(steps(), draws)
            return collect(carry, self.mesh), joined

        read = self.source.reader(self.schedule.chunk, self.mesh, False)
        find: Callable[..., Found] = self._stage(task, self.job)
        find = on_any_mesh(find) if self.mesh is None else find
        kept = jax.checkpoint_policies.save_only_these_names(*[SLOPES] * keep_slopes)

        @partial(jax.checkpoint, prevent_cse=False, policy=kept)
        def chunk(carry: PyTree, start: Array) -> tuple[PyTree, PyTree]:
            carry, each = step(carry, find(read(start), self.shared).result, draws - start)
            return carry, replicated(each)

        if self.mesh is None:
            carry = tied_to((self.source.arrays(), self.shared), carry)
        carry, parts = lax.scan(chunk, carry, np.array(self.starts, np.int32))
        return replicated(carry), jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:draws], parts)

    def gather(self, task: Task, progress: bool | None) -> PyTree:
        """The result of `task` for every draw."""
        return self.reduce(task, lambda _, result, __: (None, result), None, progress)[1]


def require_room_for_cells(shape: Shape, dtype: np.dtype, advice: str) -> None:
    size = 5 * math.prod(shape) * dtype.itemsize
    require_room(f"The result, five arrays of shape {shape},", size, advice)


def read_lams(lams: ArrayLike, dtype: np.dtype) -> Array:
    lams = cast("lams", lams, dtype)
    require_axes("lams", lams.shape, "number of λ,")
    require_values(lams=lams)
    return lams


def read_grid(
    source: Source,
    shared: Inputs,
    lams: ArrayLike,
    ps: ArrayLike,
    ns: tuple[int, ...] | None,
    intercept: str,
    tikhonov: ArrayLike | None,
    batch_size: int | None,
    full_width: int | None = None,
) -> Grid:
    own = source.outline()
    X, mean = own["X"].values, own["mean"].values
    (n, P), q, dtype = X.shape[1:], math.prod(mean.shape[2:]), np.dtype(X.dtype)
    ps, intercept = read_ps(ps, P), read_intercept(intercept)
    penalty = read_penalty(tikhonov, (n, P), dtype)
    shared = {**shared, "penalty": penalty}
    require_values(**{name: x for name, x in shared.items() if name != "noise_var"})
    if lams is not NO_LAMS:
        shared["lams"] = read_lams(lams, dtype)
    eager = is_eager((source.arrays(), shared))
    shared = snapshot(shared, None) if eager else replicated(shared)
    count, draws = len(shared.get("lams", [1])), len(source.draws)
    even = {**shared, **own}["weights"] is None and not noise_is_by_row(own, shared)
    kind = dict(centres=intercept != "none", nested=penalty.is_diagonal, cpu=on_cpu())
    plan = make_plan(draws, ns or n, ps, count, q, plain=even and penalty.gamma is None, **kind)
    if not eager and plan.cost() * draws < _LONG_TRACED_JOB:
        plan = plan.in_one_stage()
    if "test" in shared and not plan.wide:
        shared["triangle"] = _as_triangle(lax.stop_gradient(shared["test"]), max(ps))
    result = plan.spectrum_numbers() if lams is NO_LAMS else 5 * count * q
    mesh, stored = source.choose_mesh(eager), 2 * numbers_per_draw(own) + plan.spectra * result
    schedule = make_schedule(draws, plan, stored, dtype, batch_size, mesh, eager)
    job = Job(plan, intercept, schedule.batch, full_width=full_width)
    simple = even and penalty.is_diagonal and not (ns or plan.wide or full_width)
    if eager and on_cpu() and simple and lams is not NO_LAMS:
        chosen = plan_blocks(plan, draws, np.asarray(shared["lams"]))
        if chosen is not None:
            job, shared["windows"] = job._replace(blocks=chosen[0]), chosen[1]
    return Grid(source, job, shared, schedule, mesh, eager)


def numbers_per_draw(own: Inputs) -> int:
    return sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(own))

"""The spectra of many draws: batched, and factored directly where the updates are in doubt.

A grid's X, mean, noise_var, test, weights and penalty are split into two dictionaries: `own`, with
a leading axis of draws, and `shared`. A shared test population comes with its `triangle`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxridge._core.branching import fall_back, tied_to
from jaxridge._core.checks import is_traced, require_values, values_are_good
from jaxridge._core.types import Inputs, PyTree
from jaxridge._data.absent import counted_on_host, without_absent_rows
from jaxridge._data.problem import Problem
from jaxridge._data.root import Root
from jaxridge._linalg.chunks import map_chunks
from jaxridge._linalg.double import in_double
from jaxridge._sweeps.kernels.block_plan import BlockPlan
from jaxridge._sweeps.kernels.grams import by_grams
from jaxridge._sweeps.kernels.plan import Plan
from jaxridge._sweeps.kernels.row_updates import by_row_updates
from jaxridge._sweeps.kernels.sizes import leading_columns, visit_factors
from jaxridge._sweeps.kernels.spectrum import Spectrum, rows_to_test, spectrum_of
from jaxridge._sweeps.kernels.triangle import (
    Draw,
    Factors,
    Triangle,
    as_triangle,
    over_counts,
    rotate,
)


class Job(NamedTuple):
    """What is static about a grid."""

    plan: Plan
    intercept: str
    batch: int  # draws computed side by side
    # Whether doubtful draws are done again. Eager calls compile that only once they meet one.
    repairs: bool = True
    blocks: BlockPlan | None = None  # tried first, where there are no repairs
    evaluated: int = 1  # draws whose stored spectra are evaluated side by side
    # If columns are scaled by the model's width, the penalty at p is λ·p over this.
    full_width: int | None = None

    def strength(self, p: Array, dtype: DTypeLike) -> Array | int:
        return 1 if self.full_width is None else p.astype(dtype) / self.full_width


class Found(NamedTuple):
    """For each draw."""

    result: PyTree
    good: Array  # whether its values were
    doubtful: Array


def _masked(inputs: Inputs) -> Inputs:
    return inputs if inputs["weights"] is None else without_absent_rows(inputs)


def noise_is_by_row(own: Inputs, shared: Inputs) -> bool:
    axes = own["noise_var"].ndim if "noise_var" in own else shared["noise_var"].ndim + 1
    return axes == own["mean"].values.ndim


def make_draw(inputs: Inputs, job: Job) -> Draw:
    given = _masked(inputs)
    problem = Problem(given["X"], given["weights"], given["penalty"], job.intercept)
    problem = leading_columns(problem, job.plan.columns)
    draw = Draw(problem, given["mean"], given["noise_var"], given["test"])
    return draw if job.plan.ns is None else draw.first_rows(max(job.plan.ns))


def with_test_triangle(draw: Draw, shared: Inputs) -> Draw:
    test = shared["triangle"] if "test" in shared else as_triangle(draw.test, draw.problem.shape[1])
    return draw._replace(test=test)


def rotated(draw: Draw, count: Array | None = None) -> tuple[Triangle, Root]:
    """A draw `with_test_triangle`, and the rows that it is tested on."""
    triangle = rotate(draw.problem, draw.mean, draw.noise_by_row, count=count)
    return triangle, rows_to_test(triangle, draw.test, draw.problem.intercept)


def good_draws(own: Inputs, shared: Inputs, job: Job) -> Array:
    names = "X", "mean", "noise_var", "test", "weights", "penalty"

    def good(own: Inputs) -> Array:
        inputs = {**shared, **own}
        good = values_are_good(**_masked({name: inputs[name] for name in names}))
        if inputs["weights"] is None or job.plan.ns is None:
            return good
        return good & inputs["weights"][: min(job.plan.ns)].any()

    return jax.vmap(good)(own)


def require_good_draws(own: Inputs, shared: Inputs) -> None:
    """The host's form of `good_draws`, for those inputs that are concrete."""
    inputs = {**shared, **own}
    weights, noise, mean = inputs["weights"], inputs["noise_var"], inputs["mean"].values
    if weights is not None and "weights" in shared and not is_traced(weights):
        weights = np.asarray(weights)[None]
    if noise_is_by_row(own, shared):
        noise = counted_on_host(noise if "noise_var" in own else noise[None], weights)
    require_values(
        weights=inputs["weights"],
        X=counted_on_host(inputs["X"].values, weights),
        mean=counted_on_host(mean, weights),
        noise_var=noise,
        test=inputs["test"],
    )


def per_draw(name: str, own: Inputs, shared: Inputs, part: Callable = lambda x: x) -> Array:
    """A value of each draw, for all targets or for each: `(draws, 1, 1, 1 or q)`."""
    draws = len(own["mean"].values)
    values = part(own[name]).reshape(draws, -1) if name in own else part(shared[name]).ravel()
    return jnp.broadcast_to(values, (draws, values.shape[-1]))[:, None, None]


def map_draws(fn: Callable[[PyTree], PyTree], own: PyTree, batch: int) -> PyTree:
    if batch == 1:
        return lax.map(jax.checkpoint(fn, prevent_cse=False), own)
    return map_chunks(jax.vmap(fn), own, batch)


def over_draws(
    one: Callable[[Plan, PyTree], tuple[PyTree, Array]], own: PyTree, job: Job
) -> tuple[PyTree, Array]:
    """Map `one(plan, draw)`, which also says whether to doubt it, and repair if the job does."""
    plan = job.plan
    found, doubtful = map_draws(partial(one, plan), own, job.batch)
    if not job.repairs or plan.is_final:
        return found, doubtful

    def repair(state: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        which = jnp.argmax(state[1])
        new = one(plan.repair(), jax.tree.map(lambda x: x[which], own))[0]
        return jax.tree.map(lambda x, y: x.at[which].set(y), state, (new, False))

    start = tied_to((own, found), (found, doubtful))
    repaired = partial(lax.while_loop, lambda state: state[1].any(), repair, start)
    return fall_back(doubtful.any(), repaired, lambda: start)


def visit_spectra(
    visit: Callable[[Spectrum, PyTree], PyTree],
    extras: PyTree,
    own: Inputs,
    shared: Inputs,
    job: Job,
    alike: bool = False,
) -> tuple[PyTree, Array]:
    """`visit(spectrum, extra)` over (draw, n and p), and the draws in doubt. Inputs must be frozen.

    `extras` has a leading axis of draws. With `alike`, all spectra are padded to one shape.
    """

    def one(plan: Plan, itemsize: int, shared: Inputs, inputs: tuple[Inputs, PyTree]) -> tuple:
        def read(factors: Factors, triangle: Triangle, test: Root, p: Array) -> PyTree:
            if job.full_width is not None:
                strength = jnp.sqrt(job.strength(p, triangle.y.dtype))
                factors = factors._replace(inverse_values=factors.inverse_values * strength)
            factors = factors.resized(*plan.widest()) if alike else factors
            return visit(spectrum_of(factors, triangle, test, job.intercept), inputs[1])

        draw = make_draw({**shared, **inputs[0]}, job)
        if plan.wide:
            dtype = draw.problem.dtype
            least = jnp.zeros((), dtype) if inputs[1] is None else inputs[1]["lam"].min()
            return by_grams(draw, plan, itemsize, read, lambda p: least * job.strength(p, dtype))
        draw = with_test_triangle(draw, shared)
        if plan.along_rows is not None:
            return by_row_updates(draw, plan, itemsize, read)
        return _by_columns(draw, plan, read)

    def in_its_precision(plan: Plan, inputs: tuple[Inputs, PyTree]) -> tuple:
        run = partial(one, plan, inputs[0]["X"].values.dtype.itemsize)
        doubles = (plan.wide and not plan.direct) or plan.along_rows is not None
        return in_double(run, shared, inputs) if doubles else run(shared, inputs)

    found, doubtful = over_draws(in_its_precision, (own, extras), job)
    return jax.tree.map(job.plan.flattened, found), doubtful


def _by_columns(
    draw: Draw, plan: Plan, visit: Callable[[Factors, Triangle, Root, Array], PyTree]
) -> tuple[PyTree, Array]:
    """As `by_grams`, from each n's own triangle."""

    def one(rows: int, plan: Plan, count: Array | None) -> tuple[PyTree, Array]:
        triangle, test = rotated(draw.first_rows(rows), count)

        def read(factors: Factors, p: Array) -> PyTree:
            return visit(factors, triangle, test, p)

        return visit_factors(read, triangle, test.x, draw.problem, plan, triangle.noise is not None)

    parts = plan.parts(draw.problem.shape[0])
    found = (over_counts(partial(one, rows, own), counts) for rows, counts, own in parts)
    found, doubtful = jax.tree.map(lambda *x: jnp.concatenate(x), *found)
    return found, doubtful.any()

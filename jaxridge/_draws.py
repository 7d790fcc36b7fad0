"""The spectra of many draws: batched, and factored directly where the updates are in doubt."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._absent import counted_on_host, without_absent_rows
from jaxridge._block_plan import BlockPlan
from jaxridge._branching import fall_back, tied_to
from jaxridge._checks import is_traced, require_values, values_are_good
from jaxridge._chunks import map_chunks
from jaxridge._plan import Plan
from jaxridge._problem import Problem
from jaxridge._root import Root
from jaxridge._sizes import leading_columns, visit_factors
from jaxridge._spectrum import Spectrum, rows_to_test, spectrum_of
from jaxridge._triangle import Draw, Factors, Triangle, as_triangle, rotate

# X, mean, noise_var, test, weights and tikhonov, split into two such dictionaries: `own`, with a
# leading axis of draws, and `shared`. A shared test population comes with its `triangle`.
Inputs = dict[str, Any]


class Job(NamedTuple):
    """What is static about a grid."""

    plan: Plan
    intercept: str
    all_penalised: bool
    batch: int  # draws computed side by side
    # Whether doubtful draws are done again. Eager calls compile that only once they meet one.
    repairs: bool = True
    blocks: BlockPlan | None = None  # tried first, where there are no repairs
    evaluated: int = 1  # draws whose stored spectra are evaluated side by side


class Found(NamedTuple):
    """For each draw."""

    result: Any
    good: Array  # whether its values were
    doubtful: Array


def _masked(inputs: Inputs) -> Inputs:
    return inputs if inputs["weights"] is None else without_absent_rows(inputs)


def noise_is_by_row(own: Inputs, shared: Inputs) -> bool:
    axes = own["noise_var"].ndim if "noise_var" in own else shared["noise_var"].ndim + 1
    return axes == own["mean"].values.ndim


def make_draw(inputs: Inputs, job: Job) -> Draw:
    given = _masked(inputs)
    problem = Problem(
        given["X"], given["weights"], given["tikhonov"], job.intercept, job.all_penalised
    )
    return Draw(
        leading_columns(problem, job.plan.columns), given["mean"], given["noise_var"], given["test"]
    )


def rotated_draw(own: Inputs, shared: Inputs, job: Job) -> tuple[Problem, Triangle, Root]:
    """One draw, and the rows that it is tested on."""
    draw = make_draw({**shared, **own}, job)
    by_row = draw.noise.reshape(len(draw.noise), -1) if draw.by_row else None
    triangle = rotate(draw.problem, draw.mean, by_row)
    moments = shared["triangle"] if "test" in shared else as_triangle(draw.test, job.plan.columns)
    return draw.problem, triangle, rows_to_test(triangle, moments, job.intercept)


def good_draws(own: Inputs, shared: Inputs) -> Array:
    names = "X", "mean", "noise_var", "test", "weights", "tikhonov"

    def good(own: Inputs) -> Array:
        inputs = {**shared, **own}
        return values_are_good(**_masked({name: inputs[name] for name in names}))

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


def map_draws(fn: Callable[[Any], Any], own: Any, batch: int) -> Any:
    if batch == 1:
        return lax.map(jax.checkpoint(fn, prevent_cse=False), own)
    return map_chunks(jax.vmap(fn), own, batch)


def over_draws(
    one: Callable[[Plan, Any], tuple[Any, Array]], own: Any, job: Job
) -> tuple[Any, Array]:
    """Map `one(plan, draw)`, which also says whether to doubt it, and repair if the job does."""
    plan = job.plan
    found, doubtful = map_draws(partial(one, plan), own, job.batch)
    if not job.repairs or plan.direct:
        return found, doubtful

    def repair(state: tuple[Any, Array]) -> tuple[Any, Array]:
        which = jnp.argmax(state[1])
        new = one(plan.repair(), jax.tree.map(lambda x: x[which], own))[0]
        return jax.tree.map(lambda x, y: x.at[which].set(y), state, (new, False))

    start = tied_to((own, found), (found, doubtful))
    repaired = partial(lax.while_loop, lambda state: state[1].any(), repair, start)
    return fall_back(doubtful.any(), repaired, lambda: start)


def visit_spectra(
    visit: Callable[[Spectrum, Any], Any],
    extras: Any,
    own: Inputs,
    shared: Inputs,
    job: Job,
    alike: bool = False,
) -> tuple[Any, Array]:
    """`visit(spectrum, extra)` over (draw, p), and the draws in doubt. Inputs must be frozen.

    `extras` has a leading axis of draws. With `alike`, all spectra are padded to one shape.
    """

    def one(plan: Plan, inputs: tuple[Inputs, Any]) -> tuple[Any, Array]:
        problem, triangle, test = rotated_draw(inputs[0], shared, job)

        def read(factors: Factors) -> Any:
            factors = factors.resized(*plan.widest()) if alike else factors
            return visit(spectrum_of(factors, triangle, test, job.intercept), inputs[1])

        return visit_factors(read, triangle, test.x, problem, plan, triangle.noise is not None)

    found, doubtful = over_draws(one, (own, extras), job)
    return jax.tree.map(lambda x: job.plan.in_order(x, 1), found), doubtful

"""The grid's cells for many draws: batched, repaired where doubtful, and differentiable."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._autodiff import graft, jvp_of_perturbed
from jaxridge._checks import poison, values_are_good
from jaxridge._chunks import map_chunks
from jaxridge._host import on_cpu
from jaxridge._nested import as_triangle, by_kernel
from jaxridge._plan import Plan
from jaxridge._problem import Problem
from jaxridge._sizes import Cells, Draw, one_size_at_a_time

# X, mean, noise_var, test, weights, tikhonov and lams, split into two such dictionaries:
# `own`, with a leading axis of draws, and `shared`.
Inputs = dict[str, Any]

_DOUBTFUL_AT_ONCE_ON_AN_ACCELERATOR = 256


class Job(NamedTuple):
    """What is static about a grid."""

    plan: Plan
    intercept: str
    all_penalised: bool
    use_kernel: bool
    batch: int  # draws computed side by side
    # Whether doubtful draws are done again. Eager calls compile that only once they meet one.
    repairs: bool = True


class Found(NamedTuple):
    """For each draw."""

    cells: Cells
    noise: Array  # (q,): the test population's
    good: Array  # whether its values were
    doubtful: Array


def make_draw(inputs: Inputs, job: Job) -> Draw:
    problem = Problem(
        inputs["X"], inputs["weights"], inputs["tikhonov"], job.intercept, job.all_penalised
    )
    return Draw(problem, inputs["mean"], inputs["noise_var"], inputs["test"])


def map_draws(fn: Any, own: Inputs, batch: int) -> Any:
    return (
        lax.map(jax.checkpoint(fn, prevent_cse=False), own)
        if batch == 1
        else map_chunks(jax.vmap(fn), own, batch)
    )


def _general(job: Job, own: Inputs, shared: Inputs) -> Cells:
    def one(own: Inputs) -> Cells:
        return one_size_at_a_time(make_draw({**shared, **own}, job), shared["lams"], job.plan.ps)

    return map_draws(one, own, job.batch)


def _triangular(inputs: Inputs, job: Job) -> Inputs:
    return (
        {**inputs, "test": as_triangle(inputs["test"], job.plan.columns)}
        if "test" in inputs
        else inputs
    )


def _repaired(cells: Cells, doubtful: Array, own: Inputs, redo: Any, size: int) -> Cells:
    order = jnp.pad(jnp.argsort(~doubtful), (0, size), mode="edge")

    def repair(i: Array, cells: Cells) -> Cells:
        which = lax.dynamic_slice_in_dim(order, i * size, size)
        new = map_draws(redo, jax.tree.map(lambda x: x[which], own), size)
        return jax.tree.map(lambda old, x: old.at[which].set(x), cells, new)

    return lax.fori_loop(0, (doubtful.sum() + size - 1) // size, repair, cells)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_kernel(job: Job, own: Inputs, shared: Inputs) -> tuple[Cells, Array]:
    """The cells, and 1 for each draw that is still doubtful."""
    ready, lams = _triangular(shared, job), shared["lams"]

    def one(own: Inputs, carefully: bool = False) -> tuple[Cells, Array]:
        return by_kernel(
            make_draw({**ready, **_triangular(own, job)}, job), lams, job.plan, carefully
        )

    def redo(own: Inputs) -> Cells:
        if job.all_penalised:
            return one(own, carefully=True)[0]
        return one_size_at_a_time(make_draw({**shared, **own}, job), lams, job.plan.ps)

    cells, doubtful = map_draws(one, own, job.batch)
    if not job.repairs:
        return cells, doubtful.astype(lams.dtype)
    size = 1 if on_cpu() else min(job.batch, _DOUBTFUL_AT_ONCE_ON_AN_ACCELERATOR)
    return _repaired(cells, doubtful, own, redo, size), jnp.zeros(len(doubtful), lams.dtype)


@partial(_by_kernel.defjvp, symbolic_zeros=True)
def _by_kernel_jvp(job: Job, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    cells, change = jvp_of_perturbed(partial(_general, job), primals, tangents)
    nothing = jnp.zeros(len(cells[0]), cells[0].dtype)
    return (cells, nothing), (change, nothing)


def find_cells(own: Inputs, shared: Inputs, job: Job) -> Found:
    """Bad values give NaN for their draw alone, and a bad λ for its own cells."""
    lams, others = shared["lams"], {name: x for name, x in shared.items() if name != "lams"}
    good = jax.vmap(lambda own: values_are_good(**own))(own) & values_are_good(**others)
    usable = jnp.isfinite(lams) & (lams >= 0)
    shared = {**shared, "lams": graft(jnp.where(usable, lams, 1), lams)}
    if job.use_kernel:
        cells, doubtful = _by_kernel(job, own, shared)
    else:
        cells, doubtful = _general(job, own, shared), jnp.zeros(len(good))
    noise = {**shared, **own}["test"].noise_var
    noise = (
        noise.reshape(len(good), -1)
        if "test" in own
        else jnp.tile(noise.reshape(1, -1), (len(good), 1))
    )
    return Found(
        poison(cells, good[:, None, None, None] & usable[None, None, :, None]),
        noise,
        good,
        doubtful > 0,
    )

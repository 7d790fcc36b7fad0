"""The grid's cells for many draws, by the routes of `slopes`."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.checks import poison
from jaxridge._core.types import Inputs, PyTree
from jaxridge._data.problem import Problem
from jaxridge._linalg.autodiff import graft
from jaxridge._linalg.chunks import each, map_chunks
from jaxridge._risk.errors import assemble, exact_errors
from jaxridge._solvers.choose import regress
from jaxridge._sweeps.draws import (
    Found,
    Job,
    good_draws,
    make_draw,
    map_draws,
    noise_is_by_row,
    over_draws,
    per_draw,
    rotated,
    visit_spectra,
    with_test_triangle,
)
from jaxridge._sweeps.kernels.block_plan import BlockPlan
from jaxridge._sweeps.kernels.blocks import by_blocks
from jaxridge._sweeps.kernels.perturbation import Change, perturbed_cells
from jaxridge._sweeps.kernels.plan import Plan
from jaxridge._sweeps.kernels.sizes import for_each_size, visit_factors
from jaxridge._sweeps.kernels.spectrum import Cells, Spectrum, spectrum_errors
from jaxridge._sweeps.kernels.triangle import Draw, Factors, Triangle, rotate
from jaxridge._sweeps.slopes import Dials, Extend, Routes

_Data = tuple[Inputs, Inputs]

# A derivative in the data holds the bases of every p at once, or else factors each again.
_MOST_BASIS_NUMBERS = 2**27


def _from_spectra(job: Job, extend: Extend, data: _Data, dials: Dials) -> tuple[PyTree, Array]:
    """Also which draws are in doubt."""
    own, shared = data

    def read(spectrum: Spectrum, dials: Dials) -> PyTree:
        return extend(lambda x: spectrum_errors(spectrum, x["lam"].ravel(), x["noise"].ravel()))(
            dials
        )

    if "spectra" not in own:
        return visit_spectra(read, dials, own, shared, job)

    def one(draw: tuple[Spectrum, Dials]) -> PyTree:
        axes = {name: 0 if len(x) > 1 else None for name, x in draw[1].items()}
        return jax.vmap(read, (0, axes))(*draw)

    return map_draws(one, (own["spectra"], dials), job.evaluated), jnp.zeros_like(own["good"])


def _from_blocks(job: Job, blocks: BlockPlan, data: _Data, dials: Dials) -> tuple[Cells, Array]:
    def one(inputs: tuple[Inputs, Array]) -> tuple[Cells, Array]:
        draw = with_test_triangle(make_draw({**data[1], **inputs[0]}, job), data[1])
        gamma, windows = draw.problem.penalty.gamma, data[1]["windows"]
        triangle, test = rotated(draw)
        sums, doubtful = by_blocks(triangle, test, gamma, job.intercept, blocks, windows)
        return sums.cells(triangle.units, inputs[1].ravel()), doubtful

    return lax.map(one, (data[0], dials["noise"]))


def _dials_at(dials: Dials, place: Array) -> Dials:
    return jax.tree.map(lambda x: x[place if len(x) > 1 else 0], dials)


def _without_spectra(own: Inputs) -> Inputs:
    return {name: x for name, x in own.items() if name != "spectra"}


def _from_designs(job: Job, extend: Extend, data: _Data, dials: Dials) -> PyTree:
    plan, ps = job.plan, jnp.array(job.plan.ps, np.int32)

    def one_n(draw: Draw, dials: Dials, which: Array) -> PyTree:
        draw = draw.counting(None if plan.ns is None else jnp.array(plan.ns, np.int32)[which])

        def size(problem: Problem, place: Array) -> PyTree:
            regression, test = regress(problem, draw.mean), draw.test.leading(problem.shape[1])

            def cells(dials: Dials) -> Cells:
                noise = dials["noise"].ravel()
                noise = draw.noise if draw.by_row else noise[0] if len(noise) == 1 else noise
                lam = dials["lam"][..., None] * job.strength(ps[place], problem.dtype)
                return exact_errors(regression, lam, noise, test)

            return extend(cells)(_dials_at(dials, which * len(ps) + place))

        return for_each_size(size, draw.problem, plan.ps)

    def one(inputs: tuple[Inputs, Dials]) -> PyTree:
        draw, places = make_draw({**data[1], **inputs[0]}, job), plan.spectra // len(ps)
        found = each(partial(one_n, draw, inputs[1]), jnp.arange(places, dtype=np.int32))
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), found)

    return map_draws(one, (_without_spectra(data[0]), dials), job.batch)


def _perturbed(job: Job, data: _Data, dials: Dials) -> Cells:
    plan, shared = job.plan, data[1]

    def with_rotation(draw: Draw) -> Triangle:
        return rotate(*lax.stop_gradient((draw.problem, draw.mean)), with_rotation=True)

    def bases(route: Plan, own: Inputs) -> tuple[Factors, Array]:
        draw = make_draw({**lax.stop_gradient(shared), **own}, job)
        identity = jnp.eye(plan.columns, dtype=draw.problem.dtype)

        def widest(factors: Factors, _: Array) -> Factors:
            return factors.resized(plan.widest()[0], plan.columns)

        return visit_factors(
            widest, with_rotation(draw), identity, draw.problem, route, with_left=True
        )

    def cells(own: Inputs, dials: Dials, factors: Factors) -> Cells:
        draw = make_draw({**shared, **own}, job)
        triangle, test = with_rotation(draw), draw.test.leading(plan.columns)
        change = Change.of(draw, triangle)

        @partial(jax.checkpoint, prevent_cse=False)
        def one(size: tuple[Factors, Array, Array]) -> Cells:
            basis, p, place = size
            lam, noise = (_dials_at(dials, place)[name].ravel() for name in ("lam", "noise"))
            return perturbed_cells(basis, p, triangle, change, test, job.intercept, lam, noise)

        ps, factors = np.array(plan.ps, np.int32), jax.tree.map(plan.in_order, factors)
        return lax.map(one, (factors, ps, np.arange(len(ps), dtype=np.int32)))

    def batch(inputs: tuple[Inputs, Dials]) -> Cells:
        return jax.vmap(cells)(*inputs, over_draws(bases, lax.stop_gradient(inputs[0]), job)[0])

    size = job.batch * plan.numbers() // (plan.numbers() + plan.basis_numbers() // 2)
    return map_chunks(batch, (_without_spectra(data[0]), dials), size)


def cells_at(lam: Array, good: Array, own: Inputs, shared: Inputs, job: Job) -> Found:
    """`Errors` for `lam`, `(draws or 1, plan.spectra or 1, L)`.

    Draws that are not `good` give NaN, and so does a bad λ for its own cells.
    """
    usable, by_row = jnp.isfinite(lam) & (lam >= 0), noise_is_by_row(own, shared)
    lam = graft(jnp.where(usable, lam, 1), lam)
    noise = (
        jnp.ones((len(good), 1, 1, 1), lam.dtype) if by_row else per_draw("noise_var", own, shared)
    )
    dials = dict(lam=jnp.broadcast_to(lam, (len(good), *lam.shape[1:]))[..., None], noise=noise)
    data = _without_dials(own, by_row), _without_dials(shared, by_row)
    if job.repairs:
        plain = (
            not by_row and {**shared, **own}["weights"] is None and shared["penalty"].gamma is None
        )
        plain &= job.plan.ns is None and not job.plan.wide and job.full_width is None
        plain &= job.plan.basis_numbers() < _MOST_BASIS_NUMBERS
        routes = Routes(
            lambda *inputs: _from_spectra(job, *inputs)[0],
            partial(_from_designs, job),
            partial(_perturbed, job) if plain else None,
        )
        cells, doubtful = routes.cells(data, dials), jnp.zeros_like(good)
    elif job.blocks is not None:
        cells, doubtful = _from_blocks(job, job.blocks, data, dials)
    else:
        cells, doubtful = _from_spectra(job, lambda formula: formula, data, dials)
    train, bias2, variance = poison(cells, (good[:, None, None] & usable)[..., None])
    errors = assemble(train, bias2, variance, per_draw("test", own, shared, lambda x: x.noise_var))
    targets = own["mean"].shape[2:]
    return Found(
        jax.tree.map(lambda x: x.reshape(len(x), *job.plan.shape, -1, *targets), errors),
        good,
        doubtful,
    )


def _without_dials(inputs: Inputs, by_row: bool) -> Inputs:
    """The test noise is added afterwards, so it is no part of the data either."""
    data = {name: x for name, x in inputs.items() if name != "lams"}
    if "noise_var" in data and not by_row:
        data["noise_var"] = lax.stop_gradient(data["noise_var"])
    if "test" in data:
        data["test"] = replace(data["test"], noise_var=lax.stop_gradient(data["test"].noise_var))
    return data


def find_cells(own: Inputs, shared: Inputs, job: Job) -> Found:
    return cells_at(shared["lams"][None, None], good_draws(own, shared, job), own, shared, job)

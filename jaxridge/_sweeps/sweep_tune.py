"""The best λ for every draw and p, by gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from jaxridge._core.memory import require_room
from jaxridge._core.types import ArrayLike, Inputs, PyTree
from jaxridge._risk.errors import Errors
from jaxridge._sweeps.draws import Found, Job, per_draw
from jaxridge._sweeps.model import Model, TestLike
from jaxridge._sweeps.request import NO_LAMS
from jaxridge._sweeps.spectra import Spectra, spectra_of
from jaxridge._sweeps.sweep import read_sweep
from jaxridge._tuning.tune import Tuned, minimise


def sweep_tune(
    key: Array,
    model: Model,
    *,
    n: int | None = None,
    ns: ArrayLike | None = None,
    ps: ArrayLike,
    draws: int | range,
    bounds: Sequence[float | None] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    test: TestLike = None,
    batch_size: int | None = None,
    intercept: str = "fit",
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Tuned:
    """`tune` the test error, summed over targets, on each training set of `sweep` and each p.

    The fields are `(draws, len(ps))`, and there is no `history`.

    Args:
        bounds: The least and the largest λ.
        optimizer: As in `tune`.

    >>> ridge.sweep_tune(key, model, n=30, ps=[1, 2], draws=4).lam
    Array([[0.072, 0.019],
           [0.000, 0.000],
           [0.000, 0.004],
           [0.038, 0.026]], dtype=float32)
    """
    grid = read_sweep(
        key, model, n, ns, ps, NO_LAMS, draws, test, batch_size, intercept, weights, tikhonov, mesh
    )
    shape = len(grid.draws), *grid.job.plan.shape
    require_room(
        f"The result, of shape {shape},", 22 * math.prod(shape), "Pass fewer draws at a time."
    )
    if bounds is not None:
        bounds = tuple(None if bound is None else float(bound) for bound in bounds)
    return grid._replace(keeps_code=optimizer is None).gather(_Search(bounds, optimizer), progress)


@dataclass(frozen=True)
class _Search:
    bounds: PyTree
    optimizer: optax.GradientTransformation | None

    def __call__(self, own: Inputs, shared: Inputs, job: Job) -> Found:
        found = spectra_of(own, shared, job)
        spectra = Spectra(found.result, shared, job, None)
        shape = len(found.good), *job.plan.shape

        def summed(errors: Errors, *axes: int) -> Array:
            return (errors.bias2 + errors.variance).reshape(*shape, *axes, -1).sum(-1)

        def on_grid(lams: Array) -> Array:
            errors = jax.lax.stop_gradient(spectra).errors(lams)
            return jnp.moveaxis(summed(errors, len(lams)), -1, 0)

        start = jnp.ones(shape, own["X"].values.dtype)
        tuned = minimise(
            lambda lam: summed(spectra.errors_at(lam)),
            start,
            self.bounds,
            self.optimizer,
            on_grid=on_grid,
        )
        noise = per_draw("test", own, shared, lambda test: test.noise_var).sum((1, 2, 3))
        noise = jnp.expand_dims(noise, range(1, len(shape)))
        steps = jnp.broadcast_to(tuned.steps, shape)
        return found._replace(
            result=replace(tuned, loss=tuned.loss + noise, steps=steps, history=None)
        )

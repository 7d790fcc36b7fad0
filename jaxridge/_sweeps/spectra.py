"""A grid's spectra, stored: factor once, then evaluate and differentiate at any λ."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.checks import cast, require_values
from jaxridge._core.memory import require_room
from jaxridge._core.pytrees import label_field, pytree, static_field
from jaxridge._core.types import ArrayLike, Inputs, Shape
from jaxridge._risk.errors import Errors
from jaxridge._sweeps.cells import cells_at
from jaxridge._sweeps.draws import Found, Job, good_draws, noise_is_by_row, visit_spectra
from jaxridge._sweeps.request import Grid, numbers_per_draw, read_lams, require_room_for_cells
from jaxridge._sweeps.results import GridErrors, labelled
from jaxridge._sweeps.running.schedule import evaluation_batch


@pytree
class Spectra:
    """The SVD of every (draw, p), from `factor_grid` or `factor_sweep`. It is a pytree.

    Errors at any λ are then a closed form, with derivatives in λ of any order. It keeps the draws
    too, so derivatives also reach `X` or a model's parameters.

    >>> ridge.factor_sweep(key, model, n=30, ps=[1, 2], draws=4)
    Spectra(draws=4, ps=(1, 2), float32)
    """

    own: Inputs  # with the "spectra" and whether each draw is "good"
    shared: Inputs
    job: Job = static_field()
    draws: range | None = label_field()

    def __repr__(self) -> str:
        count = math.prod(self.own["good"].shape)
        return f"Spectra(draws={count}, ps={self.ps}, {self._dtype})"

    @property
    def ps(self) -> tuple[int, ...]:
        """The model sizes.

        >>> ridge.factor_sweep(key, model, n=30, ps=range(1, 3), draws=4).ps
        (1, 2)
        """
        return self.job.plan.ps

    @property
    def ns(self) -> tuple[int, ...] | None:
        """The numbers of rows, if `ns` was given.

        >>> ridge.factor_sweep(key, model, ns=[10, 30], ps=[2], draws=4).ns
        (10, 30)
        """
        return self.job.plan.ns

    @property
    def _dtype(self) -> np.dtype:
        return self.own["X"].values.dtype

    @property
    def _shape(self) -> Shape:
        if self.own["good"].ndim != 1:
            raise ValueError(f"this is a batch of Spectra, {self.own['good'].shape}: use jax.vmap")
        return len(self.own["good"]), *self.job.plan.shape

    def errors(self, lams: ArrayLike) -> GridErrors:
        """As `error_grid` or `sweep` would give: `(draws, len(ps), len(lams))`, plus `(q,)`.

        >>> spectra = ridge.factor_sweep(key, model, n=30, ps=[1, 2], draws=4)
        >>> spectra.errors([0, 0.1, 1]).test[0]
        Array([[0.135, 0.133, 0.227],
               [0.111, 0.114, 0.214]], dtype=float32)
        """
        lams = read_lams(lams, self._dtype)
        shape = (*self._shape, len(lams), *self.own["mean"].shape[2:])
        require_room_for_cells(shape, self._dtype, "Pass fewer lams at a time.")
        return labelled(
            _errors(self, lams[None, None]), self.job.plan, self.own["X"].shape[1], lams, self.draws
        )

    def errors_at(self, lam: ArrayLike) -> Errors:
        """Errors `(draws, len(ps))`, plus `(q,)`, at one λ in all, one for each p, or one each.

        >>> spectra = ridge.factor_sweep(key, model, n=30, ps=[1, 2], draws=4)
        >>> bool(jax.grad(lambda lam: spectra.errors_at(lam).test.mean())(1.0) > 0)
        True
        """
        lam, shape = cast("lam", lam, self._dtype), self._shape
        padded = (1,) * (len(shape) - lam.ndim) + lam.shape
        if lam.ndim > len(shape) or any(
            size not in (1, x) for size, x in zip(padded, shape, strict=True)
        ):
            axes = "(draws, len(ps))" if self.ns is None else "(draws, len(ns), len(ps))"
            raise ValueError(
                f"lam has shape {lam.shape}, but it must broadcast to {axes} = {shape}; "
                "for a grid of λ use errors"
            )
        require_values(lam=lam)
        return _errors_at(self, lam.reshape(padded))


@jax.jit
def _errors(spectra: Spectra, lam: Array) -> Errors:
    job, good = spectra.job, spectra.own["good"]
    plan = job.plan._replace(lams=lam.shape[2])
    job = job._replace(plan=plan, evaluated=evaluation_batch(plan, spectra._dtype), repairs=True)
    return cells_at(lam, good, spectra.own, spectra.shared, job).result


@jax.jit
def _errors_at(spectra: Spectra, lam: Array) -> Errors:
    shape = spectra.job.plan.shape
    if lam[0].size > 1:
        lam = jnp.broadcast_to(lam, (len(lam), *shape))
    errors = _errors(spectra, lam.reshape(len(lam), -1, 1))
    return jax.tree.map(lambda x: x.squeeze(1 + len(shape)), errors)


def spectra_of(own: Inputs, shared: Inputs, job: Job) -> Found:
    """The result is a `Spectra`'s `own`."""
    frozen = lax.stop_gradient((own, shared))
    spectra, doubtful = visit_spectra(lambda x, _: x, None, *frozen, job, alike=True)
    good = good_draws(own, shared, job)
    return Found({**own, "spectra": spectra, "good": good}, good, doubtful)


def find_spectra(grid: Grid, progress: bool | None) -> Spectra:
    plan, outline = grid.job.plan, grid.source.outline()
    weighted = {**grid.shared, **outline}["weights"] is not None
    patterns = plan.targets if noise_is_by_row(outline, grid.shared) else int(weighted)
    numbers = numbers_per_draw(outline) + plan.spectra * (
        plan.spectrum_numbers() + patterns * plan.widest()[0] ** 2
    )
    require_room(
        f"The spectra of {len(grid.draws):,} draws and {plan.spectra:,} sizes",
        len(grid.draws) * numbers * grid.dtype.itemsize,
        "Use sweep or error_grid, which keep no spectra and are differentiable in lams too.",
    )
    own = grid.gather(spectra_of, progress)
    return Spectra(own, grid.shared, grid.job, grid.draws)

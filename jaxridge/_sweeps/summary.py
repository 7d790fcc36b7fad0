"""Sweeps that keep statistics over draws rather than the cells."""

import math
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxridge._core.checks import is_traced
from jaxridge._core.memory import require_room
from jaxridge._core.pytrees import hidden_field, pytree, static_field
from jaxridge._core.types import ArrayLike, Inputs, PyTree
from jaxridge._risk.errors import Errors
from jaxridge._sweeps.cells import find_cells
from jaxridge._sweeps.drawing import Sampler
from jaxridge._sweeps.kernels.plan import Plan
from jaxridge._sweeps.model import Model, TestLike
from jaxridge._sweeps.request import Grid
from jaxridge._sweeps.results import Best, best_cells, cell_dims, to_dataset
from jaxridge._sweeps.running.devices import stage
from jaxridge._sweeps.running.schedule import Schedule
from jaxridge._sweeps.sweep import Drawn, read_sweep
from jaxridge._sweeps.tally import BINS, Tally, add_draws, empty_tally, merge_tallies

# The pivots come from these draws of a fixed key, so that separate runs share their bins.
_PILOT = range(7)
# Pilots of one model differ only by rounding, in most cells by less than this.
_SAME_PILOT = 1e-4
# A gradient stores the slopes of up to this many cells, and otherwise computes them again.
_MOST_CELLS_KEPT = 2**24


if TYPE_CHECKING:
    import xarray


@pytree
class Summary:
    """A `Tally` of the training and of the test error, and the `Best` cell of each of `draws`.

    >>> ridge.sweep_summary(key, model, n=30, ps=[1, 2], lams=[1.0], draws=50).test
    Tally(count=50, mean=float32[2,1])
    """

    train: Tally
    test: Tally
    best: Best
    draws: Array = hidden_field()
    lams: Array = hidden_field()
    # Key data and a count for each run merged in, to tell when a draw would be counted twice.
    runs: tuple[Array, Array] = hidden_field()
    # The pilot's median errors, to tell when two runs are of different models.
    pilot: Array = hidden_field()
    ps: tuple[int, ...] = static_field(repr=False)
    n: int | None = static_field()
    dims: tuple[str, ...] = static_field()
    ns: tuple[int, ...] | None = static_field(default=None, repr=False)

    def merge(self, other: "Summary") -> "Summary":
        """The summary of both runs: the same model and grid, with other draws or another key.

        >>> first, second = (
        ...     ridge.sweep_summary(key, model, n=30, ps=[1, 2], lams=[1.0], draws=draws)
        ...     for draws in (range(50), range(50, 100))
        ... )
        >>> int(first.merge(second).test.count)
        100
        """
        for name in ("n", "ns", "ps", "dims"):
            if getattr(self, name) != getattr(other, name):
                raise ValueError(
                    f"summaries differ in {name}: {getattr(self, name)} and {getattr(other, name)}"
                )
        if self.test.histogram.shape != other.test.histogram.shape:
            shapes = self.test.histogram.shape, other.test.histogram.shape
            raise ValueError(
                f"summaries differ in their lams, targets or quantiles: {shapes[0]} and {shapes[1]}"
            )
        parts = [(x.best, x.draws, x.runs) for x in (self, other)]
        best, draws, runs = jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
        if not is_traced((self, other)):
            if not np.allclose(self.lams, other.lams, rtol=1e-6, atol=0):
                raise ValueError("summaries differ in their lams")
            same = np.isclose(self.pilot, other.pilot, rtol=_SAME_PILOT, atol=0)
            if same.reshape(2, -1).mean(1).min() < 0.5:
                raise ValueError(
                    "summaries differ in their model, test population or options: "
                    "the same draws give them different errors"
                )
            keys = np.repeat(np.unique(runs[0], axis=0, return_inverse=True)[1].ravel(), runs[1])
            if len(np.unique(keys * 2**31 + np.asarray(draws))) < len(draws):
                raise ValueError("summaries share draws of the same key, which would count twice")
        train, test = merge_tallies(self.train, other.train), merge_tallies(self.test, other.test)
        return replace(self, train=train, test=test, best=best, draws=draws, runs=runs)

    def to_xarray(self, quantiles: ArrayLike = (0.05, 0.25, 0.5, 0.75, 0.95)) -> "xarray.Dataset":
        """An `xarray.Dataset` of means, standard errors, quantiles and the best cells.

        >>> summary = ridge.sweep_summary(key, model, n=30, ps=[1, 2], lams=[1.0], draws=50)
        >>> summary.to_xarray().test_quantile.dims
        ('quantile', 'p', 'lam')
        """
        levels = np.ravel(quantiles) if self.test.histogram.size else None
        variables: Inputs = {
            f"best_{name}": (("draw", "n")[: x.ndim], x) for name, x in vars(self.best).items()
        }
        for name, tally in (("train", self.train), ("test", self.test)):
            variables |= {f"{name}_{x}": (self.dims, getattr(tally, x)) for x in ("mean", "stderr")}
            if levels is not None:
                variables[f"{name}_quantile"] = ("quantile", *self.dims), tally.quantile(levels)
        return to_dataset(
            variables, draw=self.draws, n=self.ns, p=self.ps, lam=self.lams, quantile=levels
        )


def sweep_summary(
    key: Array,
    model: Model,
    *,
    n: int | None = None,
    ns: ArrayLike | None = None,
    ps: ArrayLike,
    lams: ArrayLike,
    draws: int | range,
    test: TestLike = None,
    batch_size: int | None = None,
    intercept: str = "fit",
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    quantiles: bool = True,
) -> Summary:
    """`sweep`, reduced over draws on the device so that the cells are never stored.

    It holds 6 KiB for each (p, λ, target), or next to nothing with `quantiles=False`, and four
    numbers for each draw.

    Args:
        quantiles: Whether to keep the histograms that medians and quantiles are read from.

    >>> summary = ridge.sweep_summary(key, model, n=30, ps=[1, 2], lams=[1.0], draws=50)
    >>> summary.test.median
    Array([[0.235],
           [0.218]], dtype=float32)
    """
    grid = read_sweep(
        key, model, n, ns, ps, lams, draws, test, batch_size, intercept, weights, tikhonov, mesh
    )
    total = len(grid.draws)
    size = math.prod(grid.cell_shape) * (
        8 * BINS * quantiles + 128
    ) + 24 * total * grid.job.plan.spectra // len(grid.job.plan.ps)
    require_room(
        "The summary", size, "Use a coarser grid, quantiles=False, or fewer draws in each run."
    )
    lams, ps, source = grid.shared["lams"], grid.job.plan.ps, grid.source
    assert isinstance(source, Drawn)
    pilot, devices = _pilot(grid, source), 1 if grid.mesh is None else grid.mesh.size
    add = stage(_add, grid.mesh, grid.job.plan, grid.eager)
    places = np.arange(grid.schedule.chunk, dtype=np.int32)
    tallies, best = grid.reduce(
        find_cells,
        lambda tallies, errors, count: add(tallies, (errors, places), (lams, count)),
        stage(_start, grid.mesh, bool(quantiles))(np.zeros(devices, np.int32), pilot),
        progress,
        keep_slopes=total * math.prod(grid.cell_shape) <= _MOST_CELLS_KEPT,
    )
    train, tested = _join_devices(tallies)
    return Summary(
        train,
        tested,
        best,
        jnp.arange(grid.draws.start, grid.draws.stop, grid.draws.step, dtype=jnp.int32),
        jnp.asarray(lams),
        (jax.random.key_data(source.sampler.key)[None], jnp.array([total], jnp.int32)),
        jnp.asarray((np if grid.eager else jnp).sort(pilot, axis=1)[:, len(_PILOT) // 2]),
        ps,
        grid.n if ns is None else None,
        cell_dims(grid.job.plan, len(grid.cell_shape)),
        grid.job.plan.ns,
    )


def _pilot(grid: Grid, source: Drawn) -> PyTree:
    """Training and test errors, `(2, draws, cells...)`."""
    key = jax.random.key(0, impl=jax.random.key_impl(source.sampler.key))
    source = source._replace(sampler=source.sampler._replace(key=key), draws=_PILOT)
    grid = grid._replace(source=source)
    if grid.eager:
        errors = grid.gather(find_cells, False)
        return np.stack([errors.train, errors.test])
    # Under a trace the pilot is compiled on its own, so it need not fill a chunk.
    batch = min(grid.job.batch, len(_PILOT))
    frozen = jax.lax.stop_gradient((source.sampler.arguments, grid.shared))
    grid = grid._replace(
        source=source._replace(sampler=Sampler(source.sampler.program, *frozen[0])),
        shared=frozen[1],
        job=grid.job._replace(batch=batch, plan=grid.job.plan.in_one_stage()),
        schedule=Schedule(batch, batch, 1),
        mesh=None,
    )
    errors = grid.gather(find_cells, False)
    return jnp.stack([errors.train, errors.test])


def _start(_: Array, pilots: Array, quantiles: bool) -> PyTree:
    """Each device keeps tallies of its own, along a leading axis."""
    return jax.tree.map(lambda x: x[None], [empty_tally(values, quantiles) for values in pilots])


def _add(
    tallies: PyTree, own: tuple[Errors, Array], shared: tuple[Array, Array], plan: Plan
) -> PyTree:
    (errors, places), (lams, count) = own, shared
    tallies = [
        add_draws(jax.tree.map(lambda x: x[0], tally), values, places < count)
        for tally, values in zip(tallies, (errors.train, errors.test), strict=True)
    ]
    return jax.tree.map(lambda x: x[None], tallies), best_cells(
        errors.test, plan.ps, lams, len(plan.shape)
    )


@jax.jit
def _join_devices(tallies: list[Tally]) -> list[Tally]:
    def join(tally: Tally) -> Tally:
        parts = [jax.tree.map(lambda x, i=i: x[i], tally) for i in range(len(tally.count))]
        return reduce(merge_tallies, parts)

    return [join(tally) for tally in tallies]

"""Errors over a grid of (draw, p, λ), with their labels."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge._core.checks import cast, is_traced, require_shape
from jaxridge._core.pytrees import label_field, pytree, static_field
from jaxridge._core.types import AnyArray, ArrayLike, PyTree
from jaxridge._risk.errors import Errors
from jaxridge._sweeps.kernels.plan import Plan

if TYPE_CHECKING:
    import xarray


@pytree
class Best:
    """For each draw, the cell with the lowest test error summed over targets.

    Each field is `(draws,)`, plus `(len(ns),)`.

    >>> ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4).best()
    Best(p=int32[4], lam=float32[4], test=float32[4])
    """

    p: Array
    lam: Array
    test: Array


def best_cells(test: Array, ps: tuple[int, ...], lams: Array, leading: int) -> Best:
    """`test` has `leading` axes for the draws and n, then those for p, λ and any targets."""
    shape = test.shape[:leading]
    flat = test.reshape(math.prod(shape), len(ps) * len(lams), -1).sum(2)
    # A large `min` may drop NaN. Bad input spoils a whole draw or a whole λ, so one p shows it.
    lowest = jnp.where(jnp.isnan(flat[:, : len(lams)]).any(1), jnp.nan, flat.min(1))
    # Two plain reductions are much faster on a CPU than one argmin.
    places = jnp.arange(flat.shape[1], dtype=jnp.int32)[None]
    place = jnp.where(flat == lowest[:, None], places, flat.shape[1] - 1).min(1)
    p, lam = jnp.asarray(ps, jnp.int32)[place // len(lams)], lams[place % len(lams)] + 0 * lowest
    return Best(*(x.reshape(shape) for x in (p, lam, lowest)))


_best_cells = jax.jit(best_cells, static_argnums=(1, 3))


def to_dataset(
    variables: dict[str, tuple[tuple[str, ...], PyTree]], **coords: PyTree
) -> "xarray.Dataset":
    import xarray  # an optional extra

    return xarray.Dataset(
        {name: (dims, np.asarray(values)) for name, (dims, values) in variables.items()},
        {name: np.asarray(values) for name, values in coords.items() if values is not None},
    )


@pytree
class GridErrors(Errors):
    """`Errors` whose fields are `(draws, len(ps), len(lams))`, plus `(q,)`.

    With `ns`, an axis for n follows the draws. `dims` names the axes.

    Only the five fields are leaves, so `jax.tree.map` treats them alike. The labels `lams`, `n`
    and `draws` are therefore None after a transformation; methods that need `lams` then take it.

    >>> result = ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4)
    >>> result.dims, result.ps, result.draws
    (('draw', 'p', 'lam'), (1, 2), range(0, 4))
    """

    ps: tuple[int, ...] = static_field(repr=False)
    dims: tuple[str, ...] = static_field()
    ns: tuple[int, ...] | None = static_field(repr=False)
    n: int | None = label_field()
    statistic: str | None = label_field()  # "mean" or "median", once the draws are gone
    lams: Array | None = label_field()
    draws: range | None = label_field()

    def labelled_lams(self, lams: ArrayLike | None = None) -> Array:
        """`lams` if given, else this result's own, checked against its shape."""
        if self.test.ndim != len(self.dims):
            raise ValueError(
                f"test has shape {self.test.shape}, which no longer matches {self.dims}"
            )
        if lams is None and self.lams is None:
            raise ValueError("this result lost its lams in a JAX transformation: pass lams=")
        lams = cast("lams", self.lams if lams is None else lams, self.test.dtype)
        count = self.test.shape[self.dims.index("lam")]
        require_shape("lams", lams.shape, [(count,)], f"test has shape {self.test.shape}")
        return lams

    def mean(self) -> "GridErrors":
        """The mean of each field over the draws, still labelled.

        >>> ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4).mean().best()
        Best(p=2, lam=0.1, test=0.116)
        """
        return self._over_draws("mean")

    def median(self) -> "GridErrors":
        """The median of each field over the draws, still labelled. The parts need not add up.

        >>> ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1], draws=5).median().test
        Array([[0.141],
               [0.117]], dtype=float32)
        """
        return self._over_draws("median")

    def _over_draws(self, statistic: str) -> "GridErrors":
        if self.dims[0] != "draw" or self.test.ndim != len(self.dims):
            raise ValueError(f"test has shape {self.test.shape} for {self.dims}: no draws lead it")
        fields = {x: getattr(jnp, statistic)(getattr(self, x), 0) for x in Errors.__annotations__}
        return replace(self, **fields, dims=self.dims[1:], statistic=statistic)

    def best(self, lams: ArrayLike | None = None) -> Best:
        """The best p and λ of each draw, and of each n if there are several.

        >>> ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4).best().lam
        Array([0.100, 0.100, 0.100, 0.100], dtype=float32)
        """
        return _best_cells(self.test, self.ps, self.labelled_lams(lams), self.dims.index("p"))

    def to_xarray(self, lams: ArrayLike | None = None) -> "xarray.Dataset":
        """An `xarray.Dataset` of the five fields. Needs the `xarray` extra.

        >>> result = ridge.sweep(key, model, n=30, ps=[1, 2], lams=[1.0], draws=4)
        >>> result.to_xarray().test.sel(p=2).mean("draw").dims
        ('lam',)
        """
        if is_traced(self):
            raise ValueError("to_xarray needs concrete values: call it outside jit")
        draws = self.draws if "draw" in self.dims else None
        fields = {name: (self.dims, getattr(self, name)) for name in Errors.__annotations__}
        return to_dataset(fields, draw=draws, n=self.ns, p=self.ps, lam=self.labelled_lams(lams))


def cell_dims(plan: Plan, axes: int) -> tuple[str, ...]:
    return ("n", "p", "lam", "target")[plan.ns is None :][:axes]


def labelled(errors: Errors, plan: Plan, n: int, lams: AnyArray, draws: range | None) -> GridErrors:
    dims = ("draw", *cell_dims(plan, errors.test.ndim - 1))
    given = n if plan.ns is None else None
    return GridErrors(
        **vars(errors),
        ps=plan.ps,
        dims=dims,
        ns=plan.ns,
        n=given,
        statistic=None,
        lams=jnp.asarray(lams),
        draws=draws,
    )

"""Errors over a grid of (draw, p, λ), with their labels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge._checks import Shape, cast, is_traced, require_shape
from jaxridge._errors import Errors
from jaxridge._results import label_field, pytree, static_field


@pytree
class Best:
    """For each draw, the cell with the lowest test error summed over targets: `(draws,)` each.

    >>> ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4).best()
    Best(p=int32[4], lam=float32[4], test=float32[4])
    """

    p: Array
    lam: Array
    test: Array


def best_cells(test: Array, ps: tuple[int, ...], lams: Array) -> Best:
    """`test` is `(draws, len(ps), len(lams))`, plus any targets."""
    flat = test.reshape(len(test), len(ps) * len(lams), -1).sum(2)
    lowest = flat.min(1)
    # Two plain reductions are much faster on a CPU than one argmin.
    places = jnp.arange(flat.shape[1], dtype=jnp.int32)[None]
    place = jnp.where(flat == lowest[:, None], places, flat.shape[1] - 1).min(1)
    return Best(
        jnp.asarray(ps, jnp.int32)[place // len(lams)], lams[place % len(lams)] + 0 * lowest, lowest
    )


_best_cells = jax.jit(best_cells, static_argnums=1)


def to_dataset(variables: dict[str, tuple[tuple[str, ...], Any]], **coords: Any) -> Any:
    import xarray  # an optional extra

    return xarray.Dataset(
        {name: (dims, np.asarray(values)) for name, (dims, values) in variables.items()},
        {name: np.asarray(values) for name, values in coords.items() if values is not None},
    )


@pytree
class GridErrors(Errors):
    """`Errors` whose fields are `(draws, len(ps), len(lams))`, plus `(q,)`.

    Only the five fields are leaves, so `jax.tree.map` treats them alike. The labels `lams` and
    `draws` are therefore None after a transformation; methods that need `lams` then take it.

    >>> result = ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4)
    >>> result.dims, result.ps, result.draws
    (('draw', 'p', 'lam'), (1, 2), range(0, 4))
    """

    ps: tuple[int, ...] = static_field(repr=False)
    dims: tuple[str, ...] = static_field()
    lams: Array | None = label_field()
    draws: range | None = label_field()

    def labelled_lams(self, lams: Any = None) -> Array:
        """`lams` if given, else this result's own, checked against its shape."""
        if self.test.ndim != len(self.dims):
            raise ValueError(
                f"test has shape {self.test.shape}, which no longer matches {self.dims}"
            )
        if lams is None and self.lams is None:
            raise ValueError("this result lost its lams in a JAX transformation: pass lams=")
        lams = cast("lams", self.lams if lams is None else lams, self.test.dtype)
        require_shape(
            "lams", lams.shape, [self.test.shape[2:3]], f"test has shape {self.test.shape}"
        )
        return lams

    def best(self, lams: Any = None) -> Best:
        """The best p and λ of each draw, `(draws,)` each.

        >>> ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4).best().lam.shape
        (4,)
        """
        return _best_cells(self.test, self.ps, self.labelled_lams(lams))

    def to_xarray(self, lams: Any = None) -> Any:
        """An `xarray.Dataset` of the five fields. Needs the `xarray` extra.

        >>> result = ridge.sweep(key, model, n=30, ps=[1, 2], lams=[1.0], draws=4)
        >>> result.to_xarray().test.sel(p=2).mean("draw").dims
        ('lam',)
        """
        if is_traced(self):
            raise ValueError("to_xarray needs concrete values: call it outside jit")
        fields = {name: (self.dims, getattr(self, name)) for name in Errors.__annotations__}
        return to_dataset(fields, draw=self.draws, p=self.ps, lam=self.labelled_lams(lams))


def cell_dims(cell_shape: Shape) -> tuple[str, ...]:
    return ("p", "lam", "target")[: len(cell_shape)]


def labelled(errors: Errors, ps: tuple[int, ...], lams: Array, draws: range | None) -> GridErrors:
    dims = ("draw", *cell_dims(errors.test.shape[1:]))
    return GridErrors(*jax.tree.leaves(errors), ps, dims, jnp.asarray(lams), draws)  # type: ignore[call-arg]

"""A fitted ridge model."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxridge._core.checks import as_array, cast, require_shape
from jaxridge._core.pytrees import hidden_field, pytree
from jaxridge._core.types import ArrayLike, Inputs, Shape
from jaxridge._data.checked import checked
from jaxridge._data.rows import Rows, to_rows_near
from jaxridge._linalg.autodiff import graft
from jaxridge._linalg.products import apply


@pytree
class Fit:
    """Coefficients `lam.shape + (p,) + y.shape[1:]` and intercepts `lam.shape + y.shape[1:]`.

    The intercept is zero unless the convention is `"fit"`.

    >>> ridge.fit(X, y, jnp.array([0.1, 1.0]))
    Fit(coef=float32[2,5], intercept=float32[2])
    """

    coef: Array
    intercept: Array
    # Predictions go through these centres, which keep the digits that an intercept would cancel.
    centre_x: Array = hidden_field()
    centre_y: Array = hidden_field()
    # For a kernel, `(L, n, q)`: the part of `coef` outside the null space, where K is rounding.
    seen: Array | None = hidden_field(default=None)

    def checked_inputs(self) -> Inputs:
        return {"fit": self.intercept}

    def layout(self) -> tuple[Shape, int, Shape]:
        """The shape of the λ grid, p, and the shape of one row of targets."""
        if self.centre_x.ndim != 2:
            raise ValueError(f"this is a batch of fits, with coef {self.coef.shape}: use jax.vmap")
        targets = self.centre_y.shape[1:]
        return (
            self.intercept.shape[: self.intercept.ndim - len(targets)],
            self.centre_x.shape[1],
            targets,
        )

    def flat_coef(self) -> Array:
        """`(L, p, q)`."""
        return self.coef.reshape(-1, self.centre_x.shape[1], self.centre_y[0].size)

    def through_coef(self, fn: Callable[[Array], Array]) -> Array:
        """`fn(flat_coef())`, for an `fn` that depends on them through predictions alone."""
        found = fn(self.flat_coef())
        return found if self.seen is None else graft(fn(self.seen), found)

    def predict(self, X: ArrayLike) -> Array:
        """Predictions at new rows: `lam.shape + X.shape[:-1] + y.shape[1:]`.

        Args:
            X: `(..., p)`, so also a single row. For a `Kernel`, that with the training rows.

        >>> ridge.fit(X, y, 0.1).predict(X[:3])
        Array([ 0.154,  0.666, -4.013], dtype=float32)
        """
        rows, shape = self.read_rows(X)
        return self.shaped(_predict(fit=self, X=rows, y=None), shape)

    def read_rows(self, X: ArrayLike) -> tuple[Rows, Shape]:
        """New rows as a matrix, and the axes that its rows stand for."""
        X, p = as_array("X", X), self.layout()[1]
        if X.shape[-1:] != (p,):
            raise ValueError(
                f"X has shape {X.shape}, but the fit has {p} columns, so it must be (..., {p})"
            )
        rows = X if X.ndim == 2 else X.reshape(-1, p)
        return to_rows_near(rows, self.coef.dtype, self.centre_x), X.shape[:-1]

    def shaped(self, by_row: Array, shape: Shape) -> Array:
        grid, _, targets = self.layout()
        return by_row if len(shape) == 1 else by_row.reshape(grid + shape + targets)

    def residuals(self, X: ArrayLike, y: ArrayLike) -> Array:
        """`y` less the predictions. Given E[y | x] for `y`, their conditional mean (2.5).

        >>> ridge.fit(X, y, 0.1).residuals(X, y)[:3]
        Array([ 0.099,  0.077, -0.375], dtype=float32)
        """
        (rows, shape), y, targets = self.read_rows(X), as_array("y", y), self.layout()[2]
        reason = f"X has shape {(*shape, rows.shape[1])} and coef has shape {self.coef.shape}"
        require_shape("y", y.shape, [shape + targets], reason)
        y = to_rows_near(y.reshape(-1, *targets), self.coef.dtype, self.centre_y)
        return self.shaped(_predict(fit=self, X=rows, y=y), shape)

    def conditional_error(self, X: ArrayLike, mean: ArrayLike, *, noise_var: ArrayLike) -> Array:
        """The expected squared error at each row (3.2): `lam.shape + mean.shape`.

        >>> ridge.fit(X, y, 0.1).conditional_error(X, mean, noise_var=0.01)[:3]
        Array([0.012, 0.011, 0.139], dtype=float32)
        """
        shape, targets = as_array("mean", mean).shape, self.layout()[2]
        noise = cast("noise_var", noise_var, self.coef.dtype)
        require_shape("noise_var", noise.shape, [(), targets, shape], f"mean has shape {shape}")
        return _square_and_add(residuals=self.residuals(X, mean), noise_var=noise)


def make_fit(
    coef: Array,
    centre_x: Array,
    centre_y: Array,
    intercept: str,
    grid: Shape,
    targets: Shape,
    seen: Array | None = None,
) -> Fit:
    """From coefficients `(L, p, q)` of the centred problem."""
    if intercept != "fit":
        centre_x, centre_y = jnp.zeros_like(centre_x), jnp.zeros_like(centre_y)
    at_centre = apply(centre_x, coef)
    at_centre = at_centre if seen is None else graft(apply(centre_x, seen), at_centre)
    offsets = (centre_y[None] - at_centre).sum(1)
    return Fit(
        coef.reshape(*grid, coef.shape[1], *targets),
        offsets.reshape(grid + targets),
        centre_x,
        centre_y.reshape(2, *targets),
        seen,
    )


@checked(shown="X")
def _predict(fit: Fit, X: Rows, y: Rows | None) -> Array:
    grid, _, targets = fit.layout()
    centre_y = fit.centre_y.reshape(2, -1)
    varying = fit.through_coef(partial(apply, X.relative_to(fit.centre_x)))
    if y is None:
        result = (varying + centre_y[1][None, None]) + centre_y[0][None, None]
    else:
        result = y.as_matrix().relative_to(centre_y)[None] - varying
    return result.reshape(*grid, len(X.values), *targets)


@checked()
def _square_and_add(residuals: Array, noise_var: Array) -> Array:
    return residuals**2 + jnp.broadcast_to(noise_var, residuals.shape)

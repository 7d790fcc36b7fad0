"""A fitted ridge model."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxridge._arguments import read_noise
from jaxridge._centring import Table, to_table, to_table_near
from jaxridge._checks import Shape, as_array, checked, require_shape
from jaxridge._products import apply
from jaxridge._results import hidden_field, pytree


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

    def checked_inputs(self) -> dict[str, Any]:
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

    def predict(self, X: Any) -> Array:
        """Predictions at the m rows of `X`: `lam.shape + (m,) + y.shape[1:]`.

        >>> ridge.fit(X, y, 0.1).predict(X[:3]).shape
        (3,)
        """
        rows = read_new_rows(X, self.layout()[1], self.coef.dtype, self.centre_x)
        return _predict(fit=self, X=rows, y=None)

    def residuals(self, X: Any, y: Any) -> Array:
        """`y` less the predictions. Given E[y | x] for `y`, their conditional mean (2.5).

        >>> ridge.fit(X, y, 0.1).residuals(X, y).shape
        (20,)
        """
        _, p, targets = self.layout()
        rows, y = read_new_rows(X, p, self.coef.dtype, self.centre_x), as_array("y", y)
        reason = f"X has shape {rows.values.shape} and coef has shape {self.coef.shape}"
        require_shape("y", y.shape, [rows.values.shape[:1] + targets], reason)
        return _predict(fit=self, X=rows, y=to_table_near(y, self.coef.dtype, self.centre_y))

    def conditional_error(self, X: Any, mean: Any, *, noise_var: Any) -> Array:
        """The expected squared error at each row (3.2): `lam.shape + mean.shape`.

        >>> ridge.fit(X, y, 0.1).conditional_error(X, mean, noise_var=0.01).shape
        (20,)
        """
        noise = read_noise(noise_var, "mean", as_array("mean", mean).shape, self.coef.dtype)
        return _square_and_add(residuals=self.residuals(X, mean), noise_var=noise)


def read_new_rows(X: Any, p: int, dtype: Any, centre: Array | None = None) -> Table:
    X = as_array("X", X)
    if X.ndim != 2 or X.shape[1] != p:
        raise ValueError(
            f"X has shape {X.shape}, but the fit has {p} columns, so it must be (m, {p})"
        )
    if centre is not None:
        return to_table_near(X, dtype, centre)
    return to_table(X, dtype, shift=len(X) > 0)


def make_fit(
    coef: Array, centre_x: Array, centre_y: Array, intercept: str, grid: Shape, targets: Shape
) -> Fit:
    """From coefficients `(L, p, q)` of the centred problem."""
    if intercept != "fit":
        centre_x, centre_y = jnp.zeros_like(centre_x), jnp.zeros_like(centre_y)
    offsets = (centre_y[None] - apply(centre_x, coef)).sum(1)
    return Fit(
        coef.reshape(*grid, coef.shape[1], *targets),
        offsets.reshape(grid + targets),
        centre_x,
        centre_y.reshape(2, *targets),
    )


@checked(shown="X")
def _predict(fit: Fit, X: Table, y: Table | None) -> Array:
    grid, _, targets = fit.layout()
    centre_y = fit.centre_y.reshape(2, -1)
    varying = apply(X.relative_to(fit.centre_x), fit.flat_coef())
    if y is None:
        result = (varying + centre_y[1][None, None]) + centre_y[0][None, None]
    else:
        result = y.as_matrix().relative_to(centre_y)[None] - varying
    return result.reshape(*grid, len(X.values), *targets)


@checked()
def _square_and_add(residuals: Array, noise_var: Array) -> Array:
    return residuals**2 + jnp.broadcast_to(noise_var, residuals.shape)

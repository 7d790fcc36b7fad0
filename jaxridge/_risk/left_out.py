"""Each row's residual from the fit without it: (T y)ᵢ / Tᵢᵢ, in the terms of `_residuals`."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._data.problem import Problem
from jaxridge._linalg.arrays import weigh
from jaxridge._linalg.autodiff import blend
from jaxridge._linalg.chunks import map_penalties
from jaxridge._linalg.products import matmul
from jaxridge._risk.leverage import operator_rows
from jaxridge._risk.residuals import Residuals, dropped_intercept
from jaxridge._solvers.design import Design, Regression


def _at_rows(directions: Array, x: Array) -> Array:
    """`(n, k)` times `(L, k, q)` as `(L, q, n)`, the layout in which XLA multiplies fastest."""
    count, k, q = x.shape
    return matmul(x.mT.reshape(-1, k), directions.T).reshape(count, q, -1)


class LeftOut(NamedTuple):
    """The parts of `OperatorRows`, laid out for a grid of penalties."""

    residuals: Residuals
    left: Array  # (n, k)
    leverages: Array  # (n, k): each direction's share of each row
    outside: Array  # (q, n)
    diagonal: Array  # (1, n)

    @classmethod
    def of(cls, residuals: Residuals, given: Array) -> "LeftOut":
        left, along, diagonal, outside, unpredictable = operator_rows(residuals, given)
        leverages = weigh(lax.stop_gradient(residuals.design.weights), left) * left
        # A row that an unpenalised direction fits alone has no held-out prediction.
        outside = jnp.where(unpredictable[:, None], jnp.nan, outside)
        return cls(residuals._replace(along=along), left, leverages, outside.T, diagonal[None])

    def _gain(self, a: Array) -> Array:
        """In missed rows the largest shrinkage is divided out of both residual and diagonal."""
        return jnp.where(self.diagonal[None] == 0, 1, self.residuals.divisor(a, True).mT)

    def _divisor(self, a: Array) -> Array:
        return self.residuals.divisor(a, self.diagonal.T[None] == 0)

    def errors(self, a: Array) -> Array:
        """`(L, n, q)`."""

        def sharp_residuals(a: Array, self: LeftOut) -> Array:
            shrunk = self.residuals.relative_shrinkage(a) * self.residuals.along[None]
            inside = _at_rows(self.left, shrunk)
            return (self.outside[None] + self._gain(a) * inside).mT

        def smooth_residuals(a: Array, self: LeftOut) -> Array:
            return self.residuals.smooth_residuals(a) / self._divisor(a)

        def sharp_diagonal(a: Array, self: LeftOut) -> Array:
            inside = _at_rows(self.leverages, self.residuals.relative_shrinkage(a))
            return (self.diagonal[None] + self._gain(a) * inside).mT

        def smooth_diagonal(a: Array, self: LeftOut) -> Array:
            return self.residuals.design.residual_diagonal(a) / self._divisor(a)

        residuals = blend(sharp_residuals, smooth_residuals, a, self)
        return residuals / blend(sharp_diagonal, smooth_diagonal, a, self)


def _uncentred(X: Problem | Design) -> Array:
    """The rows that count as they came, and the absent ones as they were overwritten."""
    if not isinstance(X, Design):
        return X.X.values
    held, given = X.problem.X, X.problem.X.unaltered()
    if X.weights is None:
        return given.values
    origin = jnp.zeros_like(X.centre) if given.origin is None else given.origin
    return jnp.where(X.weights[:, None] > 0, given.values, held.relative_to(origin))


def over_left_out(
    regression: Regression, X: Problem | Design, a: Array, reduce: Callable[[Array], Array]
) -> Array:
    """Apply `reduce` to the errors `(L, n, q)`, for a few penalties at a time.

    Rows of leverage near 1 are measured again on `X`.
    """
    rows = LeftOut.of(Residuals.of(regression), _uncentred(X))

    def chunk(a: Array) -> Array:
        errors = rows.errors(a)
        if regression.design.intercept == "drop":
            offset, influence = dropped_intercept(regression, a)
            errors = offset + errors * (1 - influence)
        return reduce(errors)

    return map_penalties(chunk, a, regression.y.size)

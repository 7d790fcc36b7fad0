"""Each row's residual from the fit without it: (T y)ᵢ / Tᵢᵢ, in the terms of `_residuals`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._autodiff import blend
from jaxridge._inverse import diagonal_of
from jaxridge._leverage import operator_rows
from jaxridge._linalg import matmul, weigh
from jaxridge._residuals import Residuals, for_each_penalty


def _at_rows(directions: Array, x: Array) -> Array:
    """`(n, k)` times `(L, k, q)` as `(L, q, n)`, the layout in which XLA multiplies fastest."""
    count, k, q = x.shape
    return matmul(x.mT.reshape(-1, k), directions.T).reshape(count, q, -1)


class LeftOut(NamedTuple):
    """The parts of `OperatorRows`, laid out for a grid of penalties."""

    residuals: Residuals
    write: Array  # (n, k)
    leverages: Array  # (n, k): each direction's share of each row
    outside: Array  # (q, n)
    diagonal: Array  # (1, n)

    @classmethod
    def of(cls, residuals: Residuals, given: Array) -> "LeftOut":
        write, along, diagonal, outside, stranded = operator_rows(residuals, given)
        leverages = weigh(lax.stop_gradient(residuals.design.weights), write) * write
        # A row that an unpenalised direction fits alone has no held-out prediction.
        outside = jnp.where(stranded[:, None], jnp.nan, outside)
        return cls(residuals._replace(along=along), write, leverages, outside.T, diagonal[None])

    def _gain(self, a: Array) -> Array:
        """In missed rows the largest leak is divided out of both residual and diagonal."""
        return jnp.where(self.diagonal[None] == 0, 1, self.residuals.divisor(a, True).mT)

    def _divisor(self, a: Array) -> Array:
        return self.residuals.divisor(a, self.diagonal.T[None] == 0)

    def errors(self, a: Array) -> Array:
        """`(L, n, q)`."""

        def sharp_residuals(a: Array, self: LeftOut) -> Array:
            leaked = self.residuals.relative_leaks(a) * self.residuals.along[None]
            inside = _at_rows(self.write, leaked)
            return (self.outside[None] + self._gain(a) * inside).mT

        def smooth_residuals(a: Array, self: LeftOut) -> Array:
            return self.residuals.smooth_residuals(a) / self._divisor(a)

        def sharp_diagonal(a: Array, self: LeftOut) -> Array:
            inside = _at_rows(self.leverages, self.residuals.relative_leaks(a))
            return (self.diagonal[None] + self._gain(a) * inside).mT

        def smooth_diagonal(a: Array, self: LeftOut) -> Array:
            design, maps = self.residuals.design, self.residuals.design.maps()
            left = maps.write if maps.escape is None else maps.escape
            part = for_each_penalty(
                design.inverse(maps, a), lambda R: diagonal_of(R, left, maps.read)
            )
            diagonal = (
                1 - design.shares()[None, :, None] - part if maps.escape is None else a * part
            )
            return diagonal / self._divisor(a)

        residuals = blend(sharp_residuals, smooth_residuals, a, self)
        return residuals / blend(sharp_diagonal, smooth_diagonal, a, self)

"""Each row's residual from the fit without it: (T y)ᵢ / Tᵢᵢ, in the terms of `_residuals`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._autodiff import blend
from jaxridge._inverse import diagonal_of
from jaxridge._linalg import matmul, weigh
from jaxridge._residuals import Residuals, for_each_penalty


def _at_rows(directions: Array, x: Array) -> Array:
    """`(n, k)` times `(L, k, q)` as `(L, q, n)`, the layout in which XLA multiplies fastest."""
    count, k, q = x.shape
    return matmul(x.mT.reshape(-1, k), directions.T).reshape(count, q, -1)


class LeftOut(NamedTuple):
    """P y and P's diagonal for each target, both `(q, n)`, and zero in rows that P misses."""

    residuals: Residuals
    outside: Array
    diagonal: Array

    @classmethod
    def of(cls, residuals: Residuals) -> "LeftOut":
        design = residuals.design
        weights, rounding, y = lax.stop_gradient(
            (design.weights, design.basis.rounding, residuals.y)
        )
        squares = weigh(weights, residuals.outside**2)
        diagonal = residuals.outside_diagonal[:, None]
        swamped = diagonal <= rounding
        missed = swamped & (squares <= rounding**2 * weigh(weights, y**2).sum(0, keepdims=True))
        # Where rounding swamps it, the Cauchy–Schwarz bound is better: exact if P has rank one.
        bounded = jnp.maximum(diagonal, squares / squares.sum(0, keepdims=True))
        diagonal = jnp.where(missed, 0, jnp.where(swamped, bounded, diagonal))
        # A row that an unpenalised direction fits alone has no held-out prediction.
        leaking = (residuals.stiffness()[0] > 0).astype(y.dtype)
        stranded = matmul(residuals.leverages, leaking) <= rounding
        outside = jnp.where(missed, jnp.where(stranded, jnp.nan, 0), residuals.outside)
        return cls(residuals, outside.T, diagonal.T)

    def _gain(self, a: Array) -> Array:
        """In missed rows the largest leak is divided out of both residual and diagonal."""
        return jnp.where(self.diagonal[None] == 0, 1, self.residuals.divisor(a, True).mT)

    def _divisor(self, a: Array) -> Array:
        return self.residuals.divisor(a, self.diagonal.T[None] == 0)

    def errors(self, a: Array) -> Array:
        """`(L, n, q)`."""

        def sharp_residuals(a: Array, self: LeftOut) -> Array:
            leaked = self.residuals.relative_leaks(a) * self.residuals.along[None]
            inside = _at_rows(self.residuals.design.maps().write, leaked)
            return (self.outside[None] + self._gain(a) * inside).mT

        def smooth_residuals(a: Array, self: LeftOut) -> Array:
            return self.residuals.smooth_residuals(a) / self._divisor(a)

        def sharp_diagonal(a: Array, self: LeftOut) -> Array:
            inside = _at_rows(self.residuals.leverages, self.residuals.relative_leaks(a))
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

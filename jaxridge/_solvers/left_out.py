"""Each row's residual from the fit without it, (T y)ᵢ / Tᵢᵢ, and its derivatives."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import fall_back
from jaxridge._linalg.arrays import weigh
from jaxridge._linalg.autodiff import blend, graft
from jaxridge._linalg.products import matmul
from jaxridge._linalg.svd import smallest_safe_square
from jaxridge._solvers.leverage import LEAST_ROOM, operator_rows, without_mean
from jaxridge._solvers.residuals import Residuals


def _at_rows(directions: Array, x: Array) -> Array:
    """`(n, k)` times `(L, k, q)` as `(L, q, n)`, the layout in which XLA multiplies fastest."""
    count, k, q = x.shape
    return matmul(x.mT.reshape(-1, k), directions.T).reshape(count, q, -1)


class LeftOut(NamedTuple):
    """`OperatorRows`, laid out for a grid of penalties."""

    residuals: Residuals
    left: Array  # (n, k)
    leverages: Array  # (n, k): each direction's share of each row
    outside: Array  # (q, n)
    diagonal: Array  # (1, n)
    room: Array  # (n,)
    typical: Array
    given: Array  # X before centring

    @classmethod
    def of(cls, residuals: Residuals, given: Array) -> "LeftOut":
        left, along, diagonal, outside, unpredictable, room, typical = operator_rows(
            residuals, given
        )
        leverages = weigh(lax.stop_gradient(residuals.design.weights), left) * left
        # A row that an unpenalised direction fits alone has no held-out prediction.
        outside = jnp.where(unpredictable[:, None], jnp.nan, outside)
        residuals = residuals._replace(along=along)
        return cls(residuals, left, leverages, outside.T, diagonal[None], room, typical, given)

    def _sharp_parts(self, a: Array) -> tuple[Array, Array]:
        """(T y)ᵢ and Tᵢᵢ. In missed rows the largest shrinkage is divided out of both."""
        gain = jnp.where(self.diagonal[None] == 0, 1, self.residuals.divisor(a, True).mT)
        shrinkage = self.residuals.relative_shrinkage(a)
        residuals = gain * _at_rows(self.left, shrinkage * self.residuals.along[None])
        diagonal = gain * _at_rows(self.leverages, shrinkage)
        return (self.outside[None] + residuals).mT, (self.diagonal[None] + diagonal).mT

    def rooms(self, a: Array) -> Array:
        """Tᵢᵢ, `(L, n)`."""
        return self.diagonal + _at_rows(self.leverages, self.residuals.shrinkages(a))[:, 0]

    @jax.jit
    def _smooth_errors(self, a: Array) -> Array:
        design, missed = self.residuals.design, self.diagonal.T[None] == 0
        smooth, gain = partial(self.residuals.smooth_residuals, a), self.residuals.gain(a, missed)
        residuals, diagonal = self._sharp_parts(lax.stop_gradient(a))
        errors = graft(residuals, smooth(missed)) / graft(
            diagonal, design.residual_diagonal(a) * gain
        )
        if design.problem.is_kernel:
            return errors
        anew = jax.checkpoint(lambda: self._with_high_rows_anew(errors, smooth(False), a))
        return fall_back((self.room < LEAST_ROOM).any(), anew, lambda: errors)

    def errors(self, a: Array) -> Array:
        """`(L, n, q)`."""

        def sharp(a: Array, self: LeftOut) -> Array:
            return jnp.divide(*self._sharp_parts(a))

        return blend(sharp, lambda a, self: self._smooth_errors(a), a, self)

    def _with_high_rows_anew(self, errors: Array, residuals: Array, a: Array) -> Array:
        """In a form whose derivatives cancel nothing either.

        For a row's unit vector e, let c fit e and t = T e. Its error is ⟨e, y⟩ / ⟨e, e⟩ for the
        product ⟨e, y⟩ = tᵀW T y + a (Γc)ᵀ Γ coef, which is stationary in both c and coef.
        """
        design, y, maps = self.residuals.design, self.residuals.y, self.residuals.design.maps()
        (n, p), weights, penalty = design.shape, design.weights, design.problem.penalty
        # Leverages sum to at most p + 1.
        at = lax.top_k(-self.room, min(n, int((p + 1) / (1 - LEAST_ROOM))))[1]
        own = jnp.arange(n, dtype=at.dtype)[:, None] == at[None]
        shares, rows = lax.stop_gradient(weigh(weights, self.left)[at].T), design.rows
        if design.problem.centres:
            rows = self.given - lax.stop_gradient(self.given[self.typical])[None]
        d = own.astype(y.dtype) - matmul(rows, matmul(maps.right, shares))
        d = without_mean(design, without_mean(design, d))
        along, strain = matmul(maps.weighted.T, d), matmul(maps.penalty, shares)
        coef = design.pencil(maps, a).between(penalty.apply(maps.right), design.project(y))

        @jax.checkpoint
        def anew(one: tuple[Array, ...]) -> Array:
            a, errors, residuals, coef = one
            step = design.pencil(maps, a.reshape(1, 1, 1)).solve(along - a * strain)[0]
            t, c = d - matmul(maps.left, step), penalty.apply(matmul(maps.right, shares + step))
            size = ((weigh(weights, t) * t).sum(0) + a * (c * c).sum(0))[None]
            product = matmul(residuals, weigh(weights, t)) + a * matmul(coef, c)
            wanted = (self.room[at] < LEAST_ROOM)[None] & ((a > 0) | (self.diagonal[:, at] > 0))
            wanted &= size > smallest_safe_square(size) ** 0.5
            return jnp.where(wanted, product / jnp.where(wanted, size, 1), errors)

        by_penalty = (
            x.mT.reshape(a.size, -1, x.shape[1]) for x in (errors[:, at], residuals, coef)
        )
        found = lax.map(anew, (a.ravel(), *by_penalty)).reshape(len(a), -1, len(at)).mT
        return errors.at[:, at].set(found, unique_indices=True)

"""Each row's residual from the fit without it, (T y)ᵢ / Tᵢᵢ, and its derivatives."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import fall_back
from jaxridge._data.penalty import Penalty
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


class _Fitted(NamedTuple):
    targets: Array
    residuals: Array
    coef: Array


def _plain_product(
    u: _Fitted, v: _Fitted, rows: Array, weights: Array | None, a: Array, penalty: Penalty
) -> Array:
    """⟨u, v⟩ = uᵀW T v for each pair of targets, as the bilinear form of the ridge objective."""
    strains = matmul(penalty.apply(u.coef).T, penalty.apply(v.coef))
    return matmul(u.residuals.T, weigh(weights, v.residuals)) + a * strains


_product = jax.custom_jvp(_plain_product)


@_product.defjvp
def _product_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """It is stationary in both fits, whose own changes would add nothing but rounding."""
    held = (
        _Fitted(
            change.targets, change.targets - matmul(tangents[2], fit.coef), jnp.zeros_like(fit.coef)
        )
        for fit, change in zip(primals[:2], tangents, strict=False)
    )
    return _product(*primals), jax.jvp(_plain_product, primals, (*held, *tangents[2:]))[1]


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
        """As ⟨y, e⟩ / ⟨e, e⟩ for a row's unit vector e, whose derivatives cancel nothing."""
        design, y, maps = self.residuals.design, self.residuals.y, self.residuals.design.maps()
        (n, p), weights = design.shape, design.weights
        # Leverages sum to at most p + 1.
        at = lax.top_k(-self.room, min(n, int((p + 1) / (1 - LEAST_ROOM))))[1]
        own = jax.nn.one_hot(at, n, dtype=y.dtype, axis=0)
        shares, rows = lax.stop_gradient(weigh(weights, self.left)[at].T), design.rows
        if design.problem.centres:
            rows = self.given - lax.stop_gradient(self.given[self.typical])[None]
        d = own - matmul(rows, matmul(maps.right, shares))
        d = without_mean(design, without_mean(design, d))
        along, strain = matmul(maps.weighted.T, d), matmul(maps.penalty, shares)
        coef = design.pencil(maps, a).between(maps.right, design.project(y))

        @jax.checkpoint
        def anew(one: tuple[Array, ...]) -> Array:
            a, errors, *fitted = one
            step = design.pencil(maps, a.reshape(1, 1, 1)).solve(along - a * strain)[0]
            unit = _Fitted(own, d - matmul(maps.left, step), matmul(maps.right, shares + step))
            given = rows, weights, a, design.problem.penalty
            size = jnp.diagonal(_product(unit, unit, *given))[None]
            product = _product(_Fitted._make(x.T for x in fitted), unit, *given)
            wanted = (self.room[at] < LEAST_ROOM)[None] & ((a > 0) | (self.diagonal[:, at] > 0))
            wanted &= size > smallest_safe_square(size) ** 0.5
            return jnp.where(wanted, product / jnp.where(wanted, size, 1), errors)

        parts = errors[:, at], jnp.broadcast_to(y, residuals.shape), residuals, coef
        by_penalty = (x.mT.reshape(a.size, -1, x.shape[1]) for x in parts)
        found = lax.map(anew, (a.ravel(), *by_penalty)).reshape(len(a), -1, len(at)).mT
        return errors.at[:, at].set(found, unique_indices=True)

"""Ridge regression on a population with second moments Σ, for any penalty κ."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._data.absent import harmless
from jaxridge._data.diagonal import DiagonalRoot
from jaxridge._data.moments import MomentArrays
from jaxridge._data.penalty import Penalty
from jaxridge._data.problem import Problem
from jaxridge._data.root import Root
from jaxridge._data.rows import Rows
from jaxridge._linalg.arrays import epsilon
from jaxridge._linalg.autodiff import derivative_only, graft
from jaxridge._linalg.pencil import trace, trace_of_sandwich
from jaxridge._linalg.products import matmul
from jaxridge._solvers.choose import regress
from jaxridge._solvers.design import Design, Maps


class PopulationRidge(Protocol):
    """With R = (Σ + κΓᵀΓ)⁻¹ and Z = RΣ. Every κ is `(L, 1, 1)`, or in `coef` also `(L, 1, q)`."""

    def rank(self) -> Array:
        """Of Σ."""

    def coef(self, kappa: Array) -> Array:
        """`(L, p, q)`."""

    def traces(self, kappa: Array) -> tuple[Array, Array]:
        """rank − tr Z and tr Z − tr Z², `(L,)` each, without cancellation."""

    def spread(self, kappa: Array, test: Root, point: Array) -> Array:
        """tr(RΣR C), `(L,)`, where C is the second moment of `test` plus that of one `point`."""


class _Factored(NamedTuple):
    design: Design
    along: Array

    def rank(self) -> Array:
        return lax.stop_gradient(self.design.basis.alive.sum())

    def coef(self, kappa: Array) -> Array:
        design, a = self.design.at(kappa)
        maps = design.maps()
        return design.pencil(maps, a).between(maps.right, self.along)

    def _sandwich(self, kappa: Array, outer: Callable[[Design, Maps], Array]) -> Array:
        design, a = self.design.at(kappa)
        maps, weights = design.maps(), design.weights
        # Σ is the covariance of XᵀWε for noise of variance 1/w.
        noise = None if weights is None else 1 / jnp.where(weights > 0, weights, jnp.inf)
        inner = design.noise_gram(maps, noise) if design.problem.dual else maps.gram
        return trace_of_sandwich(design.pencil(maps, a), inner, outer(design, maps), True)

    def traces(self, kappa: Array) -> tuple[Array, Array]:
        design, a = self.design.at(kappa)
        maps, basis = design.maps(), design.basis
        pencil = design.pencil(maps, a)
        kept = pencil.diagonal[..., 0] * basis.alive[None]
        lost = jnp.minimum(a[:, 0] * basis.inverse_squares[None], 1 / epsilon(a) ** 2)
        lost = basis.alive[None] * lost / (1 + lost)
        first, second = trace(pencil, maps.gram), self._sandwich(kappa, type(design).left_gram)
        return graft(lost.sum(1), -first), graft((kept * lost).sum(1), first - second)

    def spread(self, kappa: Array, test: Root, point: Array) -> Array:
        def second_moment(_: Design, maps: Maps) -> Array:
            along = matmul(point, maps.right)
            return test.in_basis(maps.right).xx() + along[:, None] * along[None]

        return self._sandwich(kappa, second_moment)


class _Diagonal(NamedTuple):
    """Σ = diag(v) + μμᵀ. With D = v + κΓ² and u = μ/D, R = diag(1/D) − uuᵀ/(1 + μᵀu)."""

    root: Root
    mean_x: Array
    mean_y: Array
    penalty: Penalty

    def _parts(self, kappa: Array) -> tuple[Array, Array, Array, Array]:
        """κΓ², 1/D and u, `(L, p, ·)` each, and 1/(1 + μᵀu)."""
        squares = self.penalty.apply(self.penalty.apply(jnp.ones_like(self.mean_x)))[None, :, None]
        D, mean = (
            self.root.xx_diagonal()[None, :, None] + kappa * squares,
            self.mean_x[None, :, None],
        )
        # The limit from above, in which constant columns share the mean of y.
        constant = jnp.where(D == 0, mean**2 / jnp.maximum(squares, epsilon(D)), 0).sum(1)[:, None]
        least = epsilon(D) ** 2 * constant * jnp.maximum(squares, epsilon(D))
        D = jnp.where(D == 0, lax.stop_gradient(jnp.where(mean == 0, jnp.inf, least)), D)
        u = mean / D
        return kappa * squares, 1 / D, u, 1 / (1 + (mean * u).sum(1, keepdims=True))

    def rank(self) -> Array:
        varies = self.root.x != 0
        return (varies.sum() + (~varies & (self.mean_x != 0)).any().astype(int)).astype(
            self.root.x.dtype
        )

    def coef(self, kappa: Array) -> Array:
        _, reciprocal, u, share = self._parts(kappa)
        slopes = reciprocal * self.root.xy()[None]
        missed = self.mean_y[None, None] - (self.mean_x[None, :, None] * slopes).sum(1)[:, None]
        return slopes + u * share * missed

    def traces(self, kappa: Array) -> tuple[Array, Array]:
        strength, reciprocal, u, share = self._parts(kappa)
        varies, lost = (self.root.x != 0)[None, :, None], strength * reciprocal
        kept = self.root.xx_diagonal()[None, :, None] * reciprocal
        # Z is similar to diag(kept) + wwᵀ.
        w2 = (
            jnp.where(
                strength == 0,
                jnp.where(varies, 0, self.mean_x[None, :, None] * u),
                strength * u * u,
            )
            * share
        )
        added, constant = w2.sum((1, 2)), self.rank() - varies.sum().astype(u.dtype)
        missing = jnp.where(varies, lost, kept - lax.stop_gradient(kept)).sum((1, 2))
        return missing + constant - added, (kept * (lost - 2 * w2)).sum((1, 2)) + added - added**2

    def spread(self, kappa: Array, test: Root, point: Array) -> Array:
        _, reciprocal, u, share = (x[..., 0] for x in self._parts(kappa))
        v = self.root.xx_diagonal()[None]
        # RΣR = diag(v/D²) − g uᵀ − u gᵀ + c uuᵀ
        g, c = share * v * reciprocal * u, share**2 * (1 + (v * u * u).sum(1, keepdims=True))
        pulled = test.xx_times(u[..., None])[..., 0] + point[None] * matmul(u, point)[:, None]
        diagonal = v * reciprocal * ((test.xx_diagonal() + point**2)[None] * reciprocal)
        return (diagonal + (c * u - 2 * g) * pulled).sum(1)


def training_design(
    moments: MomentArrays, intercept: str, penalty: Penalty
) -> tuple[Design, Array, Array, Array]:
    """The design that these moments stand for, its UᵀWy, and the centres it subtracts."""
    root, centres = moments.root.dense(), (moments.centre_x, moments.centre_y)
    if root.mass is not None:
        x, y = harmless(root.x, root.mass), harmless(root.y, root.mass)
        problem = Problem(Rows(x, centres[0]), root.mass, penalty, intercept)
        regression = regress(problem, Rows(y, centres[1]))
        return regression.design, regression.along(), regression.design.centre, regression.centre_y
    if intercept == "none":
        centres = jnp.zeros_like(centres[0]), jnp.zeros_like(centres[1])
        root = moments.about(*centres)
    regression = regress(Problem(Rows(root.x), None, penalty, "none"), Rows(root.y))
    # A design's n is its number of rows, and that of moments is 1.
    design = regression.design
    design = replace(design, total=design.total / len(root.x), tangent=root.tangent_xx)
    assert root.tangent_xy is not None
    moved = derivative_only(matmul(design.maps().right.T, root.tangent_xy))
    return design, regression.along() + moved, *centres


def population_ridge(
    moments: MomentArrays, intercept: str, penalty: Penalty
) -> tuple[PopulationRidge, Array, Array]:
    """Also the centres that it subtracts."""
    if not (isinstance(moments.root, DiagonalRoot) and penalty.is_diagonal):
        design, along, centre_x, centre_y = training_design(moments, intercept, penalty)
        return _Factored(design, along), centre_x, centre_y
    raw, centres = int(intercept == "none"), (moments.centre_x, moments.centre_y)
    ridge = _Diagonal(moments.root, raw * centres[0].sum(0), raw * centres[1].sum(0), penalty)
    return ridge, (1 - raw) * centres[0], (1 - raw) * centres[1]

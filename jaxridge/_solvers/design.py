"""The interface of a factorisation: a frozen basis, with the derivatives of the data grafted on."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.checks import poison
from jaxridge._core.pytrees import pytree
from jaxridge._core.types import PyTree, Shape
from jaxridge._data.penalty import Penalty
from jaxridge._data.problem import Problem
from jaxridge._linalg.arrays import epsilon, power_of_two, times_square, weigh
from jaxridge._linalg.autodiff import graft
from jaxridge._linalg.cholesky import worth_a_gram_matrix
from jaxridge._linalg.pencil import Pencil, diagonal_of
from jaxridge._linalg.products import apply, matmul
from jaxridge._solvers.basis import Basis, Projection


class Maps(NamedTuple):
    """The matrices of a `Basis`, and the problem in that basis, all differentiable."""

    right: Array  # (p, k)
    left: Array  # (n, k): U
    weighted: Array  # (n, k): WU
    gram: Array  # (k, k): UᵀWU
    penalty: Array  # (k, k): rightᵀ ΓᵀΓ right


@pytree
class Design:
    """A design factored by `factor`. Pass it in place of `X`; it is a pytree.

    >>> ridge.factor(X)
    Design(n=20, p=5, intercept='fit', float32)
    """

    # Its X holds the centred rows, with their centre as the origin.
    problem: Problem
    basis: Basis
    # The n of nλ; NaN marks a design made from bad values.
    total: Array
    # The number of the `Route` that gave the basis.
    route: Array
    # Zero, with derivatives that the rows do not carry. Each side says which.
    tangent: Array | None = None

    def __repr__(self) -> str:
        *_, n, p = self.problem.shape
        return f"Design(n={n}, p={p}, intercept={self.problem.intercept!r}, {self.problem.dtype})"

    def checked_inputs(self) -> dict[str, PyTree]:
        return {"X": self.total}

    @property
    def shape(self) -> Shape:
        """That of the `X` that was factored.

        >>> ridge.factor(X).shape
        (20, 5)
        """
        return self.problem.shape

    @property
    def intercept(self) -> str:
        """The convention that it was factored under.

        >>> ridge.factor(X, intercept="none").intercept
        'none'
        """
        return self.problem.intercept

    @property
    def rows(self) -> Array:
        return self.problem.X.values

    @property
    def centre(self) -> Array:
        assert self.problem.X.origin is not None
        return self.problem.X.origin

    @property
    def weights(self) -> Array | None:
        return self.problem.weights

    def shares(self) -> Array:
        """Each row's share of the mean that is subtracted, `(n,)`."""
        ones = jnp.ones(len(self.rows), self.rows.dtype)
        return weigh(self.weights, ones) * (int(self.problem.centres) / self.total)

    def at(self, lam: Array, count: Array | int | None = None) -> tuple[Self, Array]:
        """The same problem with Γ in the units of X, and its a = `count`·λ, by default nλ.

        Neither a nor 1/S² then leaves the range of the type. The identity becomes a Γ of shape
        `(1,)`, so this design is for its own methods and not for a result to hand out.
        """
        roots, penalty = self.basis.inverse_values, self.problem.penalty
        least = jnp.where(roots > 0, roots, roots.max()).min()
        scale = power_of_two(jnp.sqrt(least) * jnp.sqrt(roots.max()))
        gamma = (jnp.ones(1, lam.dtype) if penalty.gamma is None else penalty.gamma) / scale
        design = replace(
            self._with_tangent_over(scale),
            problem=replace(self.problem, penalty=replace(penalty, gamma=gamma)),
            basis=self.basis._replace(inverse_values=roots / scale),
        )
        return design, (self.total if count is None else count) * times_square(lam, scale)

    def pencil(self, maps: Maps, a: Array) -> Pencil:
        """It solves with `gram + a·penalty`, and holds every derivative rule of a solve."""
        alive, squares = self.basis.alive[None, :, None], self.basis.inverse_squares[None, :, None]
        diagonal = lax.stop_gradient(alive + a * squares)
        # λ = 0 is the limit from above, which leaves null directions out.
        diagonal = jnp.where(diagonal < epsilon(a) ** 2, 0, 1 / diagonal)
        return Pencil(maps.gram, maps.penalty, a, diagonal)

    def resolve(self, a: Array, B: Array) -> Array:
        """(XᵀWX + aΓᵀΓ)⁻¹ B as `(L, p, c)`; NaN where that matrix is singular."""
        maps = self.maps()
        inside = self.pencil(maps, a).between(maps.right, matmul(maps.right.T, B))
        return poison(self._resolved(maps, a, B, inside), ~self.is_singular(a))

    # A side overrides these where it does better, or must do more.

    def project(self, y: Array) -> Array:
        """UᵀWy, `(k, q)`."""
        return matmul(self.maps().weighted.T, y)

    def seen(self, coordinates: Array) -> Array:
        """New rows times `right`, without what rounding alone put into null directions."""
        return coordinates

    def slimmed(self) -> Self:
        """Without what can be computed again, for a result that seldom needs it."""
        return self

    def noise_gram(self, maps: Maps, noise: Array | None) -> Array:
        """The covariance of UᵀWy, for independent noise of these variances, or of 1."""
        return matmul(maps.weighted.T, weigh(noise, maps.weighted))

    def resolvent_form(self, a: Array, x: Array) -> Array:
        """xᵀ(XᵀWX + aΓᵀΓ)⁻¹x for each of the m rows of x, as a sum of squares `(L, m)`."""
        maps = self.maps()
        left = matmul(x, maps.right)
        return diagonal_of(self.pencil(maps, a), left, left)

    def _resolved(self, maps: Maps, a: Array, B: Array, inside: Array) -> Array:
        """`resolve`, given its part `inside` the basis."""
        return inside

    def _with_tangent_over(self, scale: Array) -> Self:
        """For a Γ that is divided by `scale`."""
        return self

    # Each side must say these. They are read for their derivatives, unless they say otherwise.

    def maps(self) -> Maps:
        """Values and derivatives."""
        raise NotImplementedError

    def left_gram(self, maps: Maps) -> Array:
        """leftᵀ W left, with its value."""
        raise NotImplementedError

    # The dual side leaves a factor a out of these two, so that scores can cancel it at λ = 0.

    def residuals(self, a: Array, y: Array, along: Array, value: Array) -> Array:
        """`(L, n, q)`, for centred targets, given the values of their projection and of this."""
        raise NotImplementedError

    def residual_diagonal(self, a: Array) -> Array:
        """1 − leverage, `(L, n, 1 or q)`."""
        raise NotImplementedError

    def prior_logdet(self, penalty: Penalty) -> Array:
        """Zero, with the derivatives of what the pencil's log determinant holds of log |ΓᵀΓ|."""
        raise NotImplementedError

    def is_singular(self, a: Array) -> Array:
        """Whether XᵀWX + aΓᵀΓ is, for each `a`."""
        raise NotImplementedError

    def resolvent_diagonal(self, a: Array, units: Array, penalty: Array) -> Array:
        """The value `(L, p)` for columns over `units`, given the diagonal of aΓᵀΓ for those."""
        raise NotImplementedError


class Regression(NamedTuple):
    """A design and its targets."""

    design: Design
    y: Array  # (n, q), centred
    centre_y: Array
    # Frozen values that came with the basis, which save going back to the rows.
    projection: Projection | None

    def along(self) -> Array:
        """UᵀWy, `(k, q)`."""
        along = self.design.project(self.y)
        return along if self.projection is None else graft(self.projection.y, along)

    def loadings(self) -> Array:
        """UᵀWX, `(k, p)`."""
        loadings = self.design.project(self.design.rows)
        return loadings if self.projection is None else graft(self.projection.x, loadings)

    def at(self, lam: Array, count: Array | int | None = None) -> tuple["Regression", Array]:
        """See `Design.at`."""
        design, a = self.design.at(lam, count)
        return self._replace(design=design), a

    def coefficients(self, a: Array) -> Array:
        """`(L, p, q)`."""
        design, along, maps = self.design, self.along(), self.design.maps()
        pencil = design.pencil(maps, a)
        coef = pencil.between(maps.right, along)
        if design.problem.dual or worth_a_gram_matrix(design.shape):
            return coef
        # On small designs a step of refinement is free, and an intercept may need its last digit.
        descent = apply(maps.weighted.T, self.y[None] - apply(design.rows, coef))
        shrinkage = a * (design.basis.inverse_squares[None, :, None] * pencil.diagonal)
        step = pencil.diagonal * descent - shrinkage * pencil.solve(along)
        return graft(coef + apply(maps.right, step), coef)

    def seen_coefficients(self, a: Array) -> Array | None:
        """For a kernel, their part outside its null space."""
        design = self.design
        if not design.problem.is_kernel:
            return None
        maps = design.maps()
        return design.pencil(maps, a).between(design.seen(maps.right), self.along())

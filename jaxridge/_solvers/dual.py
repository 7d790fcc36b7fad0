"""The dual factorisation: one direction for each row, less the constant one that centring removes.

    coef = Γ⁻²XᵀW α,    α = (K W + a)⁻¹ y,    K = XΓ⁻²Xᵀ.

Unlike a form in √W, this is smooth where a weight is zero.
"""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.fallbacks import Attempt
from jaxridge._core.pytrees import pytree
from jaxridge._data.penalty import Penalty
from jaxridge._data.rows import weighted_mean, with_constant, without_constant
from jaxridge._data.stream import Stream, row_products
from jaxridge._linalg.arrays import sqrt_or_none, times_square, weigh
from jaxridge._linalg.autodiff import graft
from jaxridge._linalg.pencil import Pencil, diagonal_of, logdet_change
from jaxridge._linalg.products import apply, gram, matmul
from jaxridge._linalg.svd import eigen_of_gram
from jaxridge._solvers.basis import Basis, Decompose, Factored, plain_basis
from jaxridge._solvers.design import Design, Maps
from jaxridge._solvers.loose import Columns


def dual_from_rows(
    decompose: Decompose, centres: bool, eps: float, stream: Stream, penalty: Penalty
) -> tuple[Factored, Array]:
    """Also whether to trust it."""
    rows, weights = stream.x.whole(), stream.weights
    Z = weigh(sqrt_or_none(weights), rows)
    basis, trusted = decompose(without_constant(Z, weights) if centres else Z, penalty, eps)
    # What free columns leave undetermined lies outside a dual basis.
    basis = basis._replace(
        right=basis.right * basis.alive[None], undetermined=jnp.zeros_like(basis.undetermined)
    )
    return (back_to_rows(basis, rows, weights, centres), None), trusted


def reduced_kernel(K: Array, weights: Array | None, centres: bool) -> Array:
    """That of the rows times √weight, `without_constant` if they are to be centred."""
    for _ in range(2):
        K = weigh(sqrt_or_none(weights), K)
        K = (without_constant(K, weights) if centres else K).T
    return (K + K.T) / 2


def dual_coefficients(basis: Basis, weights: Array | None, centres: bool) -> Array:
    """Wα for each direction of a basis whose `left` holds eigenvectors of a `reduced_kernel`."""
    assert basis.left is not None
    alpha = basis.left * basis.inverse_values[None] * basis.inverse_values[None]
    return weigh(sqrt_or_none(weights), with_constant(alpha, weights) if centres else alpha)


def dual_from_sums(stream: Stream, penalty: Penalty, centres: bool) -> Attempt[Factored]:
    """From one pass over the columns. `right` is dead code unless coefficients need it."""
    (diagonal, divides), weights = penalty.divisor(), stream.weights
    K = reduced_kernel(row_products(stream.x, diagonal), weights, centres)
    found = eigen_of_gram(K, stream.x.values.shape)

    def finish() -> Factored:
        rows = stream.x.whole()
        basis = plain_basis(found.vectors, found.values, found.vectors, found.rounding, None)
        right = matmul((dual_coefficients(basis, weights, centres) * basis.alive[None]).T, rows).T
        right = right if diagonal is None else times_square(right, 1 / diagonal[:, None])
        return back_to_rows(basis._replace(right=right), rows, weights, centres), None

    return found.accurate & divides, finish


def back_to_rows(basis: Basis, rows: Array, weights: Array | None, centres: bool) -> Basis:
    """Undo the square roots of the weights, and `without_constant`."""
    assert basis.left is not None
    left = with_constant(basis.left, weights) if centres else basis.left
    if weights is None:
        return basis._replace(left=left, weighted=left)
    # If absent rows are all that is null, clear the rounding that derivatives would divide by λ.
    absent, null = weights == 0, basis.alive == 0
    left = jnp.where((absent.sum() == null.sum()) & (absent[:, None] != null[None]), 0, left)
    # Rows of weight zero are predicted but not fitted, which shears the basis.
    scale = jnp.where(absent, 1, jnp.sqrt(weights))
    shear = jnp.where(absent[:, None] & ~null[None], matmul(rows, basis.right), 0)
    weighted = weigh(scale, left - matmul(left, matmul(shear.T, left)))
    return basis._replace(left=weigh(1 / scale, left) + shear, weighted=weighted)


@pytree
class DualDesign(Design):
    """Its `tangent` is what loose columns add to the `multipliers`."""

    @property
    def columns(self) -> Columns | None:
        """None unless some could be loose."""
        gamma = self.problem.penalty.gamma
        if gamma is None or len(gamma) == 1:
            return None
        return Columns(self.rows, self.weights, gamma, self.basis)

    def multipliers(self) -> Array:
        """The α of each direction, `(n, k)`. Residuals are aα, which cancels nothing."""
        basis = lax.stop_gradient(self.basis)
        assert basis.left is not None
        alpha = basis.left * basis.inverse_squares[None]
        if self.tangent is not None:
            alpha += self.tangent
        if self.weights is not None and self.problem.centres:
            alpha -= weighted_mean(alpha, self.weights)[None]
        return alpha

    def _coefficients_of(self, weighted_alpha: Array) -> Array:
        return self._over_penalty(matmul(self.rows.T, weighted_alpha))

    def maps(self) -> Maps:
        basis, weights, alpha = lax.stop_gradient(self.basis), self.weights, self.multipliers()
        assert basis.left is not None and basis.weighted is not None
        weighted = basis.weighted
        if weights is not None and self.problem.centres:
            weighted -= (weights / weights.sum())[:, None] * weighted.sum(0)[None]
        right = graft(basis.right, self._coefficients_of(weigh(weights, alpha)))
        left = graft(basis.left * basis.alive[None], matmul(self.rows, right))
        if not self.problem.penalty.divides:
            # As in a primal basis, so that the pencil's determinant holds their Gram matrix's.
            free = (basis.inverse_squares == 0)[None]
            weighted = graft(weighted, jnp.where(free, weigh(weights, left), weighted))
        data = graft(jnp.diag(basis.alive), matmul(weighted.T, left))
        penalty = graft(jnp.diag(basis.inverse_squares), matmul(weighted.T, alpha))
        return Maps(right, left, weighted, data, penalty)

    def coefficients_from_rows(self, a: Array, y: Array) -> Array:
        """`(L, p, q)` without `right`, which loses the digits that a Gram matrix does."""
        x = self.pencil(self.maps(), a).solve(self.basis.alive[:, None] * self.project(y))
        return jax.vmap(self._coefficients_of)(apply(weigh(self.weights, self.multipliers()), x))

    def noise_gram(self, maps: Maps, noise: Array | None) -> Array:
        if noise is None and self.weights is None:
            return graft(jnp.eye(len(maps.gram), dtype=maps.gram.dtype), gram(maps.weighted))
        return super().noise_gram(maps, noise)

    def left_gram(self, maps: Maps) -> Array:
        product = matmul(maps.left.T, weigh(self.weights, maps.left))
        return graft(jnp.diag(self.basis.alive), product)

    def residuals(self, a: Array, y: Array, along: Array, value: Array) -> Array:
        return apply(self.multipliers(), self.pencil(self.maps(), a).solve(self.project(y)))

    def residual_diagonal(self, a: Array) -> Array:
        maps = self.maps()
        return self.pencil(maps, a).for_each(diagonal_of, self.multipliers(), maps.weighted)

    def prior_logdet(self, penalty: Penalty) -> Array:
        maps, diagonal = self.maps(), 1 / self.basis.inverse_squares[None, :, None]
        flat = Pencil(0 * maps.gram, maps.penalty, jnp.ones_like(diagonal[:, :1]), diagonal)
        return logdet_change(flat)[0]

    def is_singular(self, a: Array) -> Array:
        penalty = self.problem.penalty
        if penalty.divides:
            return a == 0
        return (a == 0) | (jnp.sum(penalty.gamma == 0) > (self.basis.inverse_values == 0).sum())

    def resolvent_form(self, a: Array, x: Array) -> Array:
        maps = self.maps()
        pencil, left = self.pencil(maps, a), matmul(x, maps.right)
        soft, fitted, along = self._smooth_solution(maps, x.T)
        smooth = ((x.T * soft).sum(0)[None] - diagonal_of(pencil, left, fitted.T)) / a[:, 0]
        if along is not None:
            smooth -= diagonal_of(pencil, left, along.T)
        outside = jnp.multiply(*self._outside(x.T)).sum(0)[None]
        return graft(super().resolvent_form(a, x) + outside / a[:, 0], smooth)

    def resolvent_diagonal(self, a: Array, units: Array, penalty: Array) -> Array:
        maps = self.maps()
        kept = diagonal_of(self.pencil(maps, a), maps.right, matmul(self.rows.T, maps.weighted))
        diagonal = (1 - kept) / jnp.where(penalty == 0, 1, penalty)
        if self.columns is None:
            return diagonal
        # That difference cancels in loose columns.
        loosest = lax.top_k(-self.columns.unseen(), len(maps.gram))[1]
        axes = jax.nn.one_hot(loosest, len(units), dtype=a.dtype) * units[None]
        return diagonal.at[:, loosest].set(self.resolvent_form(a, axes))

    def _resolved(self, maps: Maps, a: Array, B: Array, inside: Array) -> Array:
        soft, fitted, along = self._smooth_solution(maps, B)
        outside, fitted = self._outside(B)[1], fitted[None]
        if along is not None:
            fitted += a * along[None]
            outside -= matmul(self.basis.right, matmul(self._loadings().T, outside))
        smooth = (soft[None] - apply(maps.right, self.pencil(maps, a).solve(fitted))) / a
        return graft(inside + outside[None] / a, smooth)

    def _with_tangent_over(self, scale: Array) -> Self:
        return self if self.tangent is None else replace(self, tangent=self.tangent / scale / scale)

    def _over_penalty(self, B: Array, finely: bool = False) -> Array:
        """Γ⁻²B, without loose columns or, `finely`, those free to rounding."""
        columns, gamma = self.columns, self.problem.penalty.gamma
        if columns is not None:
            without = columns.unseen() < self.basis.rounding if finely else columns.loose()
            return times_square(B, columns.reciprocals(without)[:, None])
        return B if gamma is None else times_square(B, 1 / gamma[:, None])

    def _loadings(self) -> Array:
        """XᵀWU, frozen. Where penalised, Γ²·right gives all its digits."""
        basis, penalty = self.basis, self.problem.penalty
        loadings = penalty.apply(penalty.apply(basis.right) / basis.inverse_squares[None])
        if penalty.divides:
            return loadings
        assert basis.left is not None
        free = matmul(self.rows.T, weigh(self.weights, basis.left))
        return jnp.where((basis.inverse_squares == 0)[None], free, loadings)

    def _outside(self, B: Array) -> tuple[Array, Array]:
        """The part of B that only the penalty acts on, and Γ⁻² times that part."""
        right, loadings = self.basis.right, self._loadings()
        for _ in range(2):
            B -= matmul(loadings, matmul(right.T, B))
        return B, self._over_penalty(B, finely=True)

    def _smooth_solution(self, maps: Maps, B: Array) -> tuple[Array, Array, Array | None]:
        """A u with Γ²u − XᵀWα = B, then UᵀWXu and UᵀWα. Only loose columns need α."""
        columns, along = self.columns, None
        if columns is not None:
            multipliers = -columns.multipliers(B)
            B += matmul(self.rows.T, weigh(self.weights, multipliers))
            along = matmul(maps.weighted.T, multipliers)
        soft = self._over_penalty(B)
        return soft, matmul(maps.weighted.T, matmul(self.rows, soft)), along

"""The primal factorisation: p directions that span the coefficients."""

from dataclasses import replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.fallbacks import Attempt
from jaxridge._core.pytrees import pytree
from jaxridge._data.penalty import Penalty
from jaxridge._data.problem import Problem
from jaxridge._data.rows import LazyRows, Rows, weighted_mean
from jaxridge._data.stream import Stream
from jaxridge._linalg import lapack
from jaxridge._linalg.arrays import epsilon, pad_to, sqrt_or_none, weigh
from jaxridge._linalg.autodiff import derivative_only, graft
from jaxridge._linalg.cholesky import worth_a_gram_matrix
from jaxridge._linalg.double import in_double
from jaxridge._linalg.folding import stored
from jaxridge._linalg.pencil import diagonal_of
from jaxridge._linalg.products import apply, gram, matmul
from jaxridge._linalg.svd import by_reflections, eigen_of_gram, smallest_safe_square
from jaxridge._solvers.basis import (
    Basis,
    Decompose,
    Factored,
    Projection,
    plain_basis,
    split_targets,
    svd_basis,
)
from jaxridge._solvers.design import Design, Maps


def primal_from_rows(
    decompose: Decompose, centres: bool, eps: float, stream: Stream, penalty: Penalty
) -> tuple[Factored, Array]:
    """Also whether to trust it."""
    x, y, weights = stream.x.whole(), stream.y.whole(), stream.weights
    if centres and epsilon(x) < eps:
        x, y = (rows - weighted_mean(rows, weights)[None] for rows in (x, y))
    basis, trusted = decompose(pad_to(weigh(sqrt_or_none(weights), x), x.shape[1]), penalty, eps)
    assert basis.left is not None
    left = basis.left[: len(x)] * basis.alive[None]
    if weights is not None:
        left = jnp.where((weights > 0)[:, None], weigh(weights**-0.5, left), matmul(x, basis.right))
    weighted = weigh(weights, left)
    along, outside = split_targets(left, weighted, y)
    projection = Projection(along, matmul(weighted.T, x), weigh(weights, outside**2).sum(0))
    return (basis._replace(left=left), projection), trusted


def primal_from_sums(stream: Stream, penalty: Penalty) -> Attempt[Factored]:
    """From one pass over the rows. U is dead code unless single rows or derivatives need it."""
    products = stream.cross_products()
    diagonal, divides = (None, True) if penalty.divides is False else penalty.divisor()
    xx, trusted = products.xx, jnp.asarray(divides)
    if diagonal is not None:
        # A column may have underflowed before its Γ could scale it up.
        trusted &= ~((jnp.diagonal(xx) < smallest_safe_square(xx)) & (jnp.abs(diagonal) < 1)).any()
        xx = xx / diagonal[None] / diagonal[:, None]
    found = eigen_of_gram(xx, stream.x.values.shape)
    if penalty.divides is False:
        trusted &= found.values[-1] > 0

    def finish() -> Factored:
        basis = plain_basis(None, found.values, found.vectors, found.rounding, diagonal)
        if penalty.divides is False:
            basis = in_double(partial(_turned_to, epsilon(xx)), penalty, basis)
        right = basis.right * basis.alive[None]
        along = matmul(right.T, products.xy)
        rest = stream.residual_squares(products, matmul(right, along), found.condition, right)
        left = matmul(stream.x.whole(), right if stream.weights is None else basis.right)
        if stream.weights is not None:
            # Rows of weight zero may reach into directions that the others leave null.
            left = jnp.where((stream.weights > 0)[:, None] & (basis.alive == 0)[None], 0, left)
        return basis._replace(left=left), Projection(along, matmul(right.T, products.xx), rest)

    return trusted & found.accurate, finish


def _turned_to(eps: float, penalty: Penalty, basis: Basis) -> Basis:
    """Without null directions, any rotation keeps UᵀWU. One of them diagonalises any Γ too."""
    p = len(basis.right)
    svd = by_reflections(pad_to(penalty.apply(basis.right), p + 1).T, eps)
    right, free = matmul(basis.right, svd.left), svd.values == 0
    metric = gram(jnp.where(free[None], right, 0)) + jnp.diag(jnp.where(free, 0, 1 + 0 * right[0]))
    logdet = -2 * jnp.log(jnp.diagonal(lapack.cholesky(metric))).sum()
    return basis._replace(right=right, inverse_values=svd.values, free_logdet=logdet)


@pytree
class PrimalDesign(Design):
    """Its `tangent` is that of XᵀX."""

    @property
    def _is_long(self) -> bool:
        """Whether derivatives are cheaper through the rows than through U."""
        n, p = self.shape
        return n >= 3 * p and worth_a_gram_matrix((n, p))

    def maps(self) -> Maps:
        basis, rows, weights = lax.stop_gradient(self.basis), self.rows, self.weights
        right, left = basis.right, matmul(rows, basis.right)
        left = left if basis.left is None else graft(basis.left, left)
        weighted = weigh(weights, left)
        if self._is_long:
            data = gram(rows) if weights is None else matmul(rows.T, weigh(weights, rows))
            data = matmul(right.T, matmul(data, right))
        else:
            data = gram(left) if weights is None else matmul(weighted.T, left)
        if self.tangent is not None:
            data += matmul(right.T, matmul(self.tangent, right))
        penalty = graft(jnp.diag(basis.inverse_squares), gram(self.problem.penalty.apply(right)))
        return Maps(right, left, weighted, graft(jnp.diag(basis.alive), data), penalty)

    def project(self, y: Array) -> Array:
        along = super().project(y)
        if not self._is_long:
            return along
        sums = matmul(weigh(self.weights, y).T, self.rows).T
        return graft(along, matmul(self.maps().right.T, sums))

    def slimmed(self) -> Self:
        return replace(self, basis=self.basis._replace(left=None))

    def noise_gram(self, maps: Maps, noise: Array | None) -> Array:
        plain = noise is None and self.weights is None
        return maps.gram if plain else super().noise_gram(maps, noise)

    def left_gram(self, maps: Maps) -> Array:
        return maps.gram

    def residuals(self, a: Array, y: Array, along: Array, value: Array) -> Array:
        maps = self.maps()
        pencil = self.pencil(maps, a)

        def fitted(x: Array) -> Array:
            return apply(self.rows, apply(maps.right, x)) if self._is_long else apply(maps.left, x)

        x = pencil.solve(graft(along, self.project(y)))
        # Near interpolation this cancels. A step of refinement mends the derivative, provided
        # that all who read the difference see the same rounding.
        found = graft(value, stored(y[None] - fitted(x)))
        pull = apply(maps.right.T, apply(weigh(self.weights, self.rows).T, found))
        step = pencil.solve(derivative_only(pull - a * apply(maps.penalty, x)))
        return found - fitted(step) - derivative_only(apply(self.shares()[None], found))

    def residual_diagonal(self, a: Array) -> Array:
        maps = self.maps()
        leverage = self.pencil(maps, a).for_each(diagonal_of, maps.left, maps.weighted)
        return 1 - self.shares()[None, :, None] - leverage

    def prior_logdet(self, penalty: Penalty) -> Array:
        gamma = penalty.gamma
        if gamma is None:
            return jnp.zeros_like(self.total)
        if gamma.ndim == 1:
            return derivative_only(2 * jnp.log(jnp.where(gamma == 0, 1, jnp.abs(gamma))).sum())
        return _matrix_logdet(gamma)

    def is_singular(self, a: Array) -> Array:
        null_squares = jnp.where(self.basis.alive == 0, self.basis.inverse_squares, jnp.nan)
        return (a * jnp.nanmin(null_squares) < epsilon(a) ** 2) | (self.basis.undetermined > 0)

    def resolvent_diagonal(self, a: Array, units: Array, penalty: Array) -> Array:
        maps = self.maps()
        right = weigh(units, maps.right)
        return diagonal_of(self.pencil(maps, a), right, right)


def _logdet_slope(rows: Array) -> Array:
    """2 Γ⁺ᵀ. The pseudo-inverse is the least-squares fit to the identity."""
    if len(rows) < rows.shape[1]:
        return _logdet_slope(rows.T).T
    stream = Stream(LazyRows(rows), LazyRows(rows[:, :0]), None)
    route = partial(primal_from_rows, svd_basis, False, epsilon(rows))
    (basis, _), _ = in_double(route, stream, Penalty())
    problem = Problem(Rows(rows), None, Penalty(), "none")
    design = PrimalDesign(problem, basis, basis.alive[0], basis.alive[0])
    maps = design.maps()
    pencil = design.pencil(maps, jnp.zeros((1, 1, 1), rows.dtype))
    return 2 * pencil.between(maps.right, maps.weighted.T)[0].T


@jax.custom_jvp
def _matrix_logdet(gamma: Array) -> Array:
    """Zero, with the derivatives of log pdet ΓᵀΓ at constant rank."""
    return derivative_only((lax.stop_gradient(_logdet_slope(gamma)) * gamma).sum())


_matrix_logdet.defjvps(lambda change, _, gamma: (_logdet_slope(gamma) * change).sum())

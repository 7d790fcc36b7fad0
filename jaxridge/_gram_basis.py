"""The primal basis of `_basis` from one pass over the rows, where a Gram matrix is accurate.

Its n×k part is dead code unless a caller asks about single rows, or for derivatives in the data.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxridge._basis import Basis, penalty_gram, plain_basis, primal_basis
from jaxridge._branching import fall_back
from jaxridge._cholesky import cholesky, condition_limit, worth_a_gram_matrix
from jaxridge._linalg import matmul, weigh
from jaxridge._stream import CrossProducts, Stream
from jaxridge._svd import LEAST_WORK_FOR_EIGH, smallest_safe_square, spectrum

# From this many columns, a single λ is better served by a Cholesky factor than by eigenvectors.
_LEAST_COLUMNS_FOR_CHOLESKY = 48
# For this many, a second projection costs next to nothing and gains a digit in tiny residuals.
_FEW_TARGETS = 16


class Projection(NamedTuple):
    """The data in a basis."""

    y: Array  # (k, q): readᵀy
    x: Array  # (k, p): readᵀX
    rest: Array  # (q,): the weighted sum of squares of y − write readᵀy


def split_targets(write: Array, read: Array, y: Array, twice: bool = True) -> tuple[Array, Array]:
    """y as `write @ along + outside`. `twice` needs `write readᵀ` to be a projection."""
    along = matmul(read.T, y)
    outside = y - matmul(write, along)
    if not twice or y.shape[1] > _FEW_TARGETS:
        return along, outside
    missed = matmul(read.T, outside)
    return along + missed, outside - matmul(write, missed)


def residual_squares(
    stream: Stream,
    products: CrossProducts,
    coef: Array,
    condition: Array,
    missed: Callable[[Array], Array] | None = None,
) -> Array:
    """Each target's ‖y − x·coef‖², from the rows only if the products would cancel too far.

    For least squares, `missed` maps xᵀr to the coordinates of the part of r that x still fits.
    """
    estimate = products.yy - (coef * (2 * products.xy - matmul(products.xx, coef))).sum(0)

    def from_rows() -> Array:
        squares, slope = stream.misses(coef)
        return squares if missed is None else jnp.maximum(squares - (missed(slope) ** 2).sum(0), 0)

    cancelled = estimate * condition_limit(coef) < products.yy * condition
    return fall_back(cancelled.any(), from_rows, lambda: estimate)


def primal_projection(
    stream: Stream, tikhonov: Array | None, all_penalised: bool, a: Array | None
) -> tuple[Basis, Projection]:
    """Given a single penalty `a`, the basis may be diagonal for that one alone."""
    n, p = stream.x.values.shape

    def from_rows() -> tuple[Basis, Projection]:
        x = stream.x.whole()
        basis = primal_basis(x, stream.weights, tikhonov, all_penalised)
        assert basis.span is not None
        read = weigh(stream.weights, basis.span)
        along, outside = split_targets(basis.span, read, stream.y.whole())
        rest = weigh(stream.weights, outside**2).sum(0)
        return basis, Projection(along, matmul(read.T, x), rest)

    if a is not None and p >= _LEAST_COLUMNS_FOR_CHOLESKY:
        return _for_one_penalty(stream, tikhonov, a, from_rows)
    if all_penalised and worth_a_gram_matrix(n, p, LEAST_WORK_FOR_EIGH):
        return _for_all_penalties(stream, tikhonov, from_rows)
    return from_rows()


def _project(
    stream: Stream, products: CrossProducts, basis: Basis, condition: Array
) -> tuple[Basis, Projection]:
    right = basis.right * basis.alive[None]
    along = matmul(right.T, products.xy)
    missed = None if basis.gram is not None else lambda slope: matmul(right.T, slope)
    rest = residual_squares(stream, products, matmul(right, along), condition, missed)
    span = matmul(stream.x.whole(), right if stream.weights is None else basis.right)
    if stream.weights is not None:
        # Rows of weight zero may reach into directions that the others leave null.
        span = jnp.where((stream.weights > 0)[:, None] & (basis.alive == 0)[None], 0, span)
    return basis._replace(span=span), Projection(along, matmul(right.T, products.xx), rest)


def _for_all_penalties(
    stream: Stream, diagonal: Array | None, careful: Callable[[], tuple[Basis, Projection]]
) -> tuple[Basis, Projection]:
    products = stream.cross_products()
    xx, lost = products.xx, jnp.asarray(False)
    if diagonal is not None:
        # A column may have underflowed before its Γ could scale it up.
        lost = ((jnp.diagonal(xx) < smallest_safe_square(xx)) & (jnp.abs(diagonal) < 1)).any()
        xx = xx / diagonal[None] / diagonal[:, None]
    found = spectrum(xx, stream.x.values)

    def quick() -> tuple[Basis, Projection]:
        basis = plain_basis(None, found.values, found.vectors, found.rounding, diagonal)
        return _project(stream, products, basis, found.condition)

    return fall_back(lost | ~found.accurate, careful, quick)


def _for_one_penalty(
    stream: Stream,
    tikhonov: Array | None,
    a: Array,
    careful: Callable[[], tuple[Basis, Projection]],
) -> tuple[Basis, Projection]:
    products = stream.cross_products()
    xx, limit = products.xx, condition_limit(a)
    factor = cholesky(xx + a * penalty_gram(tikhonov, xx))

    def quick() -> tuple[Basis, Projection]:
        right = factor.inverse()
        # Variances multiply this by the inverse twice, so λ cannot make up for a coarse XᵀX.
        gram = fall_back(
            cholesky(xx).condition > limit,
            lambda: stream.without_targets().gram_along(right),
            lambda: matmul(matmul(right.T, xx), right),
        )
        ones, zero = jnp.ones(len(xx), xx.dtype), jnp.zeros((), xx.dtype)
        basis = Basis(right, None, None, ones, 0 * ones, zero, zero, zero, gram)
        return _project(stream, products, basis, factor.condition)

    def diagonal() -> tuple[Basis, Projection]:
        basis, projection = careful()
        return basis._replace(gram=jnp.diag(basis.alive)), projection

    return fall_back((factor.condition > limit) & ~jnp.isnan(a), diagonal, quick)

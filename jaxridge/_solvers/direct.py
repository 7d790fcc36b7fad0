"""Coefficients for a single λ from one Cholesky factor: the fastest fit, where it is accurate."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import any_in_batch
from jaxridge._core.fallbacks import Attempt
from jaxridge._data.penalty import Penalty
from jaxridge._data.problem import Problem
from jaxridge._data.rows import LazyRows, Rows, centred
from jaxridge._data.stream import CrossProducts, Stream, row_products
from jaxridge._linalg.arrays import (
    epsilon,
    sqrt_or_none,
    times_square,
    too_small_to_square,
    unit_of,
    weigh,
)
from jaxridge._linalg.autodiff import graft
from jaxridge._linalg.cholesky import Cholesky, cholesky, condition_limit
from jaxridge._linalg.products import matmul, outer

_ROWS_FOR_UNITS = 32
_MOST_KERNEL_ROUNDING = 4e-3

# The factor, and a function that gives the coefficients from it.
_Factored = tuple[Cholesky, Callable[[], Array]]


class NormalEquations(NamedTuple):
    """(XᵀWX + aΓᵀΓ) b = XᵀWy for the centred rows of `stream`, with Γ of about size 1."""

    problem: Problem
    stream: Stream
    a: Array

    @classmethod
    def of(cls, problem: Problem, stream: Stream, lam: Array, count: Array) -> Self:
        penalty = problem.penalty
        if penalty.gamma is not None:
            unit = unit_of(penalty.gamma)
            problem = replace(problem, penalty=replace(penalty, gamma=penalty.gamma / unit))
            lam = times_square(lam, unit)
        return cls(problem, stream, count * lam)

    def attempt(self, eps: float, products: CrossProducts | None = None) -> Attempt[Array]:
        """`(p, q)`, for data whose rounding is `eps`."""
        problem, x = self.problem, self.stream.x
        # A few rows tell whether the Gram matrix would underflow.
        few = x._replace(values=x.values[:: -(-len(x.values) // _ROWS_FOR_UNITS)]).whole()
        trusted = ~too_small_to_square(few)
        if problem.dual:
            diagonal, divides = problem.penalty.divisor()
            (factor, finish), trusted = self._dual(diagonal, eps), trusted & divides
        else:
            factor, finish = self._primal(products, eps)
        limit = _refinable(self.a)
        if problem.is_kernel:
            # It has no rows to refine against, and predictions magnify its own rounding.
            limit = min(10 * condition_limit(self.a), _MOST_KERNEL_ROUNDING / eps)
        return (trusted & (factor.condition <= limit)) | jnp.isnan(self.a), finish

    def solved(self, eps: float) -> tuple[Array | bool, Array]:
        trusted, finish = self.attempt(eps)
        return trusted, finish()

    def _primal(self, products: CrossProducts | None, eps: float) -> _Factored:
        problem, stream, a = self
        frozen, penalty, strength = lax.stop_gradient((stream, problem.penalty, a))
        data, moment, _ = products or frozen.cross_products()
        factor = cholesky(data + strength * penalty.gram(len(data), data.dtype))

        def pull(penalty: Penalty, b: Array) -> Array:
            return penalty.transposed().apply(penalty.apply(b))

        def descent(stream: Stream, b: Array) -> Array:
            return stream.misses(b)[1] - strength * pull(penalty, b)

        def solver(_: object, b: Array) -> Array:
            towards_zero = frozen._replace(y=LazyRows(jnp.zeros_like(frozen.y.values)))
            return _refined(factor, b, lambda x: b + descent(towards_zero, x), eps)

        def smooth(problem: Problem, stream: Stream, a: Array) -> Array:
            X, weights = stream.x.whole(), stream.weights

            def matvec(b: Array) -> Array:
                return matmul(X.T, weigh(weights, matmul(X, b))) + a * pull(problem.penalty, b)

            right_side = graft(moment, matmul(X.T, weigh(weights, stream.y.whole())))
            return lax.custom_linear_solve(matvec, right_side, solver, symmetric=True)

        def finish() -> Array:
            return graft(_refined(factor, moment, partial(descent, frozen), eps), smooth(*self))

        return factor, finish

    def _dual(self, diagonal: Array | None, eps: float) -> _Factored:
        """coef = Γ⁻²XᵀW α, where (K W + a) α = y and K = XΓ⁻²Xᵀ."""
        problem, stream, a = self
        rows, y, weights = stream.x.whole(), stream.y.whole(), stream.weights
        n, scaled = len(y), rows if diagonal is None else rows / diagonal[None]
        if not problem.is_kernel:
            kernel = graft(row_products(*lax.stop_gradient((stream.x, diagonal))), outer(scaled))
        else:
            kernel = centred(Rows(rows.T), weights, problem.centres)[0]
        # Centring makes K singular. Adding a constant mends that and leaves α as it is.
        lift = lax.stop_gradient(jnp.trace(kernel)) / n**2 if problem.centres else 0
        kernel += lift
        K, Z, w, strength = lax.stop_gradient((kernel, scaled, weights, a))
        root = sqrt_or_none(w)
        symmetric = K if root is None else weigh(root, weigh(root, K).T)
        factor = cholesky(symmetric + strength * jnp.eye(n, dtype=K.dtype))

        def through_rows(Z: Array, x: Array) -> Array:
            return matmul(Z, matmul(x.T, Z).T) + lift * x.sum(0, keepdims=True)

        def symmetric_solve(b: Array) -> Array:
            def residual(x: Array) -> Array:
                return b - weigh(root, through_rows(Z, weigh(root, x))) - strength * x

            return factor.solve(b) if problem.is_kernel else _refined(factor, b, residual, eps)

        def forward(_: object, b: Array) -> Array:
            x = symmetric_solve(weigh(root, b))
            if w is None or root is None:
                return x
            uncounted = (b - matmul(K, weigh(root, x))) / strength
            return jnp.where((w > 0)[:, None], x / root[:, None], uncounted)

        def backward(_: object, b: Array) -> Array:
            if w is None or root is None:
                return symmetric_solve(b)
            uncounted = jnp.where((w > 0)[:, None], 0, b / strength)
            counted = jnp.where((w > 0)[:, None], b / root[:, None], 0)
            solved = symmetric_solve(counted - weigh(root, matmul(K, uncounted)))
            return weigh(root, solved) + uncounted

        def matvec(x: Array) -> Array:
            # With few targets, derivatives through the rows are cheaper than through K.
            if 4 * y.shape[1] < n - 16 and not problem.is_kernel:
                return through_rows(scaled, weigh(weights, x)) + a * x
            return matmul(kernel, weigh(weights, x)) + a * x

        def finish() -> Array:
            unit = unit_of(y, 0)
            alpha = weigh(weights, lax.custom_linear_solve(matvec, y / unit, forward, backward))
            coef = (alpha if problem.is_kernel else matmul(alpha.T, scaled).T) * unit
            return coef if diagonal is None else coef / diagonal[:, None]

        return factor, finish


def _refinable(x: Array) -> float:
    """The largest condition that is safely below that of a singular, rounded Gram matrix."""
    return 1e4 if x.dtype == jnp.float32 else 1e10


def _refined(factor: Cholesky, b: Array, residual: Callable[[Array], Array], eps: float) -> Array:
    """Solve, and win back the digits that the Gram matrix lost, with residuals from the rows."""
    if epsilon(b) < eps:
        return factor.solve(b)
    # Each step multiplies the error by about this.
    contraction = jnp.minimum(factor.condition, _refinable(b)) * eps

    def unfinished(state: tuple[Array, Array]) -> Array:
        return any_in_batch(state[1] > condition_limit(b) * eps)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return state[0] + factor.solve(residual(state[0])), state[1] * contraction

    return lax.while_loop(unfinished, step, (factor.solve(b), contraction))[0]

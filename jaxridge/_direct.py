"""Coefficients for a single λ from one Cholesky factor: the fastest fit, where it is accurate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._autodiff import graft
from jaxridge._basis import penalty_gram
from jaxridge._cholesky import Cholesky, cholesky, condition_limit
from jaxridge._linalg import any_in_batch, epsilon, fall_back, gram, matmul, sqrt_or_none, weigh
from jaxridge._problem import Problem

# Each step of refinement multiplies the error by about epsilon × condition, at most this.
_WORST_CONTRACTION = 0.02


def coefficients(
    problem: Problem, rows: Array, y: Array, a: Array, careful: Callable[[], Array]
) -> Array:
    """`(p, q)` from centred `rows` and `y`; `careful` takes over if the Gram matrix is too coarse."""
    factor, solve = (_dual if problem.dual else _primal)(problem, rows, y, a)
    unsafe = (factor.condition * epsilon(a) > _WORST_CONTRACTION) & ~jnp.isnan(a)
    return fall_back(unsafe, jax.checkpoint(careful), solve)


def _apply(factor: Cholesky, b: Array) -> Array:
    return matmul(factor.inverse, matmul(factor.inverse.T, b))


def _refined(factor: Cholesky, x: Array, correction: Callable[[Array], Array]) -> Array:
    """Win back the digits that the Gram matrix lost, with residuals taken from the rows."""
    contraction = jnp.where(jnp.isfinite(factor.condition), factor.condition * epsilon(x), 0)
    contraction = jnp.minimum(contraction, _WORST_CONTRACTION)

    def unfinished(state: tuple[Array, Array]) -> Array:
        return any_in_batch(state[1] > condition_limit(x) * epsilon(x))

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return state[0] + correction(state[0]), state[1] * contraction

    return lax.while_loop(unfinished, step, (x, contraction))[0]


def _primal(problem: Problem, rows: Array, y: Array, a: Array) -> tuple[Cholesky, Callable[[], Array]]:
    live = rows, problem.weights, problem.tikhonov, a
    frozen = lax.stop_gradient(live)
    data = gram(weigh(sqrt_or_none(frozen[1]), frozen[0]))
    factor = cholesky(data + frozen[3] * penalty_gram(frozen[2], data))

    def descent(b: Array, y: Array | int, X: Array, w: Array | None, gamma: Array | None, a: Array) -> Array:
        """XᵀW(y − Xb) − aΓᵀΓb."""
        if gamma is None or gamma.ndim == 1:
            pull = weigh(gamma, weigh(gamma, b))
        else:
            pull = matmul(gamma.T, matmul(gamma, b))
        return matmul(X.T, weigh(w, y - matmul(X, b))) - a * pull

    def solver(_: object, b: Array) -> Array:
        return _refined(factor, _apply(factor, b), lambda x: _apply(factor, b + descent(x, 0, *frozen)))

    def solve() -> Array:
        moment, target = matmul(rows.T, weigh(problem.weights, y)), lax.stop_gradient(y)
        start = _apply(factor, lax.stop_gradient(moment))
        value = _refined(factor, start, lambda x: _apply(factor, descent(x, target, *frozen)))
        smooth = lax.custom_linear_solve(lambda b: -descent(b, 0, *live), moment, solver, symmetric=True)
        return graft(value, smooth)

    return factor, solve


def _dual(problem: Problem, rows: Array, y: Array, a: Array) -> tuple[Cholesky, Callable[[], Array]]:
    """coef = Γ⁻²XᵀW α, where (K W + a) α = y and K = XΓ⁻²Xᵀ."""
    n, weights, tikhonov = len(rows), problem.weights, problem.tikhonov
    scaled = rows if tikhonov is None else rows / tikhonov[None]
    kernel = gram(scaled.T)
    # Centring makes K singular. Adding a constant mends that and leaves α as it is.
    lift = lax.stop_gradient(jnp.trace(kernel)) / n**2 if problem.centres else 0
    kernel += lift
    K, Z, w, penalty = lax.stop_gradient((kernel, scaled, weights, a))
    root = sqrt_or_none(w)
    factor = cholesky(weigh(root, weigh(root, K).T) + penalty * jnp.eye(n, dtype=K.dtype))

    def through_rows(x: Array) -> Array:
        return matmul(Z, matmul(Z.T, x)) + lift * x.sum(0, keepdims=True)

    def symmetric_solve(b: Array) -> Array:
        def correction(x: Array) -> Array:
            return _apply(factor, b - weigh(root, through_rows(weigh(root, x))) - penalty * x)

        return _refined(factor, _apply(factor, b), correction)

    def forward(_: object, b: Array) -> Array:
        x = symmetric_solve(weigh(root, b))
        if w is None or root is None:
            return x
        uncounted = (b - matmul(K, weigh(root, x))) / penalty
        return jnp.where((w > 0)[:, None], x / root[:, None], uncounted)

    def backward(_: object, b: Array) -> Array:
        if w is None or root is None:
            return symmetric_solve(b)
        uncounted = jnp.where((w > 0)[:, None], 0, b / penalty)
        counted = jnp.where((w > 0)[:, None], b / root[:, None], 0)
        return weigh(root, symmetric_solve(counted - weigh(root, matmul(K, uncounted)))) + uncounted

    def solve() -> Array:
        alpha = lax.custom_linear_solve(
            lambda x: matmul(kernel, weigh(weights, x)) + a * x, y, forward, backward
        )
        coef = matmul(scaled.T, weigh(weights, alpha))
        return coef if tikhonov is None else coef / tikhonov[:, None]

    return factor, solve

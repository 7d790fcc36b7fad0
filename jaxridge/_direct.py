"""Coefficients for a single λ from one Cholesky factor: the fastest fit, where it is accurate."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._autodiff import graft
from jaxridge._basis import apply_tikhonov, penalty_gram
from jaxridge._branching import any_in_batch, fall_back
from jaxridge._centring import Rows
from jaxridge._cholesky import Cholesky, cholesky, condition_limit
from jaxridge._factor import underflows
from jaxridge._linalg import epsilon, matmul, sqrt_or_none, weigh
from jaxridge._problem import Problem
from jaxridge._products import outer
from jaxridge._stream import CrossProducts, Stream
from jaxridge._units import unit_of


def _refinable(x: Array) -> float:
    """The largest condition that is safely below that of a singular, rounded Gram matrix."""
    return 1e4 if x.dtype == jnp.float32 else 1e10


def solve(
    problem: Problem,
    stream: Stream,
    a: Array,
    products: CrossProducts | None,
    careful: Callable[[], Array],
) -> Array:
    """`(p, q)` for the problem's `stream`. `careful` takes over if a Gram matrix is too coarse."""
    unsuited = underflows(stream)
    if problem.dual:
        if problem.tikhonov is not None and not problem.all_penalised:
            free = problem.tikhonov == 0
            problem = replace(problem, tikhonov=jnp.where(free, 1, problem.tikhonov))
            unsuited |= free.any()
        factor, quick = _dual(problem, stream, a)
    else:
        factor, quick = _primal(problem, stream, a, products)
    unsafe = ((factor.condition > _refinable(a)) | unsuited) & ~jnp.isnan(a)
    return fall_back(unsafe, jax.checkpoint(careful), quick)


def _refined(factor: Cholesky, x: Array, residual: Callable[[Array], Array]) -> Array:
    """Win back the digits that the Gram matrix lost, with residuals taken from the rows."""
    # Each step multiplies the error by about this.
    contraction = jnp.minimum(factor.condition, _refinable(x)) * epsilon(x)

    def unfinished(state: tuple[Array, Array]) -> Array:
        return any_in_batch(state[1] > condition_limit(x) * epsilon(x))

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return state[0] + factor.solve(residual(state[0])), state[1] * contraction

    return lax.while_loop(unfinished, step, (x, contraction))[0]


def _pull(tikhonov: Array | None, b: Array) -> Array:
    """ΓᵀΓb."""
    return apply_tikhonov(None if tikhonov is None else tikhonov.T, apply_tikhonov(tikhonov, b))


def _primal(
    problem: Problem, stream: Stream, a: Array, products: CrossProducts | None
) -> tuple[Cholesky, Callable[[], Array]]:
    frozen, gamma, penalty = lax.stop_gradient((stream, problem.tikhonov, a))
    data, moment, _ = products or frozen.cross_products()
    factor = cholesky(data + penalty * penalty_gram(gamma, data))

    def descent(stream: Stream, b: Array) -> Array:
        return stream.misses(b)[1] - penalty * _pull(gamma, b)

    def solver(_: object, b: Array) -> Array:
        towards_zero = frozen._replace(y=Rows(jnp.zeros_like(frozen.y.values)))
        return _refined(factor, factor.solve(b), lambda x: b + descent(towards_zero, x))

    def quick() -> Array:
        value = _refined(factor, factor.solve(moment), partial(descent, frozen))
        X, weights = stream.x.whole(), stream.weights

        def pencil(b: Array) -> Array:
            return matmul(X.T, weigh(weights, matmul(X, b))) + a * _pull(problem.tikhonov, b)

        right_side = graft(moment, matmul(X.T, weigh(weights, stream.y.whole())))
        return graft(value, lax.custom_linear_solve(pencil, right_side, solver, symmetric=True))

    return factor, quick


def _dual(problem: Problem, stream: Stream, a: Array) -> tuple[Cholesky, Callable[[], Array]]:
    """coef = Γ⁻²XᵀW α, where (K W + a) α = y and K = XΓ⁻²Xᵀ."""
    rows, y = stream.x.whole(), stream.y.whole()
    n, weights, tikhonov = len(y), problem.weights, problem.tikhonov
    scaled = rows if tikhonov is None else rows / tikhonov[None]
    kernel = outer(scaled)
    # Centring makes K singular. Adding a constant mends that and leaves α as it is.
    lift = lax.stop_gradient(jnp.trace(kernel)) / n**2 if problem.centres else 0
    kernel += lift
    K, Z, w, penalty = lax.stop_gradient((kernel, scaled, weights, a))
    root = sqrt_or_none(w)
    factor = cholesky(
        weigh(root, weigh(root, K).T if root is not None else K)
        + penalty * jnp.eye(n, dtype=K.dtype)
    )

    def through_rows(Z: Array, x: Array) -> Array:
        return matmul(Z, matmul(x.T, Z).T) + lift * x.sum(0, keepdims=True)

    def symmetric_solve(b: Array) -> Array:
        return _refined(
            factor,
            factor.solve(b),
            lambda x: b - weigh(root, through_rows(Z, weigh(root, x))) - penalty * x,
        )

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

    def quick() -> Array:
        def pencil(x: Array) -> Array:
            # With few targets, derivatives through the rows are cheaper than through K.
            through = (
                through_rows(scaled, weigh(weights, x))
                if 4 * y.shape[1] < n - 16
                else matmul(kernel, weigh(weights, x))
            )
            return through + a * x

        unit = unit_of(y, 0)
        alpha = lax.custom_linear_solve(pencil, y / unit, forward, backward)
        coef = matmul(weigh(weights, alpha).T, scaled).T * unit
        return coef if tikhonov is None else coef / tikhonov[:, None]

    return factor, quick

"""The lowest leave-one-out score on a grid of λ, without computing most of the others.

With many targets each λ costs a large product. A bound that costs none rules most of them out.
Nothing here is differentiated.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._data.rows import Rows
from jaxridge._linalg.arrays import epsilon, times_square, weigh
from jaxridge._linalg.products import matmul
from jaxridge._solvers.choose import regress
from jaxridge._solvers.design import Design
from jaxridge._solvers.factor import uncentred
from jaxridge._solvers.left_out import LeftOut
from jaxridge._solvers.residuals import Residuals, in_own_units

# Fewer targets, or multiply-adds for the whole grid, would not repay the bound's compiling.
_LEAST_TARGETS, _LEAST_WORK = 32, 2e9


def worth_screening(design: Design, y: Rows, lam: Array) -> bool:
    work = len(lam) * y.values.size * min(design.shape)
    return len(lam) > 4 and y.as_matrix().shape[1] >= _LEAST_TARGETS and work >= _LEAST_WORK


def _lower_bounds(rows: LeftOut, a: Array, shares: Array) -> Array:
    """`(L, q)`. A score is Σ c (o + v)², for each row's c = 1/(1 − leverage)².

    The least-squares residuals o are orthogonal to the shrinkage v, whose norm is known. So only
    the spread of c lets them meet, and Cauchy–Schwarz bounds by how much.
    """
    residuals, squares = rows.residuals, weigh(shares, rows.outside.T**2)
    c = jnp.where(shares[None] > 0, rows.rooms(a) ** -2, 0)
    least = jnp.where(shares[None] > 0, c, jnp.inf).min(1, keepdims=True)
    shrunk = (
        matmul(residuals.shrinkages(a)[..., 0] ** 2, residuals.along**2) / residuals.design.total
    )
    spread = matmul((c - matmul(c, shares)[:, None]) ** 2, squares)
    bounds = (matmul(c, squares) + least * shrunk) * (1 - epsilon(a) ** 0.5)
    bounds -= 2 * jnp.sqrt(spread) * jnp.sqrt(shrunk)
    return jnp.where(jnp.isfinite(bounds), bounds, 0)


def screened_loo_score(design: Design, y: Rows, per_target: bool, lam: Array) -> Array:
    """`loo_score`, but infinite at a λ that is not the best for the mean or for any target."""
    (scaled, a), (y, units) = design.at(lam), in_own_units(y)
    rows = LeftOut.of(Residuals.of(regress(scaled, y)), uncentred(design).X.values)
    shares = weigh(design.weights, jnp.ones_like(design.rows[:, 0])) / design.total

    def compared(scores: Array) -> Array:
        return scores if per_target else matmul(scores, (units / units.max()).T ** 2)

    bounds = compared(_lower_bounds(rows, a, shares))

    def promise(state: tuple[Array, Array]) -> Array:
        """For each λ still to try, the least share of the best score that its own could be."""
        scores = compared(state[0])
        best = jnp.where(jnp.isnan(scores), jnp.inf, scores).min(0, keepdims=True)
        best = jnp.minimum(best, jnp.finfo(best.dtype).max ** 0.5)
        # A constant target scores zero everywhere, and asks for nothing.
        return jnp.where(state[1][:, None] | (best <= 0), jnp.inf, bounds / best).min(1)

    def try_next(state: tuple[Array, Array]) -> tuple[Array, Array]:
        place = jnp.argmin(promise(state))
        found = matmul(rows.errors(a[place][None]).mT ** 2, shares)[0]
        return state[0].at[place].set(found), state[1].at[place].set(True)

    def unfinished(state: tuple[Array, Array]) -> Array:
        return (promise(state) <= 1).any()

    start = jnp.full((len(a), y.shape[1]), jnp.inf, a.dtype), jnp.zeros(len(a), bool)
    return times_square(lax.while_loop(unfinished, try_next, start)[0], units)

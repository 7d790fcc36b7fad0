"""Scores of λ from the training data alone: leave-one-out, GCV and restricted likelihood."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._arguments import FIT, flat_grid, read_lam
from jaxridge._autodiff import derivative_only
from jaxridge._centring import Table
from jaxridge._checks import checked
from jaxridge._chunks import map_penalties
from jaxridge._design import Design
from jaxridge._factor import Regression, factored, read_regression, regress
from jaxridge._fit import coefficients
from jaxridge._left_out import LeftOut
from jaxridge._linalg import einsum, matmul, weigh
from jaxridge._problem import Problem
from jaxridge._products import apply
from jaxridge._residuals import Residuals

NOTHING_LEFT = (
    "the score does not exist: the intercept and the unpenalised columns fit a row exactly, "
    "so too few rows are left to judge by"
)

# (X, y, flat λ) -> (L, q), or (L, n, q) for predictions
Score = Callable[[Problem | Design, Table, Array], Array]


def loo(
    X: Any,
    y: Any,
    lam: Any,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """The exact leave-one-out mean squared error: `lam.shape + y.shape[1:]`.

    The penalty nλ stays that of the full data, and the intercept is refitted. `lam = 0` works
    also when the fit interpolates.

    >>> ridge.loo(X, y, jnp.logspace(-3, 1, 5)).shape
    (5,)
    """
    return _evaluate(loo_score, X, y, lam, per_target, intercept, weights, tikhonov)


def loo_predict(
    X: Any,
    y: Any,
    lam: Any,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """Each row's prediction by the fit without that row: `lam.shape + y.shape`.

    >>> ridge.loo_predict(X, y, 0.1).shape
    (20,)
    """
    return _evaluate(_loo_predictions, X, y, lam, per_target, intercept, weights, tikhonov)


def gcv(
    X: Any,
    y: Any,
    lam: Any,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """Generalised cross-validation, (RSS/n) / (1 − tr H/n)²: `lam.shape + y.shape[1:]`.

    tr H counts a fitted intercept. With weights, RSS/n is the weighted mean and the second n
    counts the rows of positive weight.

    >>> ridge.gcv(X, y, 0.1).shape
    ()
    """
    return _evaluate(gcv_score, X, y, lam, per_target, intercept, weights, tikhonov)


def reml(
    X: Any,
    y: Any,
    lam: Any,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """The negative log restricted likelihood: `lam.shape + y.shape[1:]`.

    The model is that of `posterior`, with flat priors on the intercept and on what Γ leaves
    unpenalised, and with each target's noise variance at its best value, `reml_noise_var`.

    >>> ridge.reml(X, y, 0.1).shape
    ()
    """
    return _evaluate(_reml_score, X, y, lam, per_target, intercept, weights, tikhonov)


def reml_noise_var(
    X: Any,
    y: Any,
    lam: Any,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """The noise variance that maximises the restricted likelihood: `lam.shape + y.shape[1:]`.

    >>> best = ridge.tune(lambda lam: ridge.reml(X, y, lam))
    >>> print(f"{ridge.reml_noise_var(X, y, best.lam):.2f}")
    0.01
    """
    return _evaluate(_reml_noise_var, X, y, lam, per_target, intercept, weights, tikhonov)


def _evaluate(
    score: Score,
    X: Any,
    y: Any,
    lam: Any,
    per_target: bool,
    intercept: str,
    weights: Any,
    tikhonov: Any,
) -> Array:
    source, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    lam = read_lam(lam, targets.values.dtype, targets.values.shape[1:] if per_target else None)
    run = _likelihood if score is _reml_score else _defined_score
    return run(X=source, y=targets, lam=lam, score=score, per_target=bool(per_target))


def _score(X: Problem | Design, y: Table, lam: Array, score: Score, per_target: bool) -> Array:
    flat, grid = flat_grid(lam, per_target)
    result = score(X, y, flat)
    return result.reshape(grid + result.shape[1:-1] + y.values.shape[1:])


_defined_score = checked("score", "per_target", undefined=NOTHING_LEFT)(_score)
# A likelihood may be infinite: at λ = 0, or for a y that is fitted exactly.
_likelihood = checked("score", "per_target")(_score)


def _dropped_intercept(regression: Regression, a: Array) -> tuple[Array, Array]:
    """The intercept `(L, 1, q)`, and the weight `(L, n, Q)` of each row's target in it."""
    design, maps = regression.design, regression.design.maps()
    inverse, mean_x = design.inverse(maps, a), matmul(design.centre.sum(0), maps.right)
    x = inverse.solve(regression.along())
    offset = regression.centre_y.sum(0)[None, None] - einsum("k,lkq->lq", mean_x, x)[:, None]
    pull = inverse.solve(
        jnp.broadcast_to(mean_x[:, None], (len(mean_x), a.shape[2])), transposed=True
    )
    return offset, design.shares()[None, :, None] - apply(maps.read, pull)


def _over_left_out(
    X: Problem | Design, design: Design, y: Table, lam: Array, reduce: Callable[[Array], Array]
) -> Array:
    regression = regress(design, y)
    rows = LeftOut.of(Residuals.of(regression), X.X.values if isinstance(X, Problem) else X.rows)

    def chunk(a: Array) -> Array:
        left_out = rows.errors(a)
        if design.intercept == "drop":
            offset, influence = _dropped_intercept(regression, a)
            left_out = offset + left_out * (1 - influence)
        return reduce(left_out)

    return map_penalties(chunk, design.total * lam, y.values.size)


def loo_score(X: Problem | Design, y: Table, lam: Array) -> Array:
    design = factored(X)
    shares = weigh(design.weights, jnp.ones_like(design.rows[:, 0])) / design.total
    return _over_left_out(X, design, y, lam, lambda errors: matmul(errors.mT**2, shares))


def _loo_predictions(X: Problem | Design, y: Table, lam: Array) -> Array:
    targets = y.as_matrix().absolute()[None]
    return _over_left_out(X, factored(X), y, lam, lambda errors: targets - errors)


def gcv_score(X: Problem | Design, y: Table, lam: Array) -> Array:
    regression = regress(X, y)
    design, residuals = regression.design, Residuals.of(regression)
    a = design.total * lam
    if design.intercept == "drop":
        squares = residuals.sum_of_squares(a)
        squares += design.total * _dropped_intercept(regression, a)[0] ** 2
        left = 1 + residuals.trace(a) * residuals.divisor(a, residuals.dimensions <= 0)
    else:
        squares, left = residuals.sum_of_squares(a, rescale=True), residuals.trace(a)
    return (squares / design.total * (residuals.row_count / left) ** 2)[:, 0]


def _contrasts(X: Problem | Design, y: Table, lam: Array) -> tuple[Residuals, Array, Array]:
    """The residuals, nλ, and how many dimensions of y the flat priors leave."""
    residuals = Residuals.of(regress(X, y))
    design = residuals.design
    free = (design.basis.alive * (design.basis.stiffness == 0).astype(lam.dtype)).sum()
    return residuals, design.total * lam, residuals.row_count - int(design.problem.centres) - free


def _reml_noise_var(X: Problem | Design, y: Table, lam: Array) -> Array:
    residuals, a, dimensions = _contrasts(X, y, lam)
    objective = residuals.objective(a) * residuals.divisor(a, residuals.dimensions <= 0)
    return objective[:, 0] / dimensions


def _reml_score(X: Problem | Design, y: Table, lam: Array) -> Array:
    residuals, a, dimensions = _contrasts(X, y, lam)
    design = residuals.design
    # If the fit can interpolate, the rescalings of these two terms cancel.
    twice = dimensions * (1 + jnp.log(2 * math.pi * residuals.objective(a) / dimensions))
    twice += residuals.logdet(a) + lax.stop_gradient(design.basis.free_logdet)
    if design.problem.centres:
        twice += jnp.log(design.total)
    if design.weights is not None:
        twice -= jnp.log(jnp.where(design.weights > 0, design.weights, 1)).sum()
    if design.problem.tikhonov is not None and not design.problem.dual:
        twice -= _penalty_logdet_change(design.problem.tikhonov)
    return twice[:, 0] / 2


def _penalty_logdet_change(tikhonov: Array) -> Array:
    """Zero, with the derivatives of log pdet ΓᵀΓ at constant rank."""
    if tikhonov.ndim == 1:
        return derivative_only(jnp.log(jnp.where(tikhonov == 0, 1, tikhonov**2)).sum())
    return _matrix_logdet_change(tikhonov)


def _logdet_slope(tikhonov: Array) -> Array:
    """2 Γ⁺ᵀ. The pseudo-inverse is the least-squares fit to the identity."""
    identity = Table(jnp.eye(len(tikhonov), dtype=tikhonov.dtype))
    regression = regress(Problem(Table(tikhonov), None, None, "none", True), identity)
    return 2 * coefficients(regression, jnp.zeros((1, 1, 1), tikhonov.dtype))[0].T


@jax.custom_jvp
def _matrix_logdet_change(tikhonov: Array) -> Array:
    return derivative_only((lax.stop_gradient(_logdet_slope(tikhonov)) * tikhonov).sum())


_matrix_logdet_change.defjvps(lambda change, _, tikhonov: (_logdet_slope(tikhonov) * change).sum())

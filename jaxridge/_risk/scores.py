"""Scores of λ from the training data alone: leave-one-out, GCV and restricted likelihood."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.types import ArrayLike, Inputs, PyTree
from jaxridge._data.absent import may_have_absent_rows
from jaxridge._data.arguments import FIT, flat_grid, read_lam
from jaxridge._data.checked import checked
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows
from jaxridge._linalg.arrays import times_square, weigh
from jaxridge._linalg.products import matmul
from jaxridge._risk.left_out import over_left_out, predictions, predictions_with_absent_rows
from jaxridge._solvers.choose import factored, regress
from jaxridge._solvers.design import Design
from jaxridge._solvers.factor import DesignLike, problem_of, read_regression
from jaxridge._solvers.residuals import Residuals, dropped_intercept, in_own_units

NOTHING_LEFT = (
    "the score does not exist: the intercept and the unpenalised columns fit a row exactly, "
    "so too few rows are left to judge by"
)

# (X, y, flat λ) -> (L, q)
Score = Callable[[Problem | Design, Rows, Array], Array]


def loo(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """The exact leave-one-out mean squared error: `lam.shape + y.shape[1:]`.

    The penalty nλ stays that of the full data, and the intercept is refitted. `lam = 0` works
    also when the fit interpolates.

    >>> ridge.loo(X, y, [1e-3, 0.1, 10])
    Array([0.008, 0.150, 5.000], dtype=float32)
    """
    return _defined_score(
        score=loo_score, **_read(X, y, lam, per_target, intercept, weights, tikhonov)
    )


def loo_predict(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """Each row's prediction by the fit without that row: `lam.shape + y.shape`.

    A row of weight zero gets the full fit's prediction, or NaN if its `X` is not finite.

    >>> ridge.loo_predict(X, y, 0.1)[:3]
    Array([ 0.143,  0.645, -3.752], dtype=float32)
    """
    inputs = _read(X, y, lam, per_target, intercept, weights, tikhonov)
    if not may_have_absent_rows(inputs):
        return _defined_score(score=predictions, **inputs)
    found, unknown = _defined_score(score=predictions_with_absent_rows, **inputs)
    return jnp.where(unknown, jnp.nan, found)


def gcv(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """Generalised cross-validation, (RSS/n) / (1 − tr H/n)²: `lam.shape + y.shape[1:]`.

    tr H counts a fitted intercept. With weights, RSS/n is the weighted mean and the second n
    counts the rows of positive weight.

    >>> ridge.gcv(X, y, 0.1)
    Array(0.121, dtype=float32)
    """
    inputs = _read(X, y, lam, per_target, intercept, weights, tikhonov)
    return _defined_score(score=gcv_score, **inputs)


def reml(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """The negative log restricted likelihood: `lam.shape + y.shape[1:]`.

    The model is that of `posterior`, with flat priors on the intercept and on what Γ leaves
    unpenalised, and with each target's noise variance at its best value, `reml_noise_var`.

    >>> ridge.reml(X, y, 0.1)
    Array(26.566, dtype=float32)
    """
    inputs = _read(X, y, lam, per_target, intercept, weights, tikhonov)
    return _likelihood(score=_reml_score, **inputs)


def reml_noise_var(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """The noise variance that maximises the restricted likelihood: `lam.shape + y.shape[1:]`.

    >>> best = ridge.tune(lambda lam: ridge.reml(X, y, lam))
    >>> print(f"{ridge.reml_noise_var(X, y, best.lam):.2f}")
    0.01
    """
    inputs = _read(X, y, lam, per_target, intercept, weights, tikhonov)
    return _defined_score(score=_reml_noise_var, **inputs)


def _read(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    per_target: bool,
    intercept: str,
    weights: ArrayLike | None,
    tikhonov: ArrayLike | None,
) -> Inputs:
    source, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    lam = read_lam(lam, targets.values.dtype, targets.values.shape[1:] if per_target else None)
    return dict(X=source, y=targets, lam=lam, per_target=bool(per_target))


def _score(X: Problem | Design, y: Rows, lam: Array, score: Callable, per_target: bool) -> PyTree:
    flat, grid = flat_grid(lam, per_target)
    targets = y.values.shape[1:]
    return jax.tree.map(lambda x: x.reshape(grid + x.shape[1:-1] + targets), score(X, y, flat))


_defined_score = checked("score", "per_target", undefined=NOTHING_LEFT)(_score)
# A likelihood may be infinite: at λ = 0, or for a y that is fitted exactly.
_likelihood = checked("score", "per_target")(_score)


def loo_score(X: Problem | Design, y: Rows, lam: Array) -> Array:
    (design, a), (y, units) = factored(X).at(lam), in_own_units(y)
    shares = weigh(design.weights, jnp.ones_like(design.rows[:, 0])) / design.total
    squares = over_left_out(regress(design, y), X, a, lambda errors: matmul(errors.mT**2, shares))
    return times_square(squares, units)


def gcv_score(X: Problem | Design, y: Rows, lam: Array) -> Array:
    y, units = in_own_units(y)
    regression, a = regress(X, y).at(lam)
    design, residuals = regression.design, Residuals.of(regression)
    if design.intercept == "drop":
        squares = residuals.sum_of_squares(a)
        squares += design.total * dropped_intercept(regression, a)[0] ** 2
        left = 1 + residuals.trace(a) * residuals.divisor(a, residuals.dimensions <= 0)
    else:
        squares, left = residuals.sum_of_squares(a, rescale=True), residuals.trace(a)
    return times_square((squares / design.total * (residuals.row_count / left) ** 2)[:, 0], units)


def _contrasts(X: Problem | Design, y: Rows, lam: Array) -> tuple[Residuals, Array, Array]:
    """The residuals, their penalty a, and how many dimensions of y the flat priors leave."""
    regression, a = regress(X, y).at(lam)
    residuals, design = Residuals.of(regression), regression.design
    free = (design.basis.alive * (design.basis.inverse_values == 0).astype(lam.dtype)).sum()
    return residuals, a, residuals.row_count - int(design.problem.centres) - free


def _reml_noise_var(X: Problem | Design, y: Rows, lam: Array) -> Array:
    y, units = in_own_units(y)
    residuals, a, dimensions = _contrasts(X, y, lam)
    objective = residuals.objective(a) * residuals.divisor(a, residuals.dimensions <= 0)
    return times_square(objective[:, 0] / dimensions, units)


def _reml_score(X: Problem | Design, y: Rows, lam: Array) -> Array:
    y, units = in_own_units(y)
    residuals, a, dimensions = _contrasts(X, y, lam)
    design = residuals.design
    # If the fit can interpolate, the rescalings of these two terms cancel.
    twice = dimensions * (1 + jnp.log(2 * math.pi * residuals.objective(a) / dimensions))
    twice += residuals.logdet(a) + lax.stop_gradient(design.basis.free_logdet)
    if design.problem.centres:
        twice += jnp.log(design.total)
    if design.weights is not None:
        twice -= jnp.log(jnp.where(design.weights > 0, design.weights, 1)).sum()
    twice -= design.prior_logdet(problem_of(X).penalty)
    return twice[:, 0] / 2 + dimensions * jnp.log(units)

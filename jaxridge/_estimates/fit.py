"""The ridge estimator."""

from jax import Array

from jaxridge._core.checks import is_traced
from jaxridge._core.types import ArrayLike, Shape
from jaxridge._data.arguments import FIT, flat_grid, read_lam
from jaxridge._data.checked import checked
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows
from jaxridge._estimates.fitted import Fit, make_fit
from jaxridge._solvers.choose import is_one_fit, regress, searching, solve_once
from jaxridge._solvers.design import Design, Regression
from jaxridge._solvers.factor import DesignLike, factor_source, read_regression


def fit(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Fit:
    """Minimise ‖y − Xb‖²/n + lam·‖Γb‖², the estimator (2.9).

    `lam = 0` gives the minimum-norm fit.

    >>> ridge.fit(X, y, 0.1).coef
    Array([0.715, 0.937, 0.973, 0.771, 0.927], dtype=float32)
    """
    source, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    values = targets.values
    lam = read_lam(lam, values.dtype, values.shape[1:] if per_target else None)
    if searching.value and is_traced(lam):
        source = factor_source(X=source)  # in steps that do not depend on λ
    return _fit(X=source, y=targets, lam=lam, per_target=bool(per_target))


def fit_source(X: Problem | Design, y: Rows, lam: Array, per_target: bool) -> Fit:
    flat, grid = flat_grid(lam, per_target)
    if not (isinstance(X, Problem) and is_one_fit(X, lam)):
        return fit_of(*regress(X, y).at(flat), X.intercept, grid, y.shape[1:])
    stream, centre_x, centre_y = X.stream(y)
    coef, seen = solve_once(X, y, stream, flat, X.total_weight())
    return make_fit(coef, centre_x, centre_y, X.intercept, grid, y.shape[1:], seen)


_fit = checked("per_target")(fit_source)


def fit_of(regression: Regression, a: Array, intercept: str, grid: Shape, targets: Shape) -> Fit:
    coef, seen = regression.coefficients(a), regression.seen_coefficients(a)
    centres = regression.design.centre, regression.centre_y
    return make_fit(coef, *centres, intercept, grid, targets, seen)

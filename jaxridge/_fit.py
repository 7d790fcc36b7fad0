"""The ridge estimator."""

from typing import Any

from jax import Array

from jaxridge import _direct
from jaxridge._autodiff import graft
from jaxridge._centring import Table, centred
from jaxridge._checks import checked
from jaxridge._cholesky import worth_a_gram_matrix
from jaxridge._design import Design, factored, read_regression
from jaxridge._fitted import Fit, make_fit
from jaxridge._linalg import matmul
from jaxridge._problem import FIT, Problem, flat_grid, read_lam
from jaxridge._products import apply


def fit(
    X: Any,
    y: Any,
    lam: Any,
    *,
    per_target: bool = False,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Fit:
    """Minimise ‖y − Xb‖²/n + lam·‖Γb‖², the estimator (2.9).

    `X` is `(n, p)` and `y` is `(n,)` or `(n, q)`. An array `lam` is a grid whose axes lead the
    result; with `per_target` its last axis is q instead. `lam = 0` gives the minimum-norm fit.

    >>> ridge.fit(X, y, 0.1).coef.shape
    (5,)
    """
    source, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    values = targets.values
    lam = read_lam(lam, values.dtype, values.shape[1:] if per_target else None)
    return _fit(X=source, y=targets, lam=lam, per_target=bool(per_target))


def coefficients(design: Design, y: Array, a: Array) -> Array:
    """`(L, p, q)` for centred y."""
    maps = design.maps()
    inverse = design.inverse(maps, a)
    x = inverse.solve(matmul(maps.read.T, y))
    coef = apply(maps.right, x)
    if design.problem.dual or worth_a_gram_matrix(*design.shape):
        return coef
    # On small designs a step of refinement is free, and an intercept may need its last digit.
    descent = apply(maps.read.T, y[None] - apply(design.rows, coef))
    step = (
        inverse.diagonal * descent
        - a * (design.basis.stiffness[None, :, None] * inverse.diagonal) * x
    )
    return graft(coef + apply(maps.right, step), coef)


def fit_flat(X: Problem | Design, y: Table, lam: Array) -> tuple[Array, Array, Array]:
    """Coefficients `(L, p, q)` for a flat grid, and the centres of X and y."""
    if isinstance(X, Design) or lam.size > 1 or not worth_a_gram_matrix(*X.shape):
        design = factored(X)
        targets, centre_y = design.centred_targets(y)
        return coefficients(design, targets, design.total * lam), design.centre, centre_y
    centre_x = X.centred()[1]
    targets, centre_y = centred(y.as_matrix(), X.weights, X.centres)
    a = X.total_weight() * lam

    def careful() -> Array:
        return coefficients(factored(X), targets, a)[0]

    return _direct.coefficients(X, targets, a.reshape(()), careful)[None], centre_x, centre_y


@checked("per_target")
def _fit(X: Problem | Design, y: Table, lam: Array, per_target: bool) -> Fit:
    flat, grid = flat_grid(lam, per_target)
    return make_fit(*fit_flat(X, y, flat), X.intercept, grid, y.values.shape[1:])

"""The ridge estimator."""

from dataclasses import replace
from typing import Any

from jax import Array

from jaxridge import _direct
from jaxridge._arguments import FIT, flat_grid, read_lam
from jaxridge._autodiff import graft
from jaxridge._branching import varying_alike
from jaxridge._centring import Rows, Table
from jaxridge._checks import Shape, checked
from jaxridge._cholesky import worth_a_gram_matrix
from jaxridge._design import Design
from jaxridge._factor import Regression, read_regression, regress, suited_to
from jaxridge._fitted import Fit, make_fit
from jaxridge._problem import Problem
from jaxridge._products import apply
from jaxridge._stream import CrossProducts, Stream
from jaxridge._units import times_square, unit_of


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
    return _fit(X=suited_to(source, lam), y=targets, lam=lam, per_target=bool(per_target))


def coefficients(regression: Regression, a: Array) -> Array:
    """`(L, p, q)`."""
    design, y, along = regression.design, regression.y, regression.along()
    maps = design.maps()
    inverse = design.inverse(maps, a)
    coef = inverse.between(maps.right, along)
    if design.problem.dual or worth_a_gram_matrix(*design.shape):
        return coef
    # On small designs a step of refinement is free, and an intercept may need its last digit.
    descent = apply(maps.read.T, y[None] - apply(design.rows, coef))
    leak = a * (design.basis.stiffness[None, :, None] * inverse.diagonal)
    step = inverse.diagonal * descent - leak * inverse.solve(along)
    return graft(coef + apply(maps.right, step), coef)


def solve_directly(
    problem: Problem,
    y: Table,
    stream: Stream,
    lam: Array,
    products: CrossProducts | None = None,
    count: Array | int = 1,
) -> Array:
    """`(p, q)` for the penalty `count`·λ, given the `stream` and any known `products` of it."""
    if problem.dual:
        # Both branches then read one array, and a gradient gets one array back from them.
        rows = stream.x.whole()
        problem, stream = replace(problem, X=Table(rows)), stream._replace(x=Rows(rows))
    problem, y, stream, lam, products = varying_alike((problem, y, stream, lam, products))

    def careful() -> Array:
        return coefficients(*regress(problem, y).at(lam.reshape(1, 1, 1), count))[0]

    plain, strength = problem, lam.reshape(())
    if problem.tikhonov is not None:
        unit = unit_of(problem.tikhonov)
        plain = replace(problem, tikhonov=problem.tikhonov / unit)
        strength = times_square(strength, unit)
    return _direct.solve(plain, stream, count * strength, products, careful)


def suits_direct_solve(shape: Shape, lam: Array) -> bool:
    return lam.size == 1 and worth_a_gram_matrix(*shape)


@checked("per_target")
def _fit(X: Problem | Design, y: Table, lam: Array, per_target: bool) -> Fit:
    flat, grid = flat_grid(lam, per_target)
    if isinstance(X, Problem) and suits_direct_solve(X.shape, lam):
        stream, centre_x, centre_y = X.stream(y)
        coef = solve_directly(X, y, stream, flat, count=X.total_weight())[None]
    else:
        regression = regress(X, y)
        centre_x, centre_y = regression.design.centre, regression.centre_y
        coef = coefficients(*regression.at(flat))
    return make_fit(coef, centre_x, centre_y, X.intercept, grid, y.values.shape[1:])

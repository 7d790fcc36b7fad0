"""Ridge regression on `Moments`: the fit, and the moments of any fit's residuals."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxridge._absent import harmless
from jaxridge._arguments import flat_grid
from jaxridge._autodiff import derivative_only
from jaxridge._centring import Table, gap
from jaxridge._checks import checked
from jaxridge._design import Design
from jaxridge._factor import regress
from jaxridge._fitted import Fit, make_fit
from jaxridge._linalg import einsum, matmul
from jaxridge._problem import Problem
from jaxridge._products import apply
from jaxridge._root import Root, half_unit


class ResidualMoments(NamedTuple):
    """Mean and variance of y less its prediction (2.4), each `lam.shape + y.shape[1:]`."""

    mean: Array
    var: Array


def training_design(
    moments: Any, intercept: str, tikhonov: Array | None, all_penalised: bool, lam: Array | None
) -> tuple[Design, Array, Array, Array]:
    """The design that these moments stand for, its readᵀy, and the centres it subtracts."""
    root, centres = moments.root, (moments.centre_x, moments.centre_y)
    if root.mass is not None:
        x, y = harmless(root.x, root.mass), harmless(root.y, root.mass)
        problem = Problem(Table(x, centres[0]), root.mass, tikhonov, intercept, all_penalised)
        regression = regress(problem, Table(y, centres[1]), lam)
        return regression.design, regression.along(), regression.design.centre, regression.centre_y
    if intercept == "none":
        centres = jnp.zeros_like(centres[0]), jnp.zeros_like(centres[1])
        root = moments.about(*centres)
    # A design's n is its number of rows, and that of moments is 1.
    problem = Problem(Table(root.x), None, tikhonov, "none", all_penalised)
    regression = regress(problem, Table(root.y), None if lam is None else lam / len(root.x))
    design = regression.design
    design = replace(design, total=design.total / len(root.x), slack=root.slack_xx)
    assert root.slack_xy is not None
    moved = derivative_only(matmul(design.maps().right.T, root.slack_xy))
    return design, regression.along() + moved, *centres


@checked("per_target", "intercept", "all_penalised")
def fit_moments(
    moments: Any,
    lam: Array,
    tikhonov: Array | None,
    per_target: bool,
    intercept: str,
    all_penalised: bool,
) -> Fit:
    flat, grid = flat_grid(lam, per_target)
    root, unit = moments.root, half_unit(moments.root.y)[None]
    slack_xy = None if root.slack_xy is None else root.slack_xy / unit
    root = root._replace(y=root.y / unit, slack_xy=slack_xy)
    scaled = replace(moments, root=root, centre_y=moments.centre_y / unit)
    design, along, *centres = training_design(scaled, intercept, tikhonov, all_penalised, flat)
    design, a = design.at(flat)
    maps = design.maps()
    coef = design.inverse(maps, a).between(maps.right, along)
    return make_fit(
        coef * unit[None], centres[0], centres[1] * unit, intercept, grid, moments.targets
    )


def _balanced(moments: Any, coef: Array) -> tuple[Root, Array, Array]:
    """The root and the coefficients in units whose squares are in range, and the unit of y."""
    root, unit_x, unit_y = moments.root.balanced()
    return root, coef * (unit_x[:, None] / unit_y[None])[None], unit_y


@checked()
def residual_moments_of(moments: Any, fit: Fit) -> ResidualMoments:
    coef = fit.flat_coef()
    mean = gap(moments.centre_y, fit.centre_y.reshape(2, -1))[None]
    mean -= einsum("p,lpq->lq", gap(moments.centre_x, fit.centre_x), coef)
    root, coef, unit = _balanced(moments, coef)
    var = root.squared_error(coef) * unit[None] ** 2 + moments.noise_var.reshape(1, -1)
    return ResidualMoments(mean.reshape(fit.intercept.shape), var.reshape(fit.intercept.shape))


@checked()
def residual_cov_of(moments: Any, fit: Fit, cov_y: Array) -> Array:
    root, coef, unit = _balanced(moments, fit.flat_coef())
    product = matmul(coef.mT, apply(root.xx(), coef) / 2 - root.xy()[None])
    change = (product + product.mT) * (unit[:, None] * unit[None])[None]
    return cov_y.reshape(1, *product.shape[1:]) + change

"""Ridge regression on `Moments`: the fit, and the moments of any fit's residuals."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxridge._data.arguments import flat_grid
from jaxridge._data.checked import checked
from jaxridge._data.moments import MomentArrays
from jaxridge._data.penalty import Penalty
from jaxridge._data.root import Root, half_unit
from jaxridge._data.rows import gap
from jaxridge._estimates.fitted import Fit, make_fit
from jaxridge._estimates.population import population_ridge
from jaxridge._linalg.products import einsum, matmul


class ResidualMoments(NamedTuple):
    """Mean and variance of y less its prediction (2.4), each `lam.shape + y.shape[1:]`."""

    mean: Array
    var: Array


@checked("per_target", "intercept")
def fit_moments(
    moments: MomentArrays,
    lam: Array,
    penalty: Penalty,
    per_target: bool,
    intercept: str,
) -> Fit:
    flat, grid = flat_grid(lam, per_target)
    unit = half_unit(moments.root.y)
    root = moments.root.scaled(jnp.ones_like(moments.centre_x[0]), 1 / unit)
    scaled = replace(moments, root=root, centre_y=moments.centre_y / unit[None])
    ridge, centre_x, centre_y = population_ridge(scaled, intercept, penalty)
    coef, targets = ridge.coef(flat) * unit[None, None], moments.noise_var.shape
    return make_fit(coef, centre_x, centre_y * unit[None], intercept, grid, targets)


def _balanced(moments: MomentArrays, coef: Array) -> tuple[Root, Array, Array]:
    """The root and the coefficients in units whose squares are in range, and the unit of y."""
    root, unit_x, unit_y = moments.root.balanced()
    return root, coef * (unit_x[:, None] / unit_y[None])[None], unit_y


@checked()
def residual_moments_of(moments: MomentArrays, fit: Fit) -> ResidualMoments:
    def variance(coef: Array) -> Array:
        root, coef, unit = _balanced(moments, coef)
        return root.squared_error(coef) * unit[None] ** 2

    mean = gap(moments.centre_y, fit.centre_y.reshape(2, -1))[None]
    mean -= fit.through_coef(partial(einsum, "p,lpq->lq", gap(moments.centre_x, fit.centre_x)))
    var = fit.through_coef(variance) + moments.noise_var.reshape(1, -1)
    return ResidualMoments(mean.reshape(fit.intercept.shape), var.reshape(fit.intercept.shape))


@checked()
def residual_cov_of(moments: MomentArrays, fit: Fit, cov_y: Array) -> Array:
    def change_by(coef: Array) -> Array:
        root, coef, unit = _balanced(moments, coef)
        product = matmul(coef.mT, root.xx_times(coef) / 2 - root.xy()[None])
        return (product + product.mT) * (unit[:, None] * unit[None])[None]

    change = fit.through_coef(change_by)
    return cov_y.reshape(1, *change.shape[1:]) + change

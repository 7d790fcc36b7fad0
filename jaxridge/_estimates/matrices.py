"""The matrices that describe a ridge problem: R_λ, Z_λ, their summaries, and virtual samples."""

import jax.numpy as jnp
from jax import Array

from jaxridge._core.types import ArrayLike, Inputs
from jaxridge._data.arguments import FIT, flat_grid, read_lam
from jaxridge._data.checked import checked
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows, centred
from jaxridge._linalg.arrays import power_of_two, sqrt_or_none, weigh
from jaxridge._linalg.pencil import trace
from jaxridge._solvers.choose import factored, regress
from jaxridge._solvers.design import Design
from jaxridge._solvers.factor import (
    DesignLike,
    problem_of,
    read_regression,
    read_source,
    require_columns,
)

SINGULAR = (
    "the design is singular at this lam, so XᵀX + n·lam·ΓᵀΓ has no inverse: "
    "use lam > 0, and a tikhonov that penalises every direction that X misses"
)


def _read(
    X: DesignLike,
    lam: ArrayLike,
    intercept: str,
    weights: ArrayLike | None,
    tikhonov: ArrayLike | None,
    needs_columns: str | None = None,
) -> Inputs:
    source = read_source(X, intercept, weights, tikhonov)
    if needs_columns:
        require_columns(source, needs_columns)
    return dict(X=source, lam=read_lam(lam, problem_of(source).dtype))


def resolvent(
    X: DesignLike,
    lam: ArrayLike,
    *,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """R_λ = (XᵀX + nλI)⁻¹ of the centred design (2.18): `lam.shape + (p, p)`.

    >>> ridge.resolvent(X, 0.1)[0]
    Array([ 0.131,  0.001, -0.005,  0.038,  0.013], dtype=float32)
    """
    return _resolvent(**_read(X, lam, intercept, weights, tikhonov, "resolvent"))


def shrinkage(
    X: DesignLike,
    lam: ArrayLike,
    *,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """Z_λ = R_λ XᵀX (2.19): `lam.shape + (p, p)`. At `lam = 0` it projects on the row space.

    >>> ridge.shrinkage(X, 0.1)[0]
    Array([ 0.739, -0.002,  0.009, -0.076, -0.026], dtype=float32)
    """
    return _shrinkage(**_read(X, lam, intercept, weights, tikhonov, "shrinkage"))


def dof(
    X: DesignLike,
    lam: ArrayLike,
    *,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """The degrees of freedom, tr Z_λ, not counting the intercept: `lam.shape`.

    >>> ridge.dof(X, 0.0)
    Array(5.000, dtype=float32)
    """
    return _dof(**_read(X, lam, intercept, weights, tikhonov))


def condition_number(
    X: DesignLike,
    lam: ArrayLike,
    *,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """How much the fit can magnify rounding in `X`: `lam.shape`, infinite where singular.

    It is √(maxⱼ Aⱼⱼ (A⁻¹)ⱼⱼ) for A = XᵀX + nλΓᵀΓ: within a factor p of the condition number of
    the centred design stacked on its virtual samples, with columns scaled to unit norm.

    >>> bool(ridge.condition_number(X, 0.1) < 2)
    True
    """
    return _condition_number(**_read(X, lam, intercept, weights, tikhonov, "condition_number"))


def virtual_samples(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Data on which plain least squares gives the ridge coefficients.

    Rows are centred unless `intercept="none"` and multiplied by √weight; then come the k rows of
    √(nλ)·Γ with zero targets. The shapes are `lam.shape + (n + k, p)` and
    `lam.shape + (n + k,) + y.shape[1:]`.

    >>> rows, targets = ridge.virtual_samples(X, y, 0.1)
    >>> bool(jnp.allclose(jnp.linalg.lstsq(rows, targets)[0], ridge.fit(X, y, 0.1).coef))
    True
    """
    source, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    require_columns(source, "virtual_samples")
    return _virtual_samples(X=source, y=targets, lam=read_lam(lam, targets.values.dtype))


def _prepare(X: Problem | Design, lam: Array) -> tuple[Design, Array]:
    return factored(X).at(flat_grid(lam)[0])


@checked(undefined=SINGULAR)
def _resolvent(X: Problem | Design, lam: Array) -> Array:
    design, a = _prepare(X, lam)
    p = X.shape[1]
    return design.resolve(a, jnp.eye(p, dtype=a.dtype)).reshape(*lam.shape, p, p)


@checked()
def _shrinkage(X: Problem | Design, lam: Array) -> Array:
    regression, a = regress(X, None).at(flat_grid(lam)[0])
    design, p = regression.design, X.shape[1]
    maps = design.maps()
    pencil = design.pencil(maps, a)
    return pencil.between(maps.right, regression.loadings()).reshape(*lam.shape, p, p)


@checked()
def _dof(X: Problem | Design, lam: Array) -> Array:
    design, a = _prepare(X, lam)
    maps = design.maps()
    return trace(design.pencil(maps, a), maps.gram).reshape(lam.shape)


@checked()
def _condition_number(X: Problem | Design, lam: Array) -> Array:
    design, a = _prepare(X, lam)
    assert design.problem.penalty.gamma is not None
    virtual, singular = jnp.atleast_2d(design.problem.penalty.gamma), design.is_singular(a)[:, 0]
    units = power_of_two(jnp.maximum(jnp.abs(design.rows).max(0), jnp.abs(virtual).max(0)))
    penalty = a[:, 0] * ((virtual / units[None]) ** 2).sum(0)[None]
    norms = weigh(design.weights, (design.rows / units[None]) ** 2).sum(0)
    inflation = (norms[None] + penalty) * design.resolvent_diagonal(a, units, penalty)
    return jnp.sqrt(jnp.where(singular, jnp.inf, inflation).max(1)).reshape(lam.shape)


@checked()
def _virtual_samples(X: Problem | Design, y: Rows, lam: Array) -> tuple[Array, Array]:
    problem = problem_of(X)
    weights, gamma = problem.weights, problem.penalty.matrix(problem.shape[1], lam.dtype)
    strength = jnp.sqrt(problem.total_weight()) * jnp.sqrt(lam)

    def extend(table: Rows, virtual: Array) -> Array:
        rows = weigh(sqrt_or_none(weights), centred(table, weights, problem.centres)[0])
        scale = jnp.expand_dims(strength, range(lam.ndim, lam.ndim + rows.ndim))
        leading = range(lam.ndim)
        real = jnp.expand_dims(rows, leading) * (1 + 0 * scale)
        return jnp.concatenate([real, scale * jnp.expand_dims(virtual, leading)], lam.ndim)

    return extend(problem.X, gamma), extend(
        y, jnp.zeros((len(gamma), *y.values.shape[1:]), lam.dtype)
    )

"""The matrices that describe a ridge problem: R_λ, Z_λ, their summaries, and virtual samples."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._arguments import FIT, flat_grid, read_lam
from jaxridge._centring import Table, centred
from jaxridge._checks import checked
from jaxridge._design import Design
from jaxridge._factor import factored, read_regression, read_source, regress, suited_to
from jaxridge._inverse import diagonal_of, trace
from jaxridge._linalg import matmul, power_of_two, sqrt_or_none, weigh
from jaxridge._problem import Problem

SINGULAR = (
    "the design is singular at this lam, so XᵀX + n·lam·ΓᵀΓ has no inverse: "
    "use lam > 0, and a tikhonov that penalises every direction that X misses"
)


def _read(X: Any, lam: Any, intercept: str, weights: Any, tikhonov: Any) -> dict[str, Any]:
    source, problem = read_source(X, intercept, weights, tikhonov)
    lam = read_lam(lam, problem.dtype)
    return dict(X=suited_to(source, lam), lam=lam)


def resolvent(
    X: Any, lam: Any, *, intercept: str = FIT, weights: Any = None, tikhonov: Any = None
) -> Array:
    """R_λ = (XᵀX + nλI)⁻¹ of the centred design (2.18): `lam.shape + (p, p)`.

    >>> ridge.resolvent(X, jnp.array([0.1, 1.0])).shape
    (2, 5, 5)
    """
    return _resolvent(**_read(X, lam, intercept, weights, tikhonov))


def shrinkage(
    X: Any, lam: Any, *, intercept: str = FIT, weights: Any = None, tikhonov: Any = None
) -> Array:
    """Z_λ = R_λ XᵀX (2.19): `lam.shape + (p, p)`. At `lam = 0` it projects on the row space.

    >>> ridge.shrinkage(X, 0.1).shape
    (5, 5)
    """
    return _shrinkage(**_read(X, lam, intercept, weights, tikhonov))


def dof(
    X: Any, lam: Any, *, intercept: str = FIT, weights: Any = None, tikhonov: Any = None
) -> Array:
    """The degrees of freedom, tr Z_λ, not counting the intercept: `lam.shape`.

    >>> ridge.dof(X, 0.0)
    Array(5., dtype=float32)
    """
    return _dof(**_read(X, lam, intercept, weights, tikhonov))


def condition_number(
    X: Any, lam: Any, *, intercept: str = FIT, weights: Any = None, tikhonov: Any = None
) -> Array:
    """How much the fit can magnify rounding in `X`: `lam.shape`, infinite where singular.

    It is √(maxⱼ Aⱼⱼ (A⁻¹)ⱼⱼ) for A = XᵀX + nλΓᵀΓ: within a factor p of the condition number of
    the centred design stacked on its virtual samples, with columns scaled to unit norm.

    >>> bool(ridge.condition_number(X, 0.1) < 2)
    True
    """
    return _condition_number(**_read(X, lam, intercept, weights, tikhonov))


def virtual_samples(
    X: Any, y: Any, lam: Any, *, intercept: str = FIT, weights: Any = None, tikhonov: Any = None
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
    return _virtual_samples(X=source, y=targets, lam=read_lam(lam, targets.values.dtype))


def _prepare(X: Problem | Design, lam: Array) -> tuple[Design, Array]:
    return factored(X, lam).at(flat_grid(lam)[0])


@checked(undefined=SINGULAR)
def _resolvent(X: Problem | Design, lam: Array) -> Array:
    design, a = _prepare(X, lam)
    p = X.shape[1]
    return design.resolve(a, jnp.eye(p, dtype=a.dtype)).reshape(*lam.shape, p, p)


@checked()
def _shrinkage(X: Problem | Design, lam: Array) -> Array:
    regression, a = regress(X, None, lam).at(flat_grid(lam)[0])
    design, p = regression.design, X.shape[1]
    maps = design.maps()
    inverse = design.inverse(maps, a)
    return inverse.between(maps.right, regression.loadings()).reshape(*lam.shape, p, p)


@checked()
def _dof(X: Problem | Design, lam: Array) -> Array:
    design, a = _prepare(X, lam)
    maps = design.maps()
    return trace(design.inverse(maps, a), maps.gram).reshape(lam.shape)


@checked()
def _condition_number(X: Problem | Design, lam: Array) -> Array:
    design, a = _prepare(X, lam)
    maps, tikhonov = design.maps(), design.problem.tikhonov
    inverse, singular = design.inverse(maps, a), design.is_singular(a)[:, 0]
    assert tikhonov is not None
    virtual = jnp.atleast_2d(tikhonov)
    units = power_of_two(jnp.maximum(jnp.abs(design.rows).max(0), jnp.abs(virtual).max(0)))
    penalty = a[:, 0] * ((virtual / units[None]) ** 2).sum(0)[None]
    if maps.escape is None:
        right = weigh(units, maps.right)
        spread = diagonal_of(inverse, right, right)
    else:
        kept = diagonal_of(inverse, maps.right, matmul(design.rows.T, maps.read))
        spread = (1 - kept) / jnp.where(penalty == 0, 1, penalty)
    if design.columns is not None:
        # That difference cancels in loose columns.
        loosest = lax.top_k(-design.columns.unseen(), len(maps.gram))[1]
        axes = jax.nn.one_hot(loosest, len(units), dtype=a.dtype) * units[None]
        spread = spread.at[:, loosest].set(design.resolvent_form(a, axes))
    norms = weigh(design.weights, (design.rows / units[None]) ** 2).sum(0)
    inflation = (norms[None] + penalty) * spread
    return jnp.sqrt(jnp.where(singular, jnp.inf, inflation).max(1)).reshape(lam.shape)


@checked()
def _virtual_samples(X: Problem | Design, y: Table, lam: Array) -> tuple[Array, Array]:
    problem = X.problem if isinstance(X, Design) else X
    weights, p = problem.weights, problem.shape[1]
    gamma = jnp.ones(p, lam.dtype) if problem.tikhonov is None else problem.tikhonov
    gamma = jnp.diag(gamma) if gamma.ndim == 1 else gamma
    strength = jnp.sqrt(problem.total_weight()) * jnp.sqrt(lam)

    def extend(table: Table, virtual: Array) -> Array:
        rows = weigh(sqrt_or_none(weights), centred(table, weights, problem.centres)[0])
        scale = jnp.expand_dims(strength, range(lam.ndim, lam.ndim + rows.ndim))
        leading = range(lam.ndim)
        real = jnp.expand_dims(rows, leading) * (1 + 0 * scale)
        return jnp.concatenate([real, scale * jnp.expand_dims(virtual, leading)], lam.ndim)

    return extend(problem.X, gamma), extend(
        y, jnp.zeros((len(gamma), *y.values.shape[1:]), lam.dtype)
    )

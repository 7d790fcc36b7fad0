"""Ridge regression as Bayesian inference, with the prior b ~ N(0, σ² (nλ ΓᵀΓ)⁻¹)."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.checks import as_array, cast, poison
from jaxridge._core.pytrees import pytree, summary
from jaxridge._core.sharding import on_any_mesh
from jaxridge._core.types import ArrayLike, Inputs, Shape
from jaxridge._data.arguments import FIT, flat_grid, read_lam
from jaxridge._data.checked import checked
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows
from jaxridge._estimates.fit import fit_of
from jaxridge._estimates.fitted import Fit
from jaxridge._estimates.matrices import SINGULAR
from jaxridge._estimates.sampling import as_shape
from jaxridge._linalg.arrays import unit_of, weigh
from jaxridge._linalg.autodiff import graft, safe_sqrt
from jaxridge._linalg.lapack import qr
from jaxridge._linalg.products import einsum, matmul
from jaxridge._solvers.choose import regress
from jaxridge._solvers.design import Design
from jaxridge._solvers.factor import DesignLike, kept_in_result, read_regression, require_columns


@pytree
class Posterior:
    """The Gaussian posterior of the coefficients. A fitted intercept has a flat prior.

    >>> ridge.posterior(X, y, 0.1, noise_var=0.01)
    Posterior(mean=float32[5], noise_var=0.01)
    """

    fit: Fit
    noise_var: Array  # shaped like one row of y
    design: Design
    lam: Array  # (L, 1, 1)
    # What predictions lack when the intercept is dropped, `lam.shape + y.shape[1:]`.
    dropped: Array

    def __repr__(self) -> str:
        return summary(self, "mean", "noise_var")

    def checked_inputs(self) -> Inputs:
        return {"posterior": self.lam}

    @property
    def mean(self) -> Array:
        """The ridge coefficients: `lam.shape + (p,) + y.shape[1:]`.

        >>> ridge.posterior(X, y, 0.1, noise_var=0.01).mean
        Array([0.715, 0.937, 0.973, 0.771, 0.927], dtype=float32)
        """
        return self.fit.coef

    @property
    def cov(self) -> Array:
        """σ² R_λ for each target: `lam.shape + (p, p) + y.shape[1:]`.

        >>> ridge.posterior(X, y, 0.1, noise_var=1).cov[0]
        Array([ 0.131,  0.001, -0.005,  0.038,  0.013], dtype=float32)
        """
        require_columns(self.design, "cov")
        return _cov(self)

    def predict(self, X: ArrayLike) -> Array:
        """The posterior mean at the m rows of `X`: `lam.shape + (m,) + y.shape[1:]`.

        >>> ridge.posterior(X, y, 0.1, noise_var=0.01).predict(X[:3])
        Array([ 0.154,  0.666, -4.013], dtype=float32)
        """
        return self.fit.predict(X)

    def predictive_variance(self, X: ArrayLike, *, include_noise: bool = True) -> Array:
        """The variance of a new y at each row of `X`, or of E[y | x] without the noise.

        >>> ridge.posterior(X, y, 0.1, noise_var=0.01).predictive_variance(X[:3])
        Array([0.011, 0.012, 0.014], dtype=float32)
        """
        require_columns(self.design, "predictive_variance")
        rows, shape = self.fit.read_rows(X)
        found = _predictive_variance(posterior=self, X=rows, include_noise=bool(include_noise))
        return self.fit.shaped(found, shape)

    def expected_error(self, X: ArrayLike) -> Array:
        """The mean squared error on unlabelled rows `X`, averaged over the posterior.

        Its shape is `lam.shape + y.shape[1:]`. Use it as a diagnostic under covariate shift. It
        rests on the prior and on a linear truth, and in directions that the training rows miss
        it is the prior alone.

        >>> belief = ridge.posterior(X, y, 0.1, noise_var=0.01)
        >>> bool(belief.expected_error(X + 3) > belief.expected_error(X))
        True
        """
        X = as_array("X", X)
        variance = self.predictive_variance(X.reshape(math.prod(X.shape[:-1]), *X.shape[-1:]))
        if variance.size == 0:
            raise ValueError("X is empty: a mean error needs at least one row")
        rows = len(self.fit.layout()[0])
        unit = unit_of(variance, rows)
        return (variance / unit).mean(rows) * unit.squeeze(rows) + self.dropped**2

    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Draws of the coefficients: `shape + mean.shape`.

        >>> ridge.posterior(X, y, 0.1, noise_var=0.01).sample(jax.random.key(0), (100,)).mean(0)
        Array([0.719, 0.935, 0.972, 0.773, 0.928], dtype=float32)
        """
        require_columns(self.design, "sample")
        return _sample(self, key, as_shape(shape))


def posterior(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    noise_var: ArrayLike,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Posterior:
    """The posterior whose mean is the ridge fit and whose covariance is `noise_var` · R_λ.

    Args:
        noise_var: A scalar or `(q,)`. A row of weight w has variance `noise_var / w`.

    >>> ridge.posterior(X, y, 0.1, noise_var=1).cov[0]
    Array([ 0.131,  0.001, -0.005,  0.038,  0.013], dtype=float32)
    """
    source, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    shape, dtype = targets.values.shape, targets.values.dtype
    noise = cast("noise_var", noise_var, dtype)
    if noise.shape not in [(), shape[1:]]:
        raise ValueError(
            f"noise_var has shape {noise.shape}, but y has shape {shape}, so it must be a scalar "
            "or one per target; for variances s by row pass weights = noise_var / s"
        )
    lam = read_lam(lam, dtype)
    return _posterior(X=source, y=targets, lam=lam, noise_var=noise)


@checked(undefined=SINGULAR)
def _posterior(X: Problem | Design, y: Rows, lam: Array, noise_var: Array) -> Posterior:
    (flat, grid), targets = flat_grid(lam), y.values.shape[1:]
    regression = regress(X, y)
    design = regression.design
    balanced, a = regression.at(flat)
    flat, a = poison((flat, a), ~balanced.design.is_singular(a))
    fit, whole = (fit_of(balanced, a, x, grid, targets) for x in (design.intercept, "fit"))
    dropped = whole.intercept - fit.intercept
    noise_var = jnp.broadcast_to(noise_var, targets)
    return Posterior(fit, noise_var, kept_in_result(design, lam), flat, dropped)


def _times_noise(posterior: Posterior, unit: Array, level: Array | int = 1) -> Array:
    """`(L, ...)` for noise of this `level`, as `lam.shape + (...) + y.shape[1:]`."""
    grid, _, targets = posterior.fit.layout()
    scaled = einsum("...,q->...q", unit, posterior.noise_var.reshape(-1) / level)
    return scaled.reshape(grid + unit.shape[1:] + targets)


@jax.jit
def _cov(posterior: Posterior) -> Array:
    design, a = posterior.design.at(posterior.lam)
    # R alone may be out of range where σ²R is not.
    level = unit_of(jnp.sqrt(posterior.noise_var))
    resolvent = design.resolve(a, level * jnp.eye(design.shape[1], dtype=a.dtype))
    return _times_noise(posterior, resolvent, level)


@checked("include_noise")
def _predictive_variance(posterior: Posterior, X: Rows, include_noise: bool) -> Array:
    design, a = posterior.design.at(posterior.lam)
    unit = design.resolvent_form(a, X.relative_to(design.centre))
    return _times_noise(
        posterior, unit + int(design.problem.centres) / design.total + int(include_noise)
    )


def _by_rows(design: Design, a: Array, key: Array, count: int) -> Array:
    """R (Xᵀ√W ε + √a Γᵀ η) has covariance R, and needs no p×p factor: `(L, p, count)`."""
    (n, p), gamma = design.shape, design.problem.penalty.gamma
    assert gamma is not None
    noise = jax.random.normal(key, (n + (p if gamma.ndim == 1 else len(gamma)), count), a.dtype)
    root = None if design.weights is None else safe_sqrt(design.weights)
    data = matmul(design.rows.T, weigh(root, noise[:n]))
    prior = design.problem.penalty.transposed().apply(noise[n:])
    return design.resolve(a, data) + safe_sqrt(a) * design.resolve(a, prior)


def _by_cholesky(design: Design, a: Array, key: Array, count: int) -> Array:
    """The same from p numbers a draw. A QR finds R's Cholesky factor without forming R."""
    maps = design.maps()
    pencil = design.pencil(maps, a)
    spread = jnp.sqrt(pencil.diagonal)
    Q, T = jax.vmap(qr)(spread * maps.right.T[None])
    signs = jnp.where(jnp.diagonal(T, axis1=1, axis2=2) < 0, -1, 1).astype(a.dtype)
    whitening, T = Q * signs[:, None] / spread, signs[..., None] * T
    # The identity, with the derivatives of R.
    unit = matmul(whitening.mT, pencil.solve(whitening))
    lower = graft(T.mT, matmul(T.mT, lax.map(jnp.linalg.cholesky, unit)))
    noise = jax.random.normal(key, (design.shape[1], count), a.dtype)
    return matmul(lax.collapse(lower, 0, 2), noise).reshape(len(a), -1, count)


@jax.jit(static_argnames="shape")
def _sample(posterior: Posterior, key: Array, shape: Shape) -> Array:
    design, a = posterior.design.at(posterior.lam)
    (n, p), q = design.shape, posterior.noise_var.size
    count = math.prod(shape) * q
    draw = _by_cholesky if n > p and n * count > len(a) * p**2 else _by_rows
    unit = on_any_mesh(partial(draw, count=count))(design, a, key).reshape(len(a), p, -1, q)
    draws = einsum("lpsq,q->slpq", unit, safe_sqrt(posterior.noise_var.reshape(-1)))
    draws = draws.reshape(shape + posterior.mean.shape)
    return draws + jnp.broadcast_to(posterior.mean, draws.shape)

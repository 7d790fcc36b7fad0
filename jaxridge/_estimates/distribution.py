"""The law of the ridge estimator over the training noise: Theorem 2.3 and Corollary 2.6."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxridge._core.checks import cast, is_traced, poison, require_shape
from jaxridge._core.pytrees import hidden_field, pytree, static_field
from jaxridge._core.types import ArrayLike, Inputs, Shape
from jaxridge._data.arguments import FIT, flat_grid, read_lam
from jaxridge._data.checked import checked
from jaxridge._data.problem import Problem
from jaxridge._data.root import is_covariance
from jaxridge._data.rows import Rows
from jaxridge._estimates.sampling import as_shape, covariance_root
from jaxridge._linalg.arrays import unit_of
from jaxridge._linalg.autodiff import safe_sqrt
from jaxridge._linalg.products import einsum, matmul
from jaxridge._solvers.choose import regress
from jaxridge._solvers.design import Design
from jaxridge._solvers.factor import DesignLike, kept_in_result, read_regression, require_columns


@pytree
class EstimatorDistribution:
    """The matrix normal law Cov(coef[i, s], coef[j, t]) = row_cov[i, j] · col_cov[s, t].

    `mean` is shaped like `Fit.coef`. `col_cov` is `(q, q)`, or a scalar for a single target.

    >>> ridge.estimator_distribution(X, mean, 0.1, noise_cov=0.01)
    EstimatorDistribution(mean=float32[5], col_cov=0.01)
    """

    mean: Array
    col_cov: Array
    # `lam.shape + (p, k)`: coef = gain UᵀW y, with the U of the design's basis.
    gain: Array = hidden_field()
    noise_gram: Array = hidden_field()  # UᵀW²U
    design: Design = hidden_field()
    target_axes: int = static_field(repr=False)

    def checked_inputs(self) -> Inputs:
        return {"law": self.mean}

    @property
    def row_cov(self) -> Array:
        """Z_λ R_λ, `lam.shape + (p, p)`; singular when p ≥ n.

        >>> ridge.estimator_distribution(X, Y, 0.1, noise_cov=0.01).row_cov[0]
        Array([ 0.093,  0.001, -0.002,  0.022,  0.009], dtype=float32)
        """
        return _row_cov(self)

    @property
    def std(self) -> Array:
        """Each coefficient's standard deviation, shaped like `mean`.

        >>> ridge.estimator_distribution(X, Y, 0.1, noise_cov=0.01).std[0, :3]
        Array([0.031, 0.031, 0.031], dtype=float32)
        """
        return _std(self)

    def bias(self, coef: ArrayLike) -> Array:
        """`mean` less true coefficients: B_λ in Theorem 2.3, B in Corollary 2.6.

        >>> ridge.estimator_distribution(X, mean, 0.1, noise_cov=0.01).bias(jnp.ones(5))
        Array([-0.356, -0.086, -0.025, -0.206, -0.076], dtype=float32)
        """
        return self.mean - self._read_coef(coef)

    def interval(
        self, level: ArrayLike = 0.95, *, around: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """Lower and upper ends that hold each estimated coefficient with probability `level`.

        Put `around` a fitted `coef`, they are confidence intervals for `mean`; around
        `coef - bias(B)`, for B.

        >>> lower, upper = ridge.estimator_distribution(X, mean, 0.1, noise_cov=0.01).interval(0.9)
        >>> bool((lower < upper).all())
        True
        """
        level = cast("level", level, self.mean.dtype)
        require_shape("level", level.shape, [()], "it is one probability")
        if not is_traced(level) and not 0 < float(level) < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, not {float(level):g}")
        middle = self.mean if around is None else self._read_coef(around)
        return _interval(self, middle, level)

    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Draws of the coefficients: `shape + mean.shape`.

        >>> law = ridge.estimator_distribution(X, mean, 0.1, noise_cov=0.01)
        >>> law.sample(jax.random.key(0), (100,)).mean(0)
        Array([0.637, 0.913, 0.975, 0.793, 0.923], dtype=float32)
        """
        return _sample(self, key, as_shape(shape))

    def _read_coef(self, coef: ArrayLike) -> Array:
        coef, shape = cast("coef", coef, self.mean.dtype), self.mean.shape
        allowed = [shape, shape[len(shape) - 1 - self.target_axes :]]
        require_shape("coef", coef.shape, allowed, f"mean has shape {shape}")
        return jnp.broadcast_to(coef, shape)


def estimator_distribution(
    X: DesignLike,
    mean: ArrayLike,
    lam: ArrayLike,
    *,
    noise_cov: ArrayLike,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> EstimatorDistribution:
    """The distribution of the coefficients, given `X`, when y is `mean` plus Gaussian noise.

    Args:
        noise_cov: The covariance of one row's noise: `(q, q)`, a diagonal `(q,)` or a scalar.

    >>> ridge.estimator_distribution(X, Y, 0.1, noise_cov=jnp.eye(3)).row_cov[0]
    Array([ 0.093,  0.001, -0.002,  0.022,  0.009], dtype=float32)
    """
    source, targets = read_regression(X, "mean", mean, intercept, weights, tikhonov)
    require_columns(source, "estimator_distribution")
    shape, dtype = targets.values.shape, targets.values.dtype
    noise = cast("noise_cov", noise_cov, dtype)
    require_shape(
        "noise_cov", noise.shape, [(), shape[1:], 2 * shape[1:]], f"mean has shape {shape}"
    )
    lam = read_lam(lam, dtype)
    return _distribution(X=source, mean=targets, lam=lam, noise_cov=noise)


@checked(undefined="noise_cov is not a covariance: it is negative, indefinite or asymmetric")
def _distribution(
    X: Problem | Design, mean: Rows, lam: Array, noise_cov: Array
) -> EstimatorDistribution:
    (flat, grid), targets = flat_grid(lam), mean.values.shape[1:]
    regression = regress(X, mean)
    design, a = regression.design.at(flat)
    maps = design.maps()
    if noise_cov.ndim == 2:
        valid = is_covariance(noise_cov)
    else:
        valid = (noise_cov >= 0).all()
        noise_cov = jnp.diag(jnp.broadcast_to(noise_cov, targets)) if targets else noise_cov
    pencil = design.pencil(maps, poison(a, valid))
    return EstimatorDistribution(
        pencil.between(maps.right, regression.along()).reshape(*grid, -1, *targets),
        poison(noise_cov, valid),
        pencil.after(maps.right).reshape(grid + maps.right.shape),
        design.noise_gram(maps, None),
        kept_in_result(regression.design, lam),
        len(targets),
    )


def _gains(law: EstimatorDistribution) -> tuple[Array, Array, Array]:
    """gain · noise_gram and gain with each row in its own unit, and the units. Laws may be many."""
    units = unit_of(law.gain, -1)
    gain = law.gain / units
    rows = gain.reshape(*law.noise_gram.shape[:-2], -1, gain.shape[-1])
    return matmul(rows, law.noise_gram).reshape(gain.shape), gain, units


@jax.jit
def _row_cov(law: EstimatorDistribution) -> Array:
    spread, gain, units = _gains(law)
    return units * matmul(spread, gain.mT) * units.mT


@jax.jit
def _std(law: EstimatorDistribution) -> Array:
    spread, gain, units = _gains(law)
    rows = safe_sqrt((spread * gain).sum(-1)) * units[..., 0]
    if law.target_axes == 0:
        return rows * safe_sqrt(law.col_cov)
    return einsum("...p,q->...pq", rows, safe_sqrt(jnp.diagonal(law.col_cov)))


@jax.jit
def _interval(law: EstimatorDistribution, middle: Array, level: Array) -> tuple[Array, Array]:
    half = -ndtri((1 - poison(level, level > 0)) / 2) * law.std
    return middle - half, middle + half


@jax.jit(static_argnames="shape")
def _sample(law: EstimatorDistribution, key: Array, shape: Shape) -> Array:
    root = covariance_root(jnp.atleast_2d(law.col_cov))
    gain = law.gain.reshape(-1, *law.gain.shape[-2:])
    noise = jax.random.normal(key, (*shape, law.design.shape[0], len(root)), gain.dtype)
    along = einsum("nk,...nq->...kq", law.design.maps().weighted, matmul(noise, root))
    draws = einsum("lpk,...kq->...lpq", gain, along).reshape(shape + law.mean.shape)
    return draws + jnp.broadcast_to(law.mean, draws.shape)

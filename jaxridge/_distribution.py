"""The law of the ridge estimator over the training noise: Theorem 2.3 and Corollary 2.6."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxridge._arguments import FIT, flat_grid, read_lam
from jaxridge._autodiff import safe_sqrt
from jaxridge._centring import Table
from jaxridge._checks import Shape, cast, checked, is_traced, poison, require_shape
from jaxridge._design import Design
from jaxridge._factor import kept_in_result, read_regression, regress, suited_to
from jaxridge._linalg import einsum, matmul
from jaxridge._problem import Problem
from jaxridge._results import hidden_field, pytree, static_field
from jaxridge._root import is_covariance
from jaxridge._sampling import as_shape, covariance_root
from jaxridge._units import unit_of


@pytree
class EstimatorDistribution:
    """The matrix normal law Cov(coef[i, s], coef[j, t]) = row_cov[i, j] · col_cov[s, t].

    `mean` is shaped like `Fit.coef`. `col_cov` is `(q, q)`, or a scalar for a single target.

    >>> ridge.estimator_distribution(X, mean, 0.1, noise_cov=0.01)
    EstimatorDistribution(mean=float32[5], col_cov=0.01)
    """

    mean: Array
    col_cov: Array
    # coef = gain readᵀ y, with `lam.shape + (p, k)` here and the `read` of the design's basis.
    gain: Array = hidden_field()
    noise_gram: Array = hidden_field()  # readᵀ read
    design: Design = hidden_field()
    target_axes: int = static_field(repr=False)

    def checked_inputs(self) -> dict[str, Any]:
        return {"law": self.mean}

    @property
    def row_cov(self) -> Array:
        """Z_λ R_λ, `lam.shape + (p, p)`; singular when p ≥ n.

        >>> ridge.estimator_distribution(X, Y, 0.1, noise_cov=0.01).row_cov.shape
        (5, 5)
        """
        return _row_cov(self)

    @property
    def std(self) -> Array:
        """Each coefficient's standard deviation, shaped like `mean`.

        >>> ridge.estimator_distribution(X, Y, 0.1, noise_cov=0.01).std.shape
        (5, 3)
        """
        return _std(self)

    def bias(self, coef: Any) -> Array:
        """`mean` less true coefficients: B_λ in Theorem 2.3, B in Corollary 2.6.

        >>> ridge.estimator_distribution(X, mean, 0.1, noise_cov=0.01).bias(jnp.ones(5)).shape
        (5,)
        """
        return self.mean - self._read_coef(coef)

    def interval(self, level: Any = 0.95, *, around: Any = None) -> tuple[Array, Array]:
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
        >>> law.sample(jax.random.key(0), (100,)).shape
        (100, 5)
        """
        return _sample(self, key, as_shape(shape))

    def _read_coef(self, coef: Any) -> Array:
        coef, shape = cast("coef", coef, self.mean.dtype), self.mean.shape
        allowed = [shape, shape[len(shape) - 1 - self.target_axes :]]
        require_shape("coef", coef.shape, allowed, f"mean has shape {shape}")
        return jnp.broadcast_to(coef, shape)


def estimator_distribution(
    X: Any,
    mean: Any,
    lam: Any,
    *,
    noise_cov: Any,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> EstimatorDistribution:
    """The distribution of the coefficients, given `X`, when y is `mean` plus Gaussian noise.

    `mean` is `(n,)` or `(n, q)`. `noise_cov` is the covariance of one row's noise: `(q, q)`, a
    diagonal `(q,)` or a scalar.

    >>> ridge.estimator_distribution(X, Y, 0.1, noise_cov=jnp.eye(3)).row_cov.shape
    (5, 5)
    """
    source, targets = read_regression(X, "mean", mean, intercept, weights, tikhonov)
    shape, dtype = targets.values.shape, targets.values.dtype
    noise = cast("noise_cov", noise_cov, dtype)
    require_shape(
        "noise_cov", noise.shape, [(), shape[1:], 2 * shape[1:]], f"mean has shape {shape}"
    )
    lam = read_lam(lam, dtype)
    return _distribution(X=suited_to(source, lam), mean=targets, lam=lam, noise_cov=noise)


@checked(undefined="noise_cov is not a covariance: it is negative, indefinite or asymmetric")
def _distribution(
    X: Problem | Design, mean: Table, lam: Array, noise_cov: Array
) -> EstimatorDistribution:
    (flat, grid), targets = flat_grid(lam), mean.values.shape[1:]
    regression = regress(X, mean, flat)
    design, a = regression.design.at(flat)
    maps = design.maps()
    if noise_cov.ndim == 2:
        valid = is_covariance(noise_cov)
    else:
        valid = (noise_cov >= 0).all()
        noise_cov = jnp.diag(jnp.broadcast_to(noise_cov, targets)) if targets else noise_cov
    inverse = design.inverse(maps, poison(a, valid))
    return EstimatorDistribution(
        inverse.between(maps.right, regression.along()).reshape(*grid, -1, *targets),
        poison(noise_cov, valid),
        inverse.after(maps.right).reshape(grid + maps.right.shape),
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
    along = einsum("nk,...nq->...kq", law.design.maps().read, matmul(noise, root))
    draws = einsum("lpk,...kq->...lpq", gain, along).reshape(shape + law.mean.shape)
    return draws + jnp.broadcast_to(law.mean, draws.shape)

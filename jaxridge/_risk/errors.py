"""The exact training and testing error: Theorems 3.1 and 3.3, in square-root form."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxridge._core.pytrees import pytree
from jaxridge._core.types import ArrayLike, Inputs
from jaxridge._data.arguments import FIT, flat_grid, read_lam, read_noise
from jaxridge._data.checked import checked
from jaxridge._data.problem import Problem
from jaxridge._data.root import Root
from jaxridge._data.rows import Rows
from jaxridge._estimates.moments import Moments, require_moments
from jaxridge._linalg.arrays import power_of_two, times_square, weigh
from jaxridge._linalg.autodiff import not_negative, safe_sqrt
from jaxridge._linalg.chunks import map_penalties
from jaxridge._linalg.pencil import Pencil, trace_of_sandwich
from jaxridge._linalg.products import apply, einsum, matmul
from jaxridge._solvers.choose import regress
from jaxridge._solvers.design import Design, Regression
from jaxridge._solvers.factor import DesignLike, read_regression
from jaxridge._solvers.residuals import Residuals


@pytree
class Errors:
    """Mean squared errors, exact over the noise: `test = bias2 + variance + noise`.

    All five fields have one shape, `lam.shape + mean.shape[1:]`. `bias2` is the test error of
    the mean fit without test noise, `variance` is what training noise adds to it, and `noise`
    is the test population's `noise_var`.

    >>> ridge.errors(X, mean, jnp.array([0.1, 1.0]), noise_var=0.01, test=population).test
    Array([0.197, 1.709], dtype=float32)
    """

    train: Array
    test: Array
    bias2: Array
    variance: Array
    noise: Array


def errors(
    X: DesignLike,
    mean: ArrayLike,
    lam: ArrayLike,
    *,
    noise_var: ArrayLike,
    test: Moments,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Errors:
    """The expected training and testing error of the ridge fit on this design.

    >>> ridge.errors(X, mean, 0.1, noise_var=0.01, test=population)
    Errors(train=0.06..., test=0.1..., bias2=0.1..., variance=0.00..., noise=0.01)
    """
    return _errors(**_read(X, mean, lam, noise_var, test, intercept, weights, tikhonov))


def error_spread(
    X: DesignLike,
    mean: ArrayLike,
    lam: ArrayLike,
    *,
    noise_var: ArrayLike,
    test: Moments,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """The standard deviation of the test error over Gaussian training noise, given `X`.

    Arguments and shape are those of `errors(...).test`, which is the mean.

    >>> ridge.error_spread(X, mean, 0.1, noise_var=0.01, test=population)
    Array(0.028, dtype=float32)
    """
    return _error_spread(**_read(X, mean, lam, noise_var, test, intercept, weights, tikhonov))


def _read(
    X: DesignLike,
    mean: ArrayLike,
    lam: ArrayLike,
    noise_var: ArrayLike,
    test: Moments,
    intercept: str,
    weights: ArrayLike | None,
    tikhonov: ArrayLike | None,
) -> Inputs:
    source, targets = read_regression(X, "mean", mean, intercept, weights, tikhonov)
    shape, dtype = targets.values.shape, targets.values.dtype
    require_moments(
        "test", test, source.shape[1], shape[1:], f"X has shape {source.shape} and mean {shape}"
    )
    noise = read_noise(noise_var, "mean", shape, dtype)
    lam, test = read_lam(lam, dtype), test.astype(dtype)
    return dict(X=source, mean=targets, lam=lam, noise_var=noise, test=test)


def _in_own_units(
    mean: Rows, noise_var: Array, test: Moments
) -> tuple[Rows, Array, Moments, Array]:
    """The same with each target of about size 1, and the units `(1, q)` that make it so."""
    root, q = test.root, len(test.root.rest)
    by_row = noise_var.ndim == mean.values.ndim
    variances = root.rest, noise_var.max(0) if by_row else noise_var
    sizes = [jnp.abs(y).reshape(-1, q).max(0) for y in (mean.values, root.y, test.centre_y)]
    sizes += [jnp.sqrt(variance).reshape(-1) for variance in variances]
    units = power_of_two(reduce(jnp.maximum, sizes))[None]

    each = 1 / units.reshape(test.targets)
    mean = jax.tree.map(lambda y: y * each[None], Rows(mean.values, mean.origin))
    root = root._replace(
        y=root.y / units,
        rest=times_square(root.rest, 1 / units[0]),
        tangent_xy=None if root.tangent_xy is None else root.tangent_xy / units,
    )
    noise_var = times_square(noise_var, each[None] if by_row else each)
    return mean, noise_var, replace(test, root=root, centre_y=test.centre_y / units), units


class _Population(NamedTuple):
    """Test moments in the design's basis, about the point that predictions start from."""

    root: Root  # its last row is the mean
    # Whether predictions include the mean of the training targets, and so its noise.
    adds_mean: bool


def _tested_on(design: Design, test: Moments, centre_y: Array) -> _Population:
    fitted = design.intercept == "fit"
    centres = (design.centre, centre_y) if fitted else (0 * design.centre, 0 * centre_y)
    root = test.about(*centres, design.maps().right)
    return _Population(root._replace(x=design.seen(root.x)), fitted)


def _origin(design: Design, centre_y: Array) -> _Population:
    """The point x = 0, y = 0. The squared error there is what dropping the intercept adds."""
    x, y = -design.centre.sum(0, keepdims=True), -centre_y.sum(0, keepdims=True)
    return _Population(
        Root(design.seen(matmul(x, design.maps().right)), y, jnp.zeros_like(y[0])), True
    )


def _mean_noise(design: Design, pencil: Pencil, noise: Array | None) -> tuple[Array, Array]:
    """The variance of the training mean, and its covariance `(L, k)` with the solution."""
    shares = design.shares()
    if noise is None and design.weights is None:
        return (shares**2).sum(), jnp.zeros_like(pencil.diagonal[..., 0])
    cross = matmul(design.maps().weighted.T, weigh(noise, shares)[:, None])
    return weigh(noise, shares**2).sum(), pencil.solve(cross)[..., 0]


def _variance(design: Design, a: Array, population: _Population, noise: Array | None) -> Array:
    """What noise of these variances in the training rows, or of 1, adds to the error: `(L,)`."""
    maps = design.maps()
    pencil = design.pencil(maps, a)
    diagonal = noise is None and design.weights is None
    variance = trace_of_sandwich(
        pencil, design.noise_gram(maps, noise), population.root.xx(), diagonal
    )
    if population.adds_mean:
        own, shared = _mean_noise(design, pencil, noise)
        variance += own + 2 * matmul(shared, population.root.x[-1])
    return not_negative(variance)


def _per_target(
    of_noise: Callable[[Array | None], Array], noise_var: Array, test: Moments
) -> Array:
    """Apply `of_noise`, which takes one target's variances by row or None for 1, to all."""
    if noise_var.ndim <= len(test.targets):
        return of_noise(None)[..., None] * noise_var.reshape(1, -1)
    return jax.vmap(of_noise, 1, -1)(noise_var.reshape(len(noise_var), -1))


def exact_errors(
    regression: Regression, lam: Array, noise_var: Array, test: Moments
) -> tuple[Array, Array, Array]:
    """Training error, squared bias and variance, each `(L, q)`, for a flat grid."""
    regression, a = regression.at(lam)
    design, y, centre_y, _ = regression
    maps, residuals, along = design.maps(), Residuals.of(regression), regression.along()
    population, origin = _tested_on(design, test, centre_y), _origin(design, centre_y)

    def biases(a: Array) -> tuple[Array, Array]:
        x = design.pencil(maps, a).solve(along)
        train = residuals.sum_of_squares(a)[:, 0] / design.total
        if design.intercept == "drop":
            train += origin.root.squared_error(x)
        return train, population.root.squared_error(x)

    def training_noise(noise: Array | None) -> Array:
        train = residuals.noise_energy(a, noise)[:, 0, 0] / design.total
        return train + _variance(design, a, origin, noise) if design.intercept == "drop" else train

    numbers = (len(population.root.x) + len(along)) * y.shape[1]
    train, bias2 = map_penalties(biases, a, numbers, more_for_derivatives=y.size)
    train += _per_target(training_noise, noise_var, test)
    variance = _per_target(lambda noise: _variance(design, a, population, noise), noise_var, test)
    return train, bias2, jnp.broadcast_to(variance, bias2.shape)


def assemble(train: Array, bias2: Array, variance: Array, noise: Array) -> Errors:
    # The product carries a NaN, which marks bad input, into the one field that no λ enters.
    noise = jnp.broadcast_to(noise, bias2.shape) + 0 * jnp.minimum(bias2, 1)
    return Errors(train, bias2 + variance + noise, bias2, variance, noise)


@checked()
def _errors(X: Problem | Design, mean: Rows, lam: Array, noise_var: Array, test: Moments) -> Errors:
    flat, grid = flat_grid(lam)
    mean, noise_var, scaled_test, units = _in_own_units(mean, noise_var, test)
    parts = exact_errors(regress(X, mean), flat, noise_var, scaled_test)
    train, bias2, variance = (times_square(x, units).reshape(grid + test.targets) for x in parts)
    return assemble(train, bias2, variance, test.noise_var)


@checked()
def _error_spread(
    X: Problem | Design, mean: Rows, lam: Array, noise_var: Array, test: Moments
) -> Array:
    """The error is quadratic in the Gaussian vector u = (solution, training mean).

    With C the second moments of what multiplies u, g the error's half gradient and V the
    covariance of u, its variance is 4 gᵀVg + 2 tr(CVCV).
    """
    flat, grid = flat_grid(lam)
    mean, noise_var, test, units = _in_own_units(mean, noise_var, test)
    regression, a = regress(X, mean).at(flat)
    (design, y, centre_y, _), along = regression, regression.along()
    maps, (root, adds_mean) = design.maps(), _tested_on(design, test, centre_y)
    xx, xy, mean_x, mean_y = root.xx(), root.xy(), root.x[-1], root.y[-1]
    second = _bordered(xx[None], mean_x[None], jnp.ones_like(mean_x[0]))[0]

    def spread(a: Array) -> Array:
        pencil = design.pencil(maps, a)
        x = pencil.solve(along)
        slope_x = apply(xx, x) - xy[None]
        slope = jnp.concatenate(
            [slope_x, (einsum("k,lkq->lq", mean_x, x) - mean_y[None])[:, None]], 1
        )

        def terms(noise: Array | None, slope: Array) -> tuple[Array, Array]:
            own, shared = (term * int(adds_mean) for term in _mean_noise(design, pencil, noise))
            cov = _bordered(pencil.sandwich(design.noise_gram(maps, noise)), shared, own)
            product = apply(second, cov)
            quadratic = 2 * (product * product.mT).sum((1, 2))
            return 4 * (slope * matmul(cov, slope)).sum(1), quadratic[:, None]

        if noise_var.ndim < mean.values.ndim:
            linear, quadratic = terms(None, slope)
            noise = noise_var.reshape(1, -1)
            return noise * linear + noise**2 * quadratic
        by_row = noise_var.reshape(len(y), -1)
        linear, quadratic = jax.vmap(terms, (1, 2), 1)(by_row, slope[..., None])
        return (linear + quadratic)[..., 0]

    variance = map_penalties(spread, a, len(xx) * (len(xx) + y.shape[1]))
    return times_square(safe_sqrt(variance), units).reshape(grid + test.targets)


def _bordered(matrices: Array, edges: Array, corner: Array) -> Array:
    """`(L, k, k)` grown by a symmetric last row and column."""
    last = jnp.concatenate([edges, jnp.broadcast_to(corner, (len(edges), 1))], 1)
    return jnp.concatenate([jnp.concatenate([matrices, edges[:, None]], 1), last[..., None]], 2)

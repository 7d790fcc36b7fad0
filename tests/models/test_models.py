"""Models see their functions as they are now, in any units, and integrate them or refuse."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytest import approx

from jaxridge import models

KEY = jax.random.key(0)


def close(got, want, dtype, scale=1):
    tolerance = scale * (3e-5 if dtype is np.float32 else 1e-9)
    assert_allclose(got, want, rtol=tolerance, atol=tolerance * np.abs(want).max())


def bell(x):
    return jnp.exp(-x * x / 2)


@pytest.mark.slow
def test_functions_are_read_at_every_call():
    def f(x):
        return jnp.sin(k * x)

    def basis(x):
        return x[:, None] ** k

    def pdf(x):
        return x**k

    k = 1
    model, density = models.Additive(f, basis, 0.1), models.Density(pdf, 0, 1)
    for k in (1, 3):
        assert model.moments().var_y.item() == approx(0.5 - np.sin(2 * k) / (4 * k), rel=1e-5)
        assert model.features([1.0]).item() == approx((2 * k + 1) ** 0.5, rel=1e-5)
        nodes, weights = density.quadrature()
        assert (weights @ nodes).item() == approx((k + 1) / (k + 2), rel=1e-5)
        assert_allclose(density.sample(KEY, 9), jax.random.uniform(KEY, 9) ** (1 / (k + 1)), 1e-4)


def test_new_functions_compile_nothing(caplog):
    def use(k):
        density = models.Density(lambda x: jnp.exp(k * x), -1, 1)
        model = models.Polynomial(lambda x: jnp.sin(k * x), 3, 0.1, density=density)
        return model.moments(), model.sample(KEY, 9)

    use(1.0)
    with jax.log_compiles():
        use(2.0)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(exponent=st.floats(-30, 30), normal=st.booleans())
def test_polynomials_do_not_depend_on_the_units_of_xi(exponent, normal):
    def results(unit):
        density = (models.Normal if normal else models.Uniform)(0, unit)
        model = models.Polynomial(lambda x: jnp.sin(x / unit), 12, 0.1, density=density)
        moments = model.moments()
        return moments.cov_x, moments.cov_xy, model.sample(KEY, 9)[0]

    for got, want in zip(results(10**exponent), results(1.0), strict=True):
        close(got, want, np.float32)


def test_high_powers_under_a_normal(dtype):
    degree = 40 if dtype is np.float32 else 120
    model = models.Polynomial(jnp.sin, degree, 0.1, density=models.Normal(0, 100))
    half, whole = (math.prod(range(1, k, 2)) for k in (degree, 2 * degree))
    want = (9**degree - half) / math.isqrt(whole - half**2)
    close(model.features([900.0])[0, -1], want, dtype)


def test_a_very_high_power():
    model = models.Polynomial(jnp.sin, 300, 0.1, density=models.Uniform(0, 1.375))
    want = (1 - 1 / 301) / (1 / 601 - 1 / 301**2) ** 0.5
    close(model.features([1.375])[0, -1], want, np.float32, scale=3)


@pytest.mark.slow
def test_more_terms_than_the_first_panels_resolve(dtype):
    def basis(x):
        return jnp.cos(np.pi * (x[:, None] + 1) / 2 * np.arange(100, 401, 100, dtype)[None])

    model = models.Additive(jnp.abs, basis, 0.1)
    close(jax.jit(lambda model: model.moments().cov_x)(model), np.eye(4), dtype)
    close(model.features([-1.0]), np.full((1, 4), 2**0.5), dtype)


VARIANCES = {
    "waves": (lambda x: jnp.sin(1000 * x), 0.5 - np.sin(2000) / 4000),
    "jump": (lambda x: jnp.where(x > 0.3, 1.0, 0.0), 0.35 * 0.65),
    "peak": (lambda x: bell((x - 0.01) / 1e-4), np.pi**0.5 * 5e-5 - np.pi * 5e-9),
    "pole": (lambda x: jnp.log(jnp.abs(x)), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANCES)
def test_rough_functions(name, dtype):
    f, want = VARIANCES[name]
    close(models.Polynomial(f, 3, 0.1).moments().var_y, want, dtype)


@pytest.mark.slow
def test_a_wide_test_support(dtype):
    model = models.Polynomial(jnp.sin, 3, 0.1)
    want = 0.5 - np.sin(4000) / 8000
    close(model.moments((-2000, 2000)).var_y, want, dtype)
    close(jax.jit(lambda: model.moments((-2000, 2000)).var_y)(), want, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("reach", [1e3, 1e6])
def test_a_narrow_density(reach, dtype):
    density = models.Density(lambda x: bell(x - 30), -reach, reach)
    nodes, weights = jax.jit(models.Density.quadrature)(density)
    close(weights @ (nodes - 30) ** 2, 1, dtype)
    want = 30 + jax.scipy.special.ndtri(jax.random.uniform(KEY, 9, dtype))
    assert_allclose(jax.jit(lambda density: density.sample(KEY, 9))(density), want, atol=1e-3)
    moments = models.Polynomial(lambda x: jnp.exp(x - 30), 3, 0.1, density=density).moments()
    close(moments.mean_y, np.exp(0.5), dtype)


def test_a_kinked_density_keeps_its_even_cells(x64):
    def pdf(x):
        return abs(x - 0.3)

    edges = np.linspace(0, 1, 2**14 + 1)
    below = np.r_[0, np.cumsum(pdf((edges[1:] + edges[:-1]) / 2))]
    want = np.interp(jax.random.uniform(KEY, 9), below / below[-1], edges)
    assert_allclose(models.Density(pdf, 0, 1).sample(KEY, 9), want, rtol=1e-12)


def test_what_does_not_converge_is_refused():
    with pytest.raises(ValueError, match="does not converge"):
        models.Polynomial(lambda x: jnp.abs(x) ** -0.5, 3, 0.1).moments()
    with pytest.raises(ValueError, match="negative"):
        models.Density(jnp.sin, -1, 2).quadrature()

    def variance(k):
        return models.Polynomial(lambda x: jnp.sin(k * x), 3, 0.1).moments().var_y

    got = jax.jit(jax.vmap(variance))(np.float32([1, 1000]))
    assert_allclose(got, [0.5 - np.sin(2) / 4, np.nan], rtol=1e-5)
    slope = np.sin(600) / 360000 - np.cos(600) / 600
    assert jax.grad(variance)(300.0).item() == approx(slope, rel=1e-2)


@pytest.mark.slow
def test_jumps_are_found_under_a_trace(dtype):
    @jax.jit
    def moments(height, edge):
        def step(x):
            return jnp.where(x > edge, height, 0)

        stairs = models.Polynomial(lambda x: jnp.floor(height * (x + edge)), 3, 0.1)
        normal = models.Additive(step, models.Powers(2), 0.1, density=models.Normal())
        density = models.Density(lambda x: 1 + step(x), 0, 1)
        bins = models.Additive(lambda x: x, lambda x: step(x)[:, None], 0.1, density=density)
        return stairs.moments().mean_y, normal.moments().mean_y, bins.moments().cov_xy[0]

    share = 0.7 * 5 / (0.3 + 0.7 * 5)
    want = 0.7, 4 * scipy.stats.norm.sf(0.3), 0.5 * (share * (1 - share)) ** 0.5
    for got, value in zip(moments(dtype(4), dtype(0.3)), want, strict=True):
        close(got, value, dtype)


def sample_and_moments_about(model, origin_x, origin_y):
    """In float64 and less the origins: the rows that a sweep reads, and the moments."""
    X, mean = jax.jit(lambda model: model._training_sample(KEY, 9)[:2])(model)
    moments = model.moments()

    def moved(centre, origin):
        return 0 if centre is None else np.asarray(centre, float).sum(0) - origin

    return (
        np.asarray(X.values) + moved(X.origin, origin_x),
        np.asarray(mean.values) + moved(mean.origin, origin_y),
        moved(moments.centre_x, origin_x),
        moved(moments.centre_y, origin_y),
        moments.cov_x,
        moments.cov_xy,
    )


@pytest.mark.slow
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(exponent=st.floats(3, 9.5), table=st.booleans())
def test_an_offset_costs_nothing(exponent, table):
    rows, coef = np.random.default_rng(0).normal(size=(40, 3)), np.array([0.1, -0.7, 1.3])
    offset = 10**exponent * np.array([1.1, 0, -0.3])

    def build(offset):
        if table:
            return models.Table(rows + offset, (rows + offset) @ coef, 0.1)
        return models.Linear(coef, 0.1, mean_x=offset)

    got = sample_and_moments_about(build(offset), offset, offset @ coef)
    want = sample_and_moments_about(build(0 * offset), 0, 0)
    for a, b in zip(got, want, strict=True):
        assert_allclose(a, b, atol=5e-5)
    assert_allclose(build(offset).sample(KEY, 9)[0], want[0] + offset, rtol=1e-6, atol=1e-6)


def test_derivatives_reach_a_large_mean():
    model = models.Linear(jnp.array([2.0, 3.0]), mean_x=1e6)
    slopes = jax.grad(lambda model: model.moments().mean_y)(model)
    assert_allclose([slopes.mean_x, slopes.coef], [[2, 3], [1e6, 1e6]])

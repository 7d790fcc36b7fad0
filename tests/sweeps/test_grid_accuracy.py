"""Grids on awkward designs, from λ = 0, against 60 digits."""

import itertools
from functools import cache

import jax
import numpy as np
import precise
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxridge as ridge

N, P = 16, 18
KINDS = "tied", "dependent", "dummy", "graded", "outliers"
SEEDED = dict(deadline=None, derandomize=True, database=None, phases=["generate"])
LAMS = np.array([0, 1e-6, 1e-2, 10], "float32")


def awkward(kind, rng, n=N, p=P):
    X = rng.normal(size=(n, p))
    if kind == "tied":
        signs = np.array(list(itertools.product([-1, 1], repeat=4)))
        subsets = np.array(list(itertools.product([0, 1], repeat=4)))[1:]
        X[:, :15] = np.resize((signs[:, None] ** subsets[None]).prod(2), (n, 15))
    elif kind == "dependent":
        X = np.round(8 * X)
        X[:, 1], X[:, 3], X[:, 6], X[5] = 7, X[:, 0], X[:, 2] - X[:, 4], X[2]
        X[5, 3], X[5, 6] = X[2, 0], X[2, 6]
    elif kind == "dummy":
        X[:, :12] = np.hstack([np.eye(4)[rng.permutation(n) % 4] for _ in range(3)])
    elif kind == "graded":
        X *= 10.0 ** rng.uniform(-3, 3, p)
    elif kind == "outliers":
        X[3, 2], X[0, 9] = -9999, 5000
    return X.astype("float32")


@cache
def case(kind):
    rng = np.random.default_rng(0)
    X, x = awkward(kind, rng), awkward(kind, rng)
    mean, y = (rng.normal(size=N).astype("float32") + 2 for _ in range(2))
    exact = precise.error_grid(X, mean, np.maximum(LAMS, 1e-20), 0.1, x, y, np.ones(N))
    return X, mean, x, y, exact


def grid(X, mean, x, y, lams=LAMS, noise_var=0.1, **options):
    test, ps = ridge.Moments.from_samples(x, y), range(1, X.shape[1] + 1)
    found = ridge.error_grid(
        X[None], mean[None], lams, ps=ps, noise_var=noise_var, test=test, **options
    )
    return np.array([found.train[0], found.bias2[0], found.variance[0]], float)


def assert_close(found, exact, tolerance):
    np.testing.assert_allclose(found[0], exact[0], rtol=tolerance, atol=tolerance * 1e-3)
    np.testing.assert_allclose(found[1] + found[2], exact[1] + exact[2], rtol=tolerance)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_columns(kind, dtype, routes):
    *data, exact = case(kind)
    found = grid(*(x.astype(dtype) for x in data))
    assert_close(found, exact, 3e-4 if dtype is np.float32 else 1e-8)
    assert routes.taken == ["updates"]


@pytest.mark.parametrize(("x_unit", "y_unit"), [(2.0**-50, 2.0**50), (2.0**55, 2.0**-50)])
def test_units(x_unit, y_unit):
    X, mean, x, y, exact = case("dependent")
    scaled = X * x_unit, mean * y_unit, x * x_unit, y * y_unit
    assert_close(grid(*scaled, LAMS * x_unit**2, 0.1 * y_unit**2) / y_unit**2, exact, 3e-4)


def test_absent_rows_may_hold_anything():
    X, mean, x, y, exact = case("dummy")
    X, mean = np.r_[np.full((2, P), [[np.nan], [-1e30]], "f"), X], np.r_[np.inf, 9, mean]
    assert_close(grid(X, mean.astype("f"), x, y, weights=np.arange(N + 2) > 1), exact, 3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jitted"])
def test_unconverged_roots_are_factored_directly(transform, monkeypatch, routes):
    monkeypatch.setattr("jaxridge._linalg.secular._MOST_STEPS", 1)
    X, mean, x, y, exact = case("dummy")
    given = dict(ps=range(1, P), noise_var=0.1, test=ridge.Moments.from_samples(x, y))
    errors = transform(lambda X: ridge.error_grid(X, np.stack([mean] * 3), LAMS, **given))
    found = errors(np.stack([X] * 3)).test
    np.testing.assert_allclose(found, [(exact[1] + exact[2])[:-1]] * 3, rtol=3e-4)
    assert routes.taken[-1] == "repairs"


@pytest.mark.slow
def test_columns_beyond_the_range_of_squares(routes):
    X, mean, x, y, _ = case("dummy")
    X, x = (rows[:, 12:] * np.float32([1e14, 1, 1e-14, 1, 1e8, 1]) for rows in (X, x))
    with jax.enable_x64(True):
        exact = grid(*(rows.astype(float) for rows in (X, mean, x, y)))
    assert_close(grid(X, mean, x, y), exact, 3e-4)
    assert routes.taken == ["updates", "updates", "repairs"]


@pytest.mark.slow
@pytest.mark.parametrize(("n", "route"), [(160, "blocks"), (96, "checkpoints")])
@settings(max_examples=20, suppress_health_check=list(HealthCheck), **SEEDED)
@given(kind=st.sampled_from(KINDS), seed=st.integers(0, 999))
def test_blocks_in_float32_agree_with_updates_in_float64(n, route, routes, kind, seed):
    rng, lams = np.random.default_rng(seed), np.logspace(-5, 1, 4, dtype="float32")
    X, x = awkward(kind, rng, n, 150), awkward(kind, rng, 160, 150)
    data = X, rng.standard_t(2, n).astype("f"), x, rng.normal(size=160).astype("f")
    routes.force(route)
    with jax.enable_x64(True):
        exact = grid(*(rows.astype(float) for rows in data), np.r_[0, lams])[..., 1:]
    routes.taken.clear()
    assert_close(grid(*data, lams), exact, 3e-4)
    assert routes.taken[0] == route

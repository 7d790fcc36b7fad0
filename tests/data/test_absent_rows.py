"""A row of weight zero is absent, whatever it holds. The reference is NumPy without that row."""

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import linear_model

import jaxridge as ridge
from jaxridge.sklearn import Ridge, RidgeCV

pytestmark = pytest.mark.usefixtures("merged_folds")

PLACEHOLDERS = [0, -1, 99, -9999, 1e9, -1e30, 3e38, np.inf, np.nan]
SHAPES = {"tall": (24, 3), "wide": (24, 40)}
LAM = 0.1


def data(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    X, weights = rng.normal(size=shape) + 1, rng.uniform(0.5, 2, shape[0])
    weights[[0, 7, -1]] = 0
    return [x.astype(dtype) for x in (X, X[:, 0] + rng.normal(size=len(X)), weights)]


def filled(rows, weights, placeholder):
    rows = rows.copy()
    rows[weights == 0] = placeholder
    return rows


def assert_close(actual, expected, dtype):
    margin = 500 * np.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, atol=margin, rtol=0)


@jax.jit
def traced(X, y, noise, weights):
    design, moments = (
        ridge.factor(X, weights=weights),
        ridge.Moments.from_samples(X, y, weights=weights, noise_var=noise),
    )
    errors = ridge.errors(design, y, LAM, noise_var=noise, test=moments)
    coef = ridge.fit(X, y, LAM, weights=weights).coef
    return coef, errors.train, errors.variance, errors.noise, ridge.loo(design, y, LAM)


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([("wide", np.float32), ("tall", np.float64)]),
    st.lists(st.sampled_from(PLACEHOLDERS), min_size=3, max_size=3),
    st.integers(0, 15),
)
def test_any_placeholders_in_any_rows(kind, placeholders, more):
    name, dtype = kind
    X, y, weights = data(SHAPES[name], dtype, more)
    weights[8 : 8 + more] = 0
    noise = np.linspace(0.1, 1, len(y), dtype=dtype)
    A, b, s, w = (x[weights > 0].astype(float) for x in (X, y, noise, weights))
    smoother = oracle.smoother(A, A, LAM, weights=w)
    expected = (
        oracle.parts(A, LAM, weights=w)[0] @ b,
        oracle.errors(A, b, LAM, s, A, b, weights=w)[0],
        w @ smoother**2 @ s / w.sum(),
        w @ s / w.sum(),
        oracle.held_out(A, b, LAM, oracle.blocks(len(b), len(b)), weights=w)[0],
    )
    spoilt = [
        filled(x, weights, value) for x, value in zip((X, y, noise), placeholders, strict=True)
    ]
    with jax.enable_x64(dtype is np.float64):
        for ours, theirs in zip(traced(*spoilt, weights), expected, strict=True):
            assert_close(ours, theirs, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_derivatives_in_float32(name):
    X, y, weights = data(SHAPES[name], np.float32)
    at, counted = (X, y, np.float32(LAM), weights), weights > 0

    def theirs(X, y, lam, weights):
        return (oracle.parts(X, lam, weights=weights, xp=jax.numpy)[0] @ y).sum()

    def ours(X, y, lam, weights):
        return ridge.fit(X, y, lam, weights=weights).coef.sum()

    with jax.enable_x64(True):
        expected = jax.jit(jax.grad(theirs, range(4)))(*(x.astype(float) for x in at))
    expected = [np.asarray(x) for x in expected]
    slopes = jax.jit(jax.grad(ours, range(4)))
    for actual, wanted in zip(slopes(*at), expected, strict=True):
        assert_close(actual, wanted, np.float32)
    expected[3] = expected[3] * counted
    for placeholder in (-9999, 1e30, np.nan):
        spoilt = filled(X, weights, placeholder), filled(y, weights, placeholder)
        for actual, wanted in zip(slopes(*spoilt, *at[2:]), expected, strict=True):
            assert_close(actual, wanted, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("lam", "factored"), [(LAM, False), ([LAM], False), ([LAM, 1], True)])
def test_folds_predict_an_absent_row_from_its_own_x(lam, factored):
    X, y, weights = data(SHAPES["wide"], np.float32)
    X[7] *= 1e6
    splits = oracle.blocks(24, 5)
    expected = oracle.held_out(X.astype(float), y, LAM, splits, weights=weights.astype(float))[1]
    X[0], y[weights == 0], expected[0] = np.inf, np.nan, np.nan
    given = dict(X=ridge.factor(X, weights=weights)) if factored else dict(X=X, weights=weights)
    predictions = np.atleast_2d(ridge.kfold_predict(y=y, lam=lam, **given))[0]
    np.testing.assert_allclose(predictions, expected, rtol=1e-4, atol=2e-5)


def test_placeholders_do_not_move_the_origin_of_float64_data():
    X, y, weights = data(SHAPES["tall"], np.float64)
    weights[:15] = 0
    expected = oracle.parts(X, LAM, weights=weights)[0] @ y
    X, y = filled(X + 1e7, weights, -1e12), filled(y + 1e7, weights, 1e300)

    def coef(weights):
        return ridge.fit(X, y, LAM, weights=weights).coef

    assert_close(coef(weights), expected, np.float32)
    assert_close(jax.jit(coef)(weights), expected, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("p", [3, 300], ids=["square", "kept rows"])
def test_a_batch_of_mere_padding_is_empty(p):
    X, y, weights = data((24, p), np.float32)
    weights[12:], X = 0, X + 1e4
    expected = oracle.parts(X.astype(float), LAM, weights=weights.astype(float))[0] @ y
    halves = [x.reshape(2, 12, *x.shape[1:]) for x in (filled(X, weights, np.nan), y, weights)]
    batch = jax.vmap(lambda X, y, w: ridge.Moments.from_samples(X, y, weights=w))(*halves)
    assert_close(batch.pooled().fit(LAM).coef, expected, np.float32)
    with pytest.raises(ValueError, match="weights are all zero"):
        ridge.Moments.from_samples(X, y, weights=0 * weights)


def test_a_counted_row_is_still_checked():
    X, y, weights = data(SHAPES["tall"], np.float32)
    X = filled(X, weights, np.nan)
    X[3, 1] = np.nan
    with pytest.raises(ValueError, match=r"X is not finite.*\(3, 1\)"):
        ridge.fit(X, y, LAM, weights=weights)
    with pytest.raises(ValueError, match="X is not finite"):
        Ridge().fit(X, y, weights)


@pytest.mark.slow
@pytest.mark.parametrize("model", [Ridge(2.0), RidgeCV([2.0]), RidgeCV([2.0], cv=3)], ids=repr)
def test_estimators_with_placeholders_and_float64_targets_beside_float32_features(model):
    X, y, weights = data((24, 60), np.float32)
    y = y.astype(float) + 1.7e9
    theirs = linear_model.Ridge(2.0).fit(X.astype(float), y, weights.astype(float))
    model.fit(filled(X, weights, np.nan), filled(y, weights, np.inf), weights)
    assert_close(model.coef_, theirs.coef_, np.float32)
    np.testing.assert_allclose(model.predict(X), theirs.predict(X), rtol=0, atol=1e-4)

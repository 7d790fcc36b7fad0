"""Inputs on which ridge code goes wrong. The values are from 80-digit arithmetic; `a` is nλ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import data
from pytest import approx

import jaxridge as ridge

pytestmark = pytest.mark.usefixtures("x64")
LINE = np.arange(4.0)[:, None], np.array([1, 3, 2, 5.0])


def coef(X, y, a):
    return np.asarray(ridge.fit(X, y, a / len(X)).coef)


def test_a_large_offset_in_float32():
    X, y = data()
    assert coef((X + 1e6).astype("float32"), y.astype("float32"), 1)[0] == approx(
        0.844572, rel=1e-5
    )


@pytest.mark.slow
def test_float64_data_is_centred_before_it_is_rounded():
    X, y = data()
    expected = ridge.fit(X, y, 0.05).predict(X)
    with jax.enable_x64(False):
        fit = ridge.fit(X + 1e9, y, 0.05)
        assert fit.coef.dtype == np.float32 and fit.coef[0] == approx(0.869990, rel=1e-5)
        np.testing.assert_allclose(fit.predict(X + 1e9), expected, atol=1e-4)
        moments = ridge.Moments.from_samples(X + 1e9, y)
        assert moments.fit(0.05).coef[0] == approx(0.869990, rel=1e-5)
        grid = ridge.error_grid(X[None] + 1e9, y[None], [0.05], ps=[5], noise_var=0, test=moments)
        assert grid.test.item() == approx(np.mean((np.asarray(expected) - y) ** 2), rel=1e-4)


def test_columns_of_very_different_scale(dtype):
    X, y = data()
    assert coef((X * 10.0 ** np.array([0, 6, -6, 3, -3])).astype(dtype), y.astype(dtype), 1e-14)[
        0
    ] == approx(1.094485, rel=1e-5)


@pytest.mark.slow
def test_many_columns_of_very_different_scale_in_float32():
    X, y = data(200, 60)
    scales = 10.0 ** np.random.default_rng(1).uniform(-5, 5, 60)
    ours = ridge.fit((X * scales).astype("float32"), y.astype("float32"), np.zeros(2)).coef[0]
    np.testing.assert_allclose(
        ours * scales.astype("float32"), np.linalg.lstsq(X - X.mean(0), y)[0], rtol=1e-4
    )


def test_a_duplicate_column(dtype):
    X, y = data()
    X[:, 4] = X[:, 0]
    assert coef(X.astype(dtype), y.astype(dtype), 0)[[0, 4]] == approx(0.314751, rel=1e-5)


def test_a_constant_column(dtype):
    X, y = data()
    X[:, 4] = 0.1
    assert coef(X.astype(dtype), y.astype(dtype), 0)[[0, 4]] == approx([0.629502, 0], rel=1e-5)


@pytest.mark.parametrize("offset", [0, 100])
def test_the_direction_lost_to_centring_is_not_inverted(offset):
    X, y = data(8, 12)
    assert coef(X + offset, y, 0)[0] == approx(0.526295, rel=1e-5)


def test_the_intercept_is_not_counted_in_the_norm():
    fit = ridge.fit([[1, 0, 0], [0, 1, 1]], [1, 4], 0)
    assert [*fit.coef.tolist(), fit.intercept.item()] == approx([-1, 1, 1, 2])


def test_a_tiny_training_error_in_float32():
    X = data()[0].astype("float32")
    mean = data()[0].sum(1).astype("float32")
    given = dict(noise_var=0, test=ridge.Moments.from_samples(X, mean))
    assert ridge.errors(X, mean, 1e-4 / 20, **given).train.item() == approx(2.52e-10, rel=2e-3)
    assert ridge.error_grid(
        X[None], mean[None], [1e-4 / 20], ps=[5], **given
    ).train.item() == approx(2.52e-10, rel=3e-2)


def test_weights_count_rows():
    fit = ridge.fit(*LINE, 1 / 6, weights=[1, 2, 3, 0])
    assert (fit.coef.item(), fit.intercept.item()) == approx((2 / 13, 51 / 26))


@pytest.mark.slow
def test_leave_one_out_down_to_zero(dtype):
    for (X, y), a, expected in [
        (data(8, 12), 0, 6.493738),
        (data(8, 7), 1e-15, 0.0674751),
        (LINE, 0, 2.216553),
        (LINE, 1, 2.588620),
    ]:
        score = ridge.loo(X.astype(dtype), y.astype(dtype), a / len(X))
        assert score.item() == approx(expected, rel=1e-6 if dtype is np.float64 else 1e-3)


@pytest.mark.slow
def test_leave_one_out_of_a_row_that_alone_sets_a_column():
    X, y = data()
    X[:, 4] = np.arange(20) == 3
    refits = [ridge.fit(X, y, 0, weights=np.arange(20) != i).predict(X)[i] for i in range(20)]
    np.testing.assert_allclose(ridge.loo_predict(X, y, 0), refits, rtol=1e-9)


def test_gcv_is_not_leave_one_out():
    assert ridge.gcv(*LINE, 1 / 4).item() == approx(2.443787)


def test_integers():
    assert ridge.loo(
        np.array([(0, 0), (0, 1), (1, 0), (1, 1)]), np.array([0, -1, 1, 3]), 1 / 4
    ).item() == approx(3.875)


def test_repeated_singular_values():
    X, y = np.r_[np.eye(3), -np.eye(3)], np.arange(6.0) ** 2
    rotation = np.linalg.qr(data(3, 3)[0])[0]
    slope = jax.jit(jax.grad(lambda X, Q: (Q @ ridge.fit(X @ Q, y, 1 / 6).coef).sum()))
    assert [slope(X, Q)[0, 0].item() for Q in (np.eye(3), rotation)] == approx([-1.055556] * 2)


def test_dead_and_duplicate_relu_units():
    X, y = data(6, 3)
    W = data(3, 12)[0]
    W[:, 1], bias = W[:, 0], np.r_[0, 0, -50, -50, np.zeros(8)][None]
    slope = jax.jit(
        jax.grad(lambda W: (ridge.fit(jax.nn.relu(X @ W + bias), y, 0.1).coef ** 2).sum())
    )
    direction = np.cos(np.arange(36.0)).reshape(W.shape)
    bend = jax.jvp(slope, (W,), (direction,))[1]
    np.testing.assert_allclose(
        bend, (slope(W + 1e-6 * direction) - slope(W - 1e-6 * direction)) / 2e-6, atol=1e-7
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(50_000, 10), (1_000_000, 1), (10, 50_000)])
def test_memory_follows_the_data(shape):
    def everything(X, y, weights):
        design, test = ridge.factor(X, weights=weights), ridge.Moments.from_samples(X, y)
        return ridge.loo(design, y, 0.1), ridge.errors(design, y, 0.1, noise_var=weights, test=test)

    X, y = jax.ShapeDtypeStruct(shape, float), jax.ShapeDtypeStruct(shape[:1], float)
    assert (
        jax.jit(everything).lower(X, y, y).compile().memory_analysis().temp_size_in_bytes
        < 30 * 8 * X.size
    )


@pytest.mark.slow
def test_equal_lengths_are_not_guessed_from():
    X, Y, lams = data(4, 4)[0], data(4, 4)[0] ** 2, np.array([0.1, 1, 2, 3])
    grid, own = ridge.fit(X, Y, lams), ridge.fit(X, Y, lams, per_target=True)
    assert (grid.coef.shape, grid.predict(X).shape, own.coef.shape) == (
        (4, 4, 4),
        (4, 4, 4),
        (4, 4),
    )
    np.testing.assert_allclose(own.coef, np.einsum("qpq->pq", grid.coef))
    for score in (ridge.loo, ridge.gcv, ridge.reml):
        np.testing.assert_allclose(score(X, Y, lams, per_target=True), np.diag(score(X, Y, lams)))


def test_the_condition_number_warns_where_float32_fails():
    X = data()[0]
    X[:, 4] = X[:, 0]
    read = jax.jit(ridge.condition_number)
    assert read(jnp.asarray(X * [1e6, 1e-6, 1e-6, 1e-6, 1e6], "float32"), 0.05) > 1e6
    assert read(X.astype("float32"), 0.05) < 10 and read(X.astype("float32"), 0.0) == np.inf


@pytest.mark.slow
@pytest.mark.parametrize(("n", "p"), [(5000, 4), (300_000, 3), (20_000, 200)])
def test_a_full_set_of_dummy_variables(n, p):
    """Rounding on repeated values adds up, and must not make the null direction pass for data."""
    X = np.eye(p, dtype="float32")[np.sort(np.random.default_rng(0).integers(0, p, n))]
    effects = np.linspace(-1, 1, p, dtype="float32")
    for fit in (ridge.fit(X, X @ effects, 0), ridge.Moments.from_samples(X, X @ effects).fit(0)):
        np.testing.assert_allclose(fit.coef, effects, atol=1e-4)

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jaxridge as ridge
from jaxridge.models import Features, Linear, Table

KEY, X = jax.random.key(3), np.random.default_rng(0).normal(size=(30, 4))
Y = np.arange(30.0) / 30 + X[:, 0] ** 2


def rows_of(mean):
    return np.abs(np.asarray(mean)[:, None] - Y[None]).argmin(1)


def test_a_sweep_tests_on_the_rows_that_were_not_drawn(x64):
    table = Table(X, Y, 0.1)
    train = rows_of(table.sample(jax.random.fold_in(KEY, 0), 12)[2])
    others = np.setdiff1d(range(30), train)
    assert len(others) == 18
    result = ridge.sweep(KEY, table, ns=[5, 12], ps=[3], lams=[0.1], draws=1)
    for n, found in zip([5, 12], result.test.ravel(), strict=True):
        parts = oracle.errors(X[train[:n], :3], Y[train[:n]], 0.1, 0.1, X[others, :3], Y[others])
        assert found == pytest.approx(parts[1] + parts[2] + 0.1, rel=1e-9)
    for n, cause in ((30, "no row of the table to test on"), (31, "only 30 rows")):
        with pytest.raises(ValueError, match=cause):
            ridge.sweep(KEY, table, n=n, ps=[3], lams=[0.1], draws=1)


def test_replacement_keeps_the_draws_of_the_first_release():
    assert rows_of(Table(X, Y, replace=True).sample(KEY, 6)[2]).tolist() == [22, 25, 10, 0, 26, 26]


@pytest.mark.slow
@pytest.mark.parametrize("width", [8, 60])
def test_features_are_scaled_as_a_model_of_each_width(width, x64):
    model, ps = Features(Table(X, Y, 0.1), width, jnp.tanh), [3, width]

    def swept(lam):
        return ridge.sweep(KEY, model, n=12, ps=ps, lams=lam[None], draws=1).test.ravel()

    own, rows = jax.random.split(jax.random.fold_in(KEY, 0))
    drawn = model.draw(own)
    train, values = rows_of(drawn.sample(rows, 12)[2]), np.tanh(X @ drawn.directions / 2)
    others = np.setdiff1d(range(30), train)
    for p, found in zip(ps, swept(jnp.array(0.05)), strict=True):
        F = values[:, :p] / p**0.5
        parts = oracle.errors(F[train], Y[train], 0.05, 0.1, F[others], Y[others])
        assert found == pytest.approx(parts[1] + parts[2] + 0.1, rel=1e-8)


def test_features_of_a_model_are_tested_on_a_large_sample():
    coef = jnp.array([1.0, -1, 0.5])
    model = Features(Linear(coef, 0.1), 6, by_width=False, test_rows=40_000)
    exact = ridge.models.RandomFeatures(coef, 6, 0.1)
    lengths = jnp.linalg.norm(model.directions, axis=0) / 3**0.5
    np.testing.assert_allclose(model.moments().cov_xy / lengths, exact.moments().cov_xy, atol=0.02)


def test_two_layers_of_features_have_the_moments_of_the_whole_table():
    inner = Features(Table(X, Y), 8)
    outer = Features(inner, 6)
    rows = np.asarray(outer.features(inner.features(X)))
    np.testing.assert_allclose(outer.moments().mean_x, rows.mean(0), 1e-5, 1e-7)

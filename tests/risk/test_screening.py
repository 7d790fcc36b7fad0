"""A bound may rule out a λ only if it is not the best of the whole grid."""

import jax
import numpy as np
import pytest

import jaxridge as ridge
from jaxridge._data.rows import Rows
from jaxridge._risk import screening
from jaxridge.sklearn import RidgeCV, dense

pytestmark = pytest.mark.filterwarnings("ignore:the best alpha")

ALPHAS = np.logspace(-3, 5, 25)


@pytest.fixture
def screened(monkeypatch):
    monkeypatch.setattr(screening, "_LEAST_WORK", 0)
    monkeypatch.setattr(dense, "_SMALL_TABLE", 0)


def tables(shape):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = rng.standard_t([100, 3, 1.5][seed % 3], shape) / np.arange(1, shape[1] + 1) ** (
            seed % 2
        )
        noise = rng.normal(size=(len(X), 33)) * np.logspace(-(seed % 4), 0.5, 33)
        Y = (X @ rng.normal(size=(shape[1], 33)) / X.std() / 5 + noise) * rng.uniform(1, 9, 33)
        yield X, Y, rng.uniform(0.2, 3, len(X))


@pytest.mark.sampled
@pytest.mark.parametrize("per_target", [False, True])
@pytest.mark.parametrize("shape", [(211, 23), (41, 67)])
def test_the_choice_is_that_of_the_whole_grid(shape, per_target, screened, x64):
    for X, Y, weights in tables(shape):
        Y[:, 5] = 0
        ours = RidgeCV(ALPHAS, alpha_per_target=per_target).fit(X, Y, weights)
        whole = np.asarray(ridge.loo(X, Y, ALPHAS / weights.sum(), weights=weights))
        whole = whole if per_target else whole.mean(1)
        chosen = np.where(np.equal.outer(ALPHAS, ours.alpha_), whole, 0).sum(0)
        np.testing.assert_allclose([chosen, -ours.best_score_], [whole.min(0)] * 2, rtol=1e-9)


def test_most_of_a_grid_is_ruled_out(dtype):
    X, Y, _ = next(tables((2000, 20)))
    design, lams = ridge.factor(X.astype(dtype)), (ALPHAS / 2000).astype(dtype)
    found = jax.jit(screening.screened_loo_score, static_argnums=2)(
        design, Rows(Y.astype(dtype)), False, lams[:, None, None]
    )
    whole, tried = np.asarray(ridge.loo(design, Y.astype(dtype), lams)), np.isfinite(found).all(1)
    assert tried[whole.mean(1).argmin()] and tried.sum() < 15
    np.testing.assert_allclose(np.asarray(found)[tried], whole[tried], rtol=1e-5)

"""Cross-validation with many or uneven folds, against refits in float64."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from sklearn.model_selection import LeaveOneGroupOut

import jaxridge as ridge
from jaxridge.sklearn import RidgeCV

pytestmark = pytest.mark.usefixtures("merged_folds")

N, LAMS = 330, np.array([0.01, 1.0])
RNG = np.random.default_rng(0)
LABELS = {
    "small": RNG.permutation(N) // 3,
    "skewed": RNG.permutation(np.maximum(np.arange(N) // 4, 50)),
    "single": np.arange(N),
    "64": np.arange(N) % 64,
    "65": np.arange(N) % 65,
}


def data(p=3, dtype=np.float64):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(N, p)) + 2
    return X.astype(dtype), (X[:, 0] + rng.normal(size=N)).astype(dtype)


def splits_of(labels):
    return [(np.flatnonzero(labels != i), np.flatnonzero(labels == i)) for i in np.unique(labels)]


def refits(X, y, lam, splits, **options):
    score, stacked = oracle.held_out(X.astype(float), y.astype(float), lam, splits, **options)
    predictions = np.full(len(y), np.nan)
    predictions[np.concatenate([test for _, test in splits])] = stacked
    return score, predictions


@pytest.mark.slow
@pytest.mark.parametrize("name", LABELS)
def test_scores(name, x64):
    (X, y), weights = data(), np.arange(N) % 7.0
    expected = [refits(X, y, lam, splits_of(LABELS[name]), weights=weights)[0] for lam in LAMS]
    X[weights == 0], y[weights == 0] = np.nan, 1e200
    scores = ridge.kfold(X, y, LAMS, folds=LABELS[name], weights=weights)
    np.testing.assert_allclose(scores, expected, rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(("p", "intercept"), [(3, "none"), (9, "fit")])
def test_predictions_at_one_lam_with_rows_that_are_never_tested(p, intercept, dtype):
    (X, y), splits = data(p, dtype), splits_of(LABELS["skewed"])[:-2]
    predictions = ridge.kfold_predict(X, y, 0.1, folds=iter(splits), intercept=intercept)
    expected = refits(X, y, 0.1, splits, intercept=intercept)[1]
    np.testing.assert_allclose(predictions, expected, atol=200 * np.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "p", "count", "lam"),
    [(N, 3, 110, LAMS), (N, 3, 4, LAMS), (N, 9, 4, 0.1), (23, 40, 4, LAMS), (23, 40, 4, 0.1)],
    ids=["blocks", "groups", "groups at one lam", "wide", "wide at one lam"],
)
@pytest.mark.parametrize("row", [0, -1])
def test_an_outlier_costs_the_fit_without_it_nothing(n, p, count, lam, row):
    X, y = (x[:n] for x in data(p, np.float32))
    labels, weights = np.arange(n) * count // n, (np.arange(n) != n // 2).astype("float32")
    beside = np.flatnonzero(labels == labels[row])[1:-1]
    expected = refits(X, y, np.ravel(lam)[0], splits_of(labels), weights=weights)[1]
    X[row], y[row] = 1e12, -1e15
    predictions = ridge.kfold_predict(X, y, lam, folds=labels, weights=weights)
    np.testing.assert_allclose(np.atleast_2d(predictions)[0, beside], expected[beside], atol=2e-5)


@pytest.mark.slow
def test_derivatives(x64):
    (X, y), labels = data(), LABELS["skewed"]
    at = X, y, np.float64(0.1), np.arange(N) % 7.0
    slopes = jax.grad(lambda at: ridge.kfold(*at[:3], folds=labels, weights=at[3]))(at)
    for i, slope in enumerate(slopes):
        step = 1e-6 * np.random.default_rng(i).normal(size=jnp.shape(slope))
        ahead, behind = (
            refits(*moved[:3], splits_of(labels), weights=moved[3])[0]
            for moved in (
                [x + sign * step if j == i else x for j, x in enumerate(at)] for sign in (1, -1)
            )
        )
        assert np.vdot(slope, step) == pytest.approx((ahead - behind) / 2, rel=1e-5)


def test_a_splitter_of_many_groups():
    (X, y), labels = data(), LABELS["small"]
    model = RidgeCV([N * 0.01], cv=LeaveOneGroupOut()).fit(X, y, groups=labels)
    assert -model.best_score_ == pytest.approx(refits(X, y, 0.01, splits_of(labels))[0], rel=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(("lam", "first"), [(0.1, 0), (LAMS, 5000)], ids=["even", "skewed"])
def test_memory_follows_the_data(lam, first):
    X, labels = jnp.zeros((50_000, 10), "float32"), np.maximum(np.arange(50_000) // 5, first)
    tracemalloc.start()
    traced = jax.jit(lambda X: ridge.kfold(X, X[:, 0], lam, folds=labels)).trace(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < 8 * X.nbytes

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse
import sklearn
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict, learning_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxridge.sklearn import KernelRidgeCV, Ridge, RidgeClassifier, RidgeClassifierCV, RidgeCV

pytestmark = pytest.mark.filterwarnings("ignore:the best alpha")

X, y = load_diabetes(return_X_y=True)
Y, WEIGHTS, ALPHAS = np.c_[y, np.sin(y)], np.arange(442) % 3 + 0.5, np.logspace(-3, 2, 11)


GRID = 0.1, 1.0, 10.0


@pytest.mark.slow
@parametrize_with_checks(
    [
        Ridge(),
        RidgeCV(GRID),
        RidgeClassifier(),
        RidgeClassifierCV(),
        KernelRidgeCV(GRID, kernel="rbf"),
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def assert_same(ours, theirs, *names):
    for name in ("coef_", "intercept_", *names):
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name)), name
        np.testing.assert_allclose(
            getattr(ours, name), getattr(theirs, name), rtol=1e-9, err_msg=name
        )


@pytest.mark.parametrize(
    ("targets", "alpha", "fit_intercept"),
    [(y, 0.1, True), (y[:, None], 0.1, False), (Y, np.array([0.1, 3]), True)],
)
def test_ridge_matches_in_float64_with_the_flag_off(targets, alpha, fit_intercept):
    assert_same(
        *(
            kind(alpha, fit_intercept=fit_intercept).fit(X, targets, WEIGHTS)
            for kind in (Ridge, linear_model.Ridge)
        )
    )


@pytest.mark.slow
@pytest.mark.parametrize("per_target", [False, True])
def test_leave_one_out_matches(per_target):
    ours, theirs = (
        kind(ALPHAS, alpha_per_target=per_target).fit(X, Y)
        for kind in (RidgeCV, linear_model.RidgeCV)
    )
    assert_same(ours, theirs, "alpha_", "best_score_")


@pytest.mark.slow
@pytest.mark.parametrize("cv", [None, KFold(4, shuffle=True, random_state=0)], ids=["loo", "folds"])
def test_without_a_grid_each_target_gets_its_continuous_optimum(cv):
    targets = np.c_[y, y + 150 * np.sin(y)]
    free = RidgeCV(cv=cv, alpha_per_target=True).fit(X, targets)
    fine = RidgeCV(np.logspace(-4, 2, 600), cv=cv, alpha_per_target=True).fit(X, targets)
    assert (free.best_score_ >= fine.best_score_).all()
    np.testing.assert_allclose(free.alpha_, fine.alpha_, rtol=0.02)
    assert_same(free, linear_model.Ridge(free.alpha_).fit(X, targets))
    if cv is not None:
        held_out = cross_val_predict(linear_model.Ridge(free.alpha_), X, targets, cv=cv)
        np.testing.assert_allclose(-free.best_score_, ((held_out - targets) ** 2).mean(0))


def test_pipelines_pandas_and_pickle():
    frame, series = load_diabetes(return_X_y=True, as_frame=True)
    ours, theirs = (
        make_pipeline(StandardScaler().set_output(transform="pandas"), kind()).fit(frame, series)
        for kind in (Ridge, linear_model.Ridge)
    )
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(ours)).predict(frame), theirs.predict(frame)
    )
    assert list(ours[-1].feature_names_in_) == list(frame.columns)


def test_refusals_and_the_warning_at_an_edge():
    with pytest.raises(ValueError, match="not supported"):
        Ridge(positive=True).fit(X, y)
    with pytest.raises(ValueError, match="smaller side"):
        RidgeCV().fit(scipy.sparse.eye_array(20_000), np.ones(20_000))
    with pytest.warns(UserWarning, match="10, lies at the edge"):
        RidgeCV([10, 100]).fit(X, y)


@pytest.mark.parametrize(
    "options",
    [
        dict(store_cv_results=True),
        dict(scoring="neg_mean_absolute_error", store_cv_results=True, alpha_per_target=True),
        dict(scoring="r2", cv=3),
    ],
    ids=str,
)
def test_scorers_and_stored_results(options):
    ours, theirs = (kind(ALPHAS, **options).fit(X, Y) for kind in (RidgeCV, linear_model.RidgeCV))
    assert_same(ours, theirs, "alpha_", "best_score_", *["cv_results_"] * ("cv" not in options))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("classes", "options"),
    [(2, {}), (3, {}), (3, dict(scoring="accuracy")), (2, dict(cv=3))],
    ids=str,
)
def test_classifiers(classes, options):
    rows, labels = load_wine(return_X_y=True)
    labels = np.array(["a", "b", "c"])[labels % classes]
    ours, theirs = (
        kind(ALPHAS, class_weight="balanced", **options).fit(rows, labels)
        for kind in (RidgeClassifierCV, linear_model.RidgeClassifierCV)
    )
    assert ours.alpha_ == theirs.alpha_
    single = RidgeClassifier(ours.alpha_, class_weight="balanced").fit(rows, labels)
    for model in (ours, single):
        np.testing.assert_array_equal(model.predict(rows), theirs.predict(rows))
        scores = model.decision_function(rows)
        np.testing.assert_allclose(scores, theirs.decision_function(rows), atol=1e-7, strict=True)


def test_a_score_of_two_classes_is_that_of_refits():
    rows, labels = load_wine(return_X_y=True)
    ours = RidgeClassifierCV([30.0], scoring="accuracy").fit(rows[::3], labels[::3] == 1)
    held_out = cross_val_predict(
        linear_model.RidgeClassifier(30.0), rows[::3], labels[::3] == 1, cv=KFold(60)
    )
    assert ours.best_score_ == np.mean(held_out == (labels[::3] == 1))


def test_metadata_reaches_the_splitter_and_the_scorer():
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(mean_absolute_error, greater_is_better=False)
        options = dict(cv=GroupKFold(3), scoring=scorer.set_score_request(sample_weight=True))
        ours, theirs = (
            kind(ALPHAS, **options).fit(X, y, sample_weight=WEIGHTS, groups=np.arange(442) % 7)
            for kind in (RidgeCV, linear_model.RidgeCV)
        )
    assert_same(ours, theirs, "alpha_", "best_score_")


@pytest.mark.parametrize("cv", [None, 3])
def test_kernel_ridge(cv):
    ours = KernelRidgeCV(ALPHAS, kernel="rbf", gamma=5, cv=cv).fit(X[:60], y[:60])
    models = [KernelRidge(alpha, kernel="rbf", gamma=5) for alpha in ALPHAS]
    errors = [
        np.mean((cross_val_predict(x, X[:60], y[:60], cv=cv or 60) - y[:60]) ** 2) for x in models
    ]
    assert -ours.best_score_ == pytest.approx(min(errors), rel=1e-8)
    best = models[np.argmin(errors)].fit(X[:60], y[:60])
    np.testing.assert_allclose(ours.predict(X[60:]), best.predict(X[60:]), rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(300, 40), (40, 300)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_sparse_rows_give_what_dense_ones_do(shape, fit_intercept, monkeypatch):
    monkeypatch.setattr("jaxridge.sklearn.sparse._SMALL", 0)
    rng = np.random.default_rng(0)
    dense = rng.normal(size=shape) * (rng.random(shape) < 0.1)
    dense[:, 0], dense[:, 1] = 1, rng.normal(size=len(dense)) + 1e4 * fit_intercept
    targets, weights = dense[:, 2:4] + rng.normal(size=(len(dense), 2)), WEIGHTS[: len(dense)] - 0.5
    models = [RidgeCV(ALPHAS, alpha_per_target=True), RidgeCV(ALPHAS, cv=3), Ridge([1, 2]), Ridge()]
    for model in models:
        if model is models[-1]:
            monkeypatch.setattr("jaxridge.sklearn.sparse._MOST_FOR_ONE_FIT", 0)
        model.set_params(fit_intercept=fit_intercept)
        expected = clone(model).fit(dense, targets, weights)
        rows = scipy.sparse.csc_matrix(dense)
        model.fit(rows, targets, weights)
        np.testing.assert_allclose(model.predict(rows), expected.predict(dense), atol=1e-7)
        assert getattr(model, "best_score_", 0) == pytest.approx(
            getattr(expected, "best_score_", 0)
        )
    assert model.solver_ == "lsqr"


def test_the_folds_of_a_small_table_share_their_code(caplog):
    Ridge().fit(X[:50], y[:50])
    with jax.log_compiles():
        learning_curve(Ridge(), X[:, :7], y)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("model", [Ridge(1e-12), RidgeCV([1e-12])], ids=repr)
def test_float32_near_alpha_zero(model):
    rng = np.random.default_rng(0)
    rows, targets = (rng.normal(size=x).astype("float32") for x in ((60, 50), 60))
    exact = linear_model.LinearRegression().fit(rows.astype(float), targets).coef_
    np.testing.assert_allclose(model.fit(rows, targets).coef_, exact, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_folds_of_a_wide_design(fit_intercept):
    rng = np.random.default_rng(0)
    wide, targets = rng.normal(size=(20, 70)) + 3, rng.normal(size=20)
    ours = RidgeCV([2.0], cv=4, fit_intercept=fit_intercept).fit(wide, targets)
    held_out = cross_val_predict(
        linear_model.Ridge(2.0, fit_intercept=fit_intercept), wide, targets, cv=4
    )
    assert -ours.best_score_ == pytest.approx(np.mean((held_out - targets) ** 2), rel=1e-10)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_estimators_pickled_by_an_earlier_release():
    """The file holds (estimator, X, y, predictions), and is never to be made again."""
    stored = pickle.loads(Path(__file__).with_name("released_estimators.pickle").read_bytes())
    for model, rows, _, predictions in stored:
        np.testing.assert_allclose(model.predict(rows), predictions, rtol=1e-6, strict=True)
    model, rows, targets, predictions = stored[0]
    refitted = clone(model).fit(rows, targets).predict(rows)
    np.testing.assert_allclose(refitted, predictions, atol=1e-5, strict=True)


@pytest.mark.slow
def test_kernels_of_low_rank_or_with_tiny_entries():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(60, 4))
    assert KernelRidgeCV().fit(rows, rows.sum(1)).score(rows, rows.sum(1)) == pytest.approx(1)
    x = rng.uniform(0, 100, (200, 1))
    model = KernelRidgeCV(kernel="rbf", gamma=0.5).fit(
        x, np.sin(x[:, 0]) + 0.3 * rng.normal(size=200)
    )
    assert model.score(x, np.sin(x[:, 0])) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("weight", [1, 0.1])
def test_many_rows_of_sparse_dummies(weight):
    rng = np.random.default_rng(0)
    rows = OneHotEncoder().fit_transform(rng.integers((3, 7, 100), size=(50_000, 3)))
    targets, weights = (
        rows @ rng.normal(size=110) + rng.normal(size=50_000),
        np.full(50_000, weight),
    )
    dense = rows.toarray()
    expected = np.linalg.lstsq(dense - dense.mean(0), targets - targets.mean(), 1e-9)[0]
    np.testing.assert_allclose(Ridge(0).fit(rows, targets, weights).coef_, expected, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_sparse_rows_of_high_leverage_are_left_out_as_by_refits(fit_intercept, monkeypatch):
    monkeypatch.setattr("jaxridge.sklearn.sparse._SMALL", 0)
    rng = np.random.default_rng(0)
    categories = np.r_[5, 6, 7, rng.integers(5, size=97)]
    dense = np.c_[np.eye(8)[categories], rng.normal(size=(100, 3)) * (rng.random((100, 3)) < 0.3)]
    targets, weights = dense @ rng.normal(size=(11, 2)) + rng.normal(size=(100, 2)), WEIGHTS[:100]
    dense[3, -1], alphas = 1e6, [0, 1e-12, 1e-3, 1]
    model = RidgeCV(alphas=alphas, fit_intercept=fit_intercept, store_cv_results=True)
    model.fit(scipy.sparse.csr_array(dense), targets, sample_weight=weights)
    for row in range(5):
        others = weights * (np.arange(100) != row)
        x, t = (a - fit_intercept * np.average(a, 0, others) for a in (dense, targets))
        U, S, Vt = np.linalg.svd(others[:, None] ** 0.5 * x, full_matrices=False)
        for place, alpha in enumerate(alphas):
            gain = np.divide(S, S**2 + alpha, out=np.zeros_like(S), where=S > 1e-7)
            coef = Vt.T * gain @ U.T @ (others[:, None] ** 0.5 * t)
            expected = weights[row] * (t[row] - x[row] @ coef) ** 2
            np.testing.assert_allclose(model.cv_results_[row, :, place], expected, 1e-6)


@pytest.mark.slow
def test_float32_coefficients_near_alpha_zero_keep_their_last_digits():
    rng = np.random.default_rng(0)
    rows, coef = (
        rng.normal(size=(100, 50)).astype("float32"),
        np.r_[np.full(10, 60.0), np.zeros(40)],
    )
    targets = (rows @ coef + 10).astype("float32")
    found = RidgeCV([1e-16]).fit(rows, targets).coef_
    np.testing.assert_allclose(found, coef, rtol=0, atol=8e-6)

import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxridge.sklearn import Ridge, RidgeCV

X, y = load_diabetes(return_X_y=True)
Y, WEIGHTS, ALPHAS = np.c_[y, np.sin(y)], np.arange(442) % 3 + 0.5, np.logspace(-3, 2, 11)


@parametrize_with_checks([Ridge(), RidgeCV(alphas=(0.1, 1.0, 10.0))])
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


@pytest.mark.parametrize("per_target", [False, True])
def test_leave_one_out_matches(per_target):
    ours, theirs = (
        kind(ALPHAS, alpha_per_target=per_target).fit(X, Y)
        for kind in (RidgeCV, linear_model.RidgeCV)
    )
    assert_same(ours, theirs, "alpha_", "best_score_")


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


def test_unsupported_options_are_refused():
    for model in (
        Ridge(positive=True),
        Ridge(solver="sag"),
        RidgeCV(scoring="r2"),
        RidgeCV(store_cv_results=True),
    ):
        with pytest.raises(ValueError, match="not supported"):
            model.fit(X, y)
    with pytest.raises(TypeError, match="[Ss]parse"):
        Ridge().fit(scipy.sparse.csr_array(X), y)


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

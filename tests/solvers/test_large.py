"""Designs that are read in several blocks of rows, against an SVD in float64."""

import numpy as np
import pytest

import jaxridge as ridge

pytestmark = pytest.mark.usefixtures("merged_folds")

N, P, LAMS = 2903, 190, np.array([0.02, 3.0])


class Case:
    """float32 without weights, or float64 with them."""

    def __init__(self, kind, dtype):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(N, P))
        if kind == "correlated":
            X += 3 * rng.normal(size=(N, 1))
        if kind == "low rank":
            X = np.repeat(X[:, :10], P // 10, 1) / 8
        if kind == "drifting":
            X[:, 0] += 1000 + np.arange(N) / 300
            X[: N // 5 + 1, 1], X[N // 5 + 1 :, 1] = 1e3, 0.1
        self.X = X.astype(dtype)
        noise = 1e-4 if kind == "nearly exact" else 1
        self.y = (X[:, 2:].sum(1) / P**0.5 + noise * rng.normal(size=N) + 2).astype(dtype)
        self.options, self.w = {}, np.ones(N)
        if dtype is np.float64:
            self.options["weights"] = self.w = rng.integers(0, 3, N).astype(float)
        self.tolerance = 2e-4 if dtype is np.float32 else 1e-9

    def solve(self, lam, w=None):
        """The map from y to coefficients, the centred rows, and the predictions."""
        w, a = self.w if w is None else w, self.w.sum() * lam
        Xc = self.X - w @ self.X / w.sum()
        U, s, Vt = np.linalg.svd(np.sqrt(w)[:, None] * Xc, full_matrices=False)
        G, level = Vt.T * (s / (s**2 + a)) @ U.T * np.sqrt(w), w @ self.y / w.sum()
        return G, Xc, level + Xc @ (G @ (self.y - level))

    def mean_square(self, predictions):
        return self.w @ (self.y - predictions) ** 2 / self.w.sum()

    def check(self, actual, expected):
        np.testing.assert_allclose(actual, expected, atol=self.tolerance * np.abs(expected).max())


@pytest.fixture(params=["independent", "correlated", "low rank", "drifting"])
def case(request, dtype):
    return Case(request.param, dtype)


@pytest.mark.slow
def test_one_lam(case):
    X, y, lam, (G, Xc, fitted) = case.X, case.y, LAMS[0], case.solve(LAMS[0])
    case.check(ridge.fit(X, y, lam, **case.options).predict(X), fitted)
    case.check(ridge.shrinkage(X, lam, **case.options), G @ Xc)
    law = ridge.estimator_distribution(X, y, lam, noise_cov=1, **case.options)
    case.check(law.row_cov, G @ G.T)

    middle, share = (X - Xc)[0].astype(X.dtype), case.w / case.w.sum()
    test = ridge.models.Linear(np.zeros(P, X.dtype), mean_x=middle).moments()
    errors = ridge.errors(X, y, lam, noise_var=1, test=test, **case.options)
    case.check(errors.variance, (G**2).sum() + share @ share)
    # The expected weighted sum of squares of (I − H) ε, for H = Xc G + 1 shareᵀ.
    left, right = np.c_[Xc, np.ones(N)], np.r_[G, share[None]]
    energy = (left.T * share @ left * (right @ right.T)).sum() - 2 * share @ (left * right.T).sum(1)
    case.check(errors.train, case.mean_square(fitted) + 1 + energy)


@pytest.mark.slow
def test_a_grid(case):
    expected = []
    for G, Xc, fitted in map(case.solve, LAMS):
        left = 1 - (1 + np.trace(G @ Xc)) / np.count_nonzero(case.w)
        expected.append(case.mean_square(fitted) / left**2)
    case.check(ridge.gcv(case.X, case.y, LAMS, **case.options), expected)


@pytest.mark.slow
def test_folds_at_one_lam(case):
    folds = np.arange(N) * 5 // N
    fits = np.array([case.solve(LAMS[0], case.w * (folds != i))[2] for i in range(5)])
    expected = fits[folds, np.arange(N)]
    given = dict(X=case.X, y=case.y, lam=LAMS[0], folds=folds, **case.options)
    case.check(ridge.kfold(**given), case.mean_square(expected))
    case.check(ridge.kfold_predict(**given), expected)


@pytest.mark.slow
def test_tiny_residuals_keep_their_digits(dtype):
    case = Case("nearly exact", dtype)
    squares = case.mean_square(case.solve(0.0)[2])
    left = 1 - (1 + P) / np.count_nonzero(case.w)
    case.check(ridge.gcv(case.X, case.y, 0 * LAMS, **case.options), [squares / left**2] * 2)
    moments = ridge.Moments.from_samples(case.X, case.y, **case.options)
    case.check(moments.mse(moments.fit(0.0)), squares)


def test_many_targets(x64):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(400, 130)), rng.normal(size=(400, 700))
    Xc = X - X.mean(0)
    coef = np.array(
        [np.linalg.solve(Xc.T @ Xc + 400 * lam * np.eye(130), Xc.T @ Y) for lam in LAMS]
    )
    path = ridge.fit(X, Y, LAMS)
    np.testing.assert_allclose(path.coef, coef, atol=1e-12)
    np.testing.assert_allclose(path.predict(X[:3]), Xc[:3] @ coef + Y.mean(0), atol=1e-12)
    np.testing.assert_allclose(ridge.fit(X, Y, LAMS[0]).coef, coef[0], atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, np.ones(600, "float32")], ids=["plain", "weighted"])
def test_an_outlier_costs_no_more_in_the_first_row(weights):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(600, 60)).astype("float32")
    y = (X @ rng.normal(size=60) + rng.normal(size=600)).astype("float32")
    X[0] *= 1e5
    Xc = X - X.mean(0, dtype=float)
    expected = np.linalg.solve(Xc.T @ Xc + 60 * np.eye(60), Xc.T @ y)
    coef = ridge.fit(X, y, 0.1, weights=weights).coef
    assert np.linalg.norm(np.asarray(coef) - expected) < 5e-4 * np.linalg.norm(expected)


def test_a_held_out_prediction_ignores_its_own_target():
    case = Case("independent", np.float32)
    placeholder, given = case.y.copy(), dict(lam=LAMS[0], folds=np.arange(N) * 5 // N)
    placeholder[:3] = 1e9
    expected = ridge.kfold_predict(case.X, case.y, **given)[:3]
    np.testing.assert_array_equal(ridge.kfold_predict(case.X, placeholder, **given)[:3], expected)

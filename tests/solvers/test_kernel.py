import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from sklearn.kernel_ridge import KernelRidge

import jaxridge as ridge

RNG = np.random.default_rng(0)


def results(rows, new, y, truth, lams, **options):
    fit, test = ridge.fit(rows, y, lams, **options), ridge.Moments.from_samples(new, truth)
    errors = ridge.errors(rows, y, lams, noise_var=0.2, test=test, **options)
    scores = (ridge.loo, ridge.gcv, ridge.reml, ridge.kfold)
    found = [score(rows, y, lams, **options) for score in scores]
    return [fit.predict(new), test.mse(fit), errors.train, errors.test, *found]


CASES = {
    "tall": (13, 4, dict()),
    "wide": (9, 14, dict(intercept="drop", weights=np.r_[0, RNG.uniform(0.5, 2, 8)])),
    "none": (10, 6, dict(intercept="none", weights=RNG.uniform(0.5, 2, 10))),
}


def problem(name):
    n, p, options = CASES[name]
    rng = np.random.default_rng(1)
    X, new = rng.normal(size=(n, p)) + 0.3, rng.normal(size=(7, p))
    return X, new, np.sin(X.sum(1)), np.sin(new.sum(1)), options


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_linear_kernel_is_its_design(name, dtype):
    (X, new, y, truth, options), lams = problem(name), np.array([1e-7, 0.01, 1])
    found = results(ridge.Kernel(X @ X.T), new @ X.T, y, truth, lams, **options)
    with jax.enable_x64(True):
        expected = results(X, new, y, truth, lams, **options)
    tolerance = 3e-4 if dtype is np.float32 else 1e-9
    for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 10, err_msg=str(place))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tall", "wide"])
def test_derivatives_through_a_linear_kernel(name, x64):
    X, new, y, truth, options = problem(name)

    def through_kernel(X):
        return results(ridge.Kernel(X @ X.T), new @ X.T, y, truth, 0.1, **options)

    found, expected = (
        jax.jit(lambda X, f=f: jax.jvp(f, (X,), (jnp.cos(5 * X),))[1])(X)
        for f in (through_kernel, lambda X: results(X, new, y, truth, 0.1, **options))
    )
    for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_allclose(ours, theirs, 1e-8, 1e-10, err_msg=str(place))


def gaussian(a, b, length=1.0):
    return jnp.exp(-((a[:, None] - b[None]) ** 2) / (2 * length**2))


X1 = np.linspace(-3, 3, 60)
Y1 = np.sin(2 * X1) + 0.1 * RNG.normal(size=60)


@pytest.mark.slow
@pytest.mark.parametrize("lam", [1e-3, [1e-3], [1e-3, 1]], ids=["one", "list", "grid"])
def test_a_gaussian_kernel_matches_scikit_learn(lam, dtype):
    K, new = np.asarray(gaussian(X1, X1)), np.asarray(gaussian(X1[:5] + 0.03, X1))
    theirs = KernelRidge(60e-3, kernel="precomputed").fit(K.astype(float), Y1)
    fit, tolerance = (
        ridge.fit(ridge.Kernel(K), Y1, lam, intercept="none"),
        1e4 * np.finfo(dtype).eps,
    )
    np.testing.assert_allclose(fit.coef.reshape(-1, 60)[0], theirs.dual_coef_, atol=5 * tolerance)
    np.testing.assert_allclose(
        fit.predict(new).reshape(-1, 5)[0], theirs.predict(new), 0, tolerance
    )


@pytest.mark.slow
def test_a_length_scale_is_tuned_with_lam(x64):
    def score(x):
        return ridge.loo(ridge.Kernel(gaussian(X1, X1, x["length"])), Y1, x["lam"])

    best = ridge.tune(score, dict(length=1.0, lam=1e-3))
    steps = (0.97, 1), (1.03, 1), (1, 0.9), (1, 1.1)
    others = [score(dict(length=a * best.lam["length"], lam=b * best.lam["lam"])) for a, b in steps]
    assert best.converged and best.loss <= min(others)


@pytest.mark.slow
def test_refusals_and_absent_rows():
    K = np.asarray(gaussian(X1, X1), float)
    for bad in (K - 0.5, -K, np.triu(K)):
        with pytest.raises(ValueError, match="indefinite or asymmetric"):
            ridge.fit(ridge.Kernel(bad), Y1, 0.1)
    assert np.isnan(jax.jit(lambda K: ridge.kfold(ridge.Kernel(K), Y1, 0.1))(K - 0.5))
    with pytest.raises(ValueError, match="needs the columns"):
        ridge.posterior(ridge.Kernel(K), Y1, 0.1, noise_var=1).predictive_variance(K)
    holed, weights = K.copy(), np.r_[0, np.ones(59)]
    holed[0], holed[:, 0] = np.nan, np.nan
    np.testing.assert_allclose(
        ridge.loo(ridge.Kernel(holed), Y1, 0.01, weights=weights),
        ridge.loo(ridge.Kernel(K[1:, 1:]), Y1[1:], 0.01),
        rtol=1e-4,
    )


@pytest.mark.slow
@pytest.mark.parametrize("intercept", ["fit", "drop"])
def test_folds_of_hundreds_of_rows_match_refits(intercept, dtype):
    rng, lams = np.random.default_rng(2), np.array([1e-3, 1])
    X, y, weights = (
        rng.normal(size=(259, 1100)) + 0.2,
        rng.normal(size=259),
        rng.integers(3, size=259),
    )
    options = dict(intercept=intercept, weights=weights) if intercept == "drop" else {}
    narrow = np.linalg.qr(X.T, mode="r").T
    expected = [
        oracle.held_out(narrow, y, lam, oracle.blocks(259, 3), **options)[0] for lam in lams
    ]
    for rows in (X, ridge.Kernel(X @ X.T)):
        found = ridge.kfold(rows, y, lams, folds=3, **options)
        np.testing.assert_allclose(found, expected, rtol=2e-5 if dtype is np.float32 else 1e-9)


@pytest.mark.slow
def test_such_folds_have_derivatives_and_reach_lam_zero(x64):
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(256, 5)), rng.normal(size=256)

    def score(rows, lam):
        return ridge.kfold(rows, y, lam, folds=2)

    for fn, lam in ((score, 0.0), (jax.grad(score, 1), 0.5)):
        np.testing.assert_allclose(fn(ridge.Kernel(X @ X.T), lam), fn(X, lam), rtol=1e-8)


@pytest.mark.parametrize("lam", [1e-5, 1e-7, 1e-14])
def test_one_small_lam_does_not_magnify_the_null_space(lam, dtype):
    rng = np.random.default_rng(2)
    X, Y = rng.normal(size=(40, 4)), rng.normal(size=(40, 2))
    K, Y, Z = (X @ X.T).astype(dtype), Y.astype(dtype), X - X.mean(0)
    residuals = Y - Y.mean(0) - Z @ np.linalg.solve(Z.T @ Z + 40 * lam * np.eye(4), Z.T @ Y)
    fit, tolerance = ridge.fit(ridge.Kernel(K), Y, lam), 1e-5 if dtype == np.float32 else 1e-9
    np.testing.assert_allclose(fit.residuals(K, Y), residuals, atol=tolerance)
    cov = ridge.Moments.from_samples(K, Y).residual_cov(fit, np.cov(Y.T, bias=True))
    np.testing.assert_allclose(cov, np.cov(residuals.T, bias=True), atol=tolerance)


@pytest.mark.slow
def test_small_eigenvalues_of_a_float32_kernel_reach_its_predictions():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 2))
    y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=500)
    K, lams = np.exp(-((x[:, None] - x) ** 2).sum(-1) / 2), [1e-4, 1e-5]
    fit = ridge.fit(ridge.Kernel(K.astype(np.float32)), y, lams, intercept="none")
    expected = [K @ np.linalg.solve(K + 500 * lam * np.eye(500), y) for lam in lams]
    np.testing.assert_allclose(fit.predict(K), expected, atol=5e-4)

"""Every single-design function against dense textbook formulas."""

import jax
import numpy as np
import oracle
import pytest
from problems import population_rows, problem, reml_constants

import jaxridge as ridge

pytestmark = pytest.mark.usefixtures("merged_folds")

LAMS = np.array([0.01, 0.3, 20.0])


def cases(double, single=""):
    """Kinds of problem to run in float64, and in float32."""
    pairs = [(kind, np.float64) for kind in double.split()] + [
        (kind, np.float32) for kind in single.split()
    ]
    ids = [f"{kind}-{dtype.__name__}" for kind, dtype in pairs]
    return pytest.mark.parametrize(("case", "dtype"), pairs, indirect=True, ids=ids)


@pytest.fixture
def case(request):
    return problem(request.param)


def check(dtype, actual, expected):
    expected = np.asarray(expected)
    tolerance = 1e-10 if dtype is np.float64 else 2e-4
    assert actual.dtype == dtype and actual.shape == expected.shape
    np.testing.assert_allclose(
        actual, expected, rtol=tolerance, atol=tolerance * abs(expected).max()
    )


@pytest.mark.sampled
@cases("tall-dead wide-dead wide-none differences wide-free gram-dead", "wide-drop gram gram-wide")
def test_fit_and_matrices(case, dtype):
    X, y, options = case
    at = population_rows(X.shape[1])[0]
    G, R, _, Xc = map(
        np.array, zip(*[oracle.parts(X, lam, **options) for lam in LAMS], strict=True)
    )
    design = ridge.factor(X, **options)
    fit = ridge.fit(design, y, LAMS)
    check(dtype, fit.coef, G @ y)
    check(dtype, fit.predict(at), [oracle.smoother(X, at, lam, **options) @ y for lam in LAMS])
    check(dtype, fit.intercept, [oracle.smoother(X, 0 * at, lam, **options)[0] @ y for lam in LAMS])
    check(dtype, ridge.resolvent(design, LAMS), R)
    check(dtype, ridge.shrinkage(design, LAMS), G @ Xc)
    check(dtype, ridge.dof(design, LAMS), np.trace(G @ Xc, axis1=1, axis2=2))
    inflation = [np.diag(np.linalg.inv(r)) * np.diag(r) for r in R]
    check(dtype, ridge.condition_number(design, LAMS), np.sqrt(np.max(inflation, 1)))
    check(dtype, ridge.fit(X, y, LAMS[0], **options).coef, G[0] @ y)


@pytest.mark.sampled
@cases("tall-dead wide-dead wide-drop wide-none differences gram", "square wide gram-dead")
def test_errors(case, dtype):
    X, mean, options = case
    by_row = X.shape[1] % 2
    rows = population_rows(X.shape[1])
    noise = np.linspace(0.1, 0.9, len(X)) if by_row else 0.25
    given = dict(noise_var=noise, test=ridge.Moments.from_samples(*rows, noise_var=0.5), **options)
    expected = np.array([oracle.errors(X, mean, lam, noise, *rows, **options) for lam in LAMS]).T
    for lams in [slice(None), 0] if X.shape[1] >= 50 else [slice(None)]:
        train, bias2, variance, spread = expected[:, lams]
        errors = ridge.errors(X, mean, LAMS[lams], **given)
        check(dtype, errors.train, train)
        check(dtype, errors.bias2, bias2)
        check(dtype, errors.variance, variance)
        check(dtype, errors.test, bias2 + variance + 0.5)
    if dtype is np.float64:
        check(dtype, ridge.error_spread(X, mean, LAMS[lams], **given), spread)


@pytest.mark.sampled
@cases("tall-dead wide-dead wide-drop differences wide-free", "square gram-wide")
def test_scores(case, dtype):
    X, y, options = case
    n, fixed, design = len(X), reml_constants(X, options), ridge.factor(X, **options)
    refits = [oracle.held_out(X, y, lam, oracle.blocks(n, n), **options) for lam in LAMS]
    check(dtype, ridge.loo(design, y, LAMS), [score for score, _ in refits])
    check(dtype, ridge.loo_predict(design, y, LAMS), [predictions for _, predictions in refits])
    rows = len(fixed["counted"])
    check(
        dtype,
        ridge.gcv(design, y, LAMS),
        [oracle.gcv(X, y, lam, rows=rows, **options) for lam in LAMS],
    )
    likelihood, variance = np.array([oracle.reml(X, y, lam, **options, **fixed) for lam in LAMS]).T
    check(dtype, ridge.reml(design, y, LAMS), likelihood)
    check(dtype, ridge.reml_noise_var(design, y, LAMS), variance)


@pytest.mark.sampled
@cases("long wide-dead differences wide-free", "gram")
def test_kfold(case, dtype):
    X, y, options = case
    refits = [oracle.held_out(X, y, lam, oracle.blocks(len(X), 3), **options) for lam in LAMS]
    check(dtype, ridge.kfold(X, y, LAMS, folds=3, **options), [score for score, _ in refits])


@pytest.mark.sampled
@cases("gram gram-dead gram-none gram-wide")
def test_kfold_at_one_lam(case, dtype):
    X, y, options = case
    score, predictions = oracle.held_out(X, y, 0.3, oracle.blocks(len(X), 3), **options)
    check(dtype, ridge.kfold(X, y, 0.3, folds=3, **options), score)
    check(dtype, ridge.kfold_predict(X, y, 0.3, folds=3, **options), predictions)


@pytest.mark.sampled
@cases("tall-dead wide-none differences", "gram")
def test_moments_fit_equals_the_fit_to_their_rows(case, dtype):
    X, y, options = case
    weights = options.pop("weights")
    halves = [
        ridge.Moments.from_samples(
            X[i::2], y[i::2], weights=None if weights is None else weights[i::2]
        )
        for i in (0, 1)
    ]
    fit = halves[0].merge(halves[1]).fit(LAMS, **options)
    at, target = population_rows(X.shape[1])
    predictions = np.array(
        [oracle.smoother(X, at, lam, weights=weights, **options) @ y for lam in LAMS]
    )
    check(dtype, fit.predict(at), predictions)
    check(
        dtype,
        ridge.Moments.from_samples(at, target).mse(fit),
        ((predictions - target) ** 2).mean(1),
    )


@pytest.mark.sampled
@cases("wide-dead differences wide-drop gram")
def test_distribution_posterior_and_virtual_samples(case, dtype):
    X, y, options = case
    G, R, m, Xc = oracle.parts(X, 0.3, **options)
    law = ridge.estimator_distribution(X, y, 0.3, noise_cov=0.5, **options)
    check(np.float64, law.mean, G @ y)
    check(np.float64, law.row_cov, G @ G.T)
    check(np.float64, law.std, np.sqrt(0.5 * (G**2).sum(1)))

    belief, at = (
        ridge.posterior(X, y, 0.3, noise_var=0.5, **options),
        population_rows(X.shape[1])[0],
    )
    check(np.float64, belief.cov, 0.5 * R)
    total = len(X) if options["weights"] is None else options["weights"].sum()
    d = at - m @ X
    check(
        np.float64,
        belief.predictive_variance(at),
        0.5 * (1 + m.sum() / total + ((d @ R) * d).sum(1)),
    )
    draws = np.asarray(belief.sample(jax.random.key(0), (20_000,)))
    scale = np.sqrt(0.5 * np.diag(R))
    assert abs((np.cov(draws.T) - 0.5 * R) / np.outer(scale, scale)).max() < 0.05

    rows, targets = map(np.asarray, ridge.virtual_samples(X, y, 0.3, **options))
    np.testing.assert_allclose(np.linalg.lstsq(rows, targets)[0], G @ y, atol=1e-10)

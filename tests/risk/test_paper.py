"""The paper's formulas as printed, simulation, its errata, and the post's claims."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import population_rows, problem
from pytest import approx
from sklearn.linear_model import Ridge

import jaxridge as ridge
from jaxridge import models

pytestmark = pytest.mark.usefixtures("x64")
NODES, MASS = np.polynomial.legendre.leggauss(60)
MASS = MASS / 2


def printed(rows, lam):
    """The paper's X, A, R and Z, with samples as columns."""
    X, N = rows.T, len(rows)
    A = np.eye(N) - 1 / N
    R = np.linalg.inv(X @ A @ X.T + lam * N * np.eye(len(X)))
    return X, A, R, R @ X @ A @ X.T


@pytest.mark.sampled
@pytest.mark.parametrize("n", [12, 3])
def test_theorems_2_3_and_3_1_and_3_3_as_printed(n):
    rng = np.random.default_rng(0)
    rows, (x, _), lam, noise = (
        rng.normal(size=(n, 4)) + 1,
        population_rows(4),
        0.3,
        np.array([0.2, 0.5]),
    )
    F, y, (X, A, R, Z) = np.sin(rows[:, :2]), np.sin(x[:, :2]), printed(rows, lam)
    test = ridge.Moments.from_samples(x, y, noise_var=noise)
    B = np.linalg.solve(np.cov(x.T, bias=True) + lam * np.eye(4), (x - x.mean(0)).T @ y / len(x))
    E, s = F.T - B.T @ X, noise.sum()
    bias = -lam * n * R @ B + R @ X @ A @ E.T
    train = s + 2 * lam * np.trace(X.T @ R @ B @ E)
    train += (
        s * np.trace(Z @ (R @ X @ X.T - 2 * np.eye(4)))
        + np.trace(bias @ bias.T @ X @ X.T)
        - 2 * np.trace((X.T @ R @ X @ A - np.eye(n) / 2) @ E.T @ E)
    ) / n
    M, m = B + bias, len(x)
    testing = (
        (y**2).sum() / m
        + s
        - 2 * np.trace(x.T @ y / m @ M.T)
        + np.trace(x.T @ x / m @ (s * Z @ R + M @ M.T))
    )

    errors = ridge.errors(rows, F, lam, noise_var=noise, test=test, intercept="drop")
    assert (errors.train.sum().item(), errors.test.sum().item()) == approx(
        (train, testing), rel=1e-10
    )
    law = ridge.estimator_distribution(rows, F, lam, noise_cov=noise)
    np.testing.assert_allclose(law.bias(test.fit(lam).coef), bias, atol=1e-12)
    np.testing.assert_allclose(law.row_cov, Z @ R, atol=1e-12)
    fit = test.fit(lam, intercept="drop")
    cov_y = np.cov(y.T, bias=True) + np.diag(noise)
    np.testing.assert_allclose(
        test.residual_cov(fit, cov_y), np.cov((y - x @ B).T, bias=True) + np.diag(noise)
    )
    np.testing.assert_allclose(fit.conditional_error(rows, F, noise_var=noise), E.T**2 + noise)


def test_against_simulated_scikit_learn_refits():
    X, mean, options = problem("wide-none")
    (x, y), noise, weights = population_rows(9), np.linspace(0.1, 1, 6), options["weights"]
    Y = mean[:, None] + np.sqrt(noise)[:, None] * np.random.default_rng(0).normal(size=(6, 200_000))
    refits = Ridge(0.2 * weights.sum()).fit(X, Y, weights)
    train = weights @ (refits.predict(X) - Y) ** 2 / weights.sum()
    test = ((refits.predict(x) - y[:, None]) ** 2).mean(0)
    given = dict(noise_var=noise, test=ridge.Moments.from_samples(x, y), weights=weights)
    errors = ridge.errors(X, mean, 0.2, **given)
    assert (errors.train.item(), errors.test.item()) == approx(
        (train.mean(), test.mean()), rel=5e-3
    )
    assert ridge.error_spread(X, mean, 0.2, **given).item() == approx(test.std(), rel=1e-2)


@pytest.mark.slow
def test_intervals_cover_and_samples_follow_a_singular_law():
    X, mean, _ = problem("wide")
    F, cov = np.c_[mean, -mean, mean**2], np.array([[1, 0.5, 1], [0.5, 2, 0.5], [1, 0.5, 1]])
    law = ridge.estimator_distribution(X, F, 0.2, noise_cov=cov)
    noise = np.random.default_rng(0).multivariate_normal(np.zeros(3), cov, (20_000, 6))
    refits = np.asarray(jax.vmap(lambda Y: ridge.fit(X, Y, 0.2).coef)(F + noise))
    lower, upper = map(np.asarray, jax.vmap(lambda coef: law.interval(0.9, around=coef))(refits))
    assert ((lower < np.asarray(law.mean)) & (np.asarray(law.mean) < upper)).mean(0) == approx(
        0.9, abs=0.01
    )
    assert np.linalg.matrix_rank(law.row_cov) == 5
    draws = np.asarray(law.sample(jax.random.key(0), 20_000))
    np.testing.assert_allclose(
        np.cov(draws.reshape(20_000, -1).T), np.kron(law.row_cov, cov), atol=0.01
    )


@pytest.mark.slow
def test_the_selected_draw_of_section_3_4():
    model = models.Polynomial(lambda xi: jnp.exp(xi) - math.sinh(1), 20, 0.09)
    xi = np.random.default_rng(0).uniform(-1, 1, (4000, 20))[284]
    for support, p, values in [
        ((-1, 1), 9, (0.130920, 0.171946)),
        ((1, 2), 4, (0.143279, 1.640485)),
    ]:
        given = dict(ps=range(1, 21), noise_var=0.09, test=model.moments(support), intercept="drop")
        grid = ridge.error_grid(model.features(xi)[None], model.f(xi)[None], [0.9], **given)
        assert grid.best().p.item() == p
        assert (grid.train[0, p - 1].item(), grid.test[0, p - 1].item()) == approx(values, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: models.Linear(jnp.ones((2, 2)), [0.1, 0.5], cov_x=[[1, 2], [2, 4]], mean_x=[1, 0]),
        lambda: models.Polynomial(jnp.tanh, 2, 0.1, density=models.Normal(1, 0.5)),
        lambda: models.Multiplicative(
            jnp.abs, models.Powers(2), 0.2, factor_mean=2, density=models.Density(jnp.exp, -1, 1)
        ),
        lambda: models.Table(*population_rows(2), 0.1, replace=True),
    ],
    ids=["linear", "normal", "multiplicative", "table"],
)
def test_a_models_moments_are_those_of_its_samples(make):
    model = make()
    X, y, _ = map(np.asarray, model.sample(jax.random.key(0), 400_000))
    moments = model.moments()
    pairs = [
        (moments.mean_x, X.mean(0)),
        (moments.mean_y, y.mean(0)),
        (moments.cov_x, np.cov(X.T)),
        (moments.cov_xy, (X - X.mean(0)).T @ y / len(X)),
        (moments.var_y + moments.noise_var, y.var(0)),
    ]
    for exact, sampled in pairs:
        np.testing.assert_allclose(exact, sampled, rtol=0.01, atol=0.01)


def two_points():
    """x is 1 or 3, and y = x ± 1."""
    x, y = np.array([1.0, 1, 3, 3]), np.array([0.0, 2, 2, 4])
    return x, y, ridge.Moments.from_samples(x[:, None], y)


def test_erratum_2_2_solves_the_problem_with_an_intercept():
    x, y, moments = two_points()
    candidates = np.linspace(0, 1, 6001)
    minimiser = candidates[np.argmin([np.mean((b * x - y) ** 2) + b**2 for b in candidates])]
    assert moments.fit(1).coef.item() == approx(0.5) != minimiser
    assert moments.fit(1, intercept="none").coef.item() == approx(minimiser)


def test_erratum_2_4_has_no_mean_term():
    x, y, moments = two_points()
    fit, as_printed = (
        moments.fit(1, intercept="drop"),
        y.var() - 2 * 0.5 * 1 + 0.25 * (x.var() + x.mean() ** 2),
    )
    assert (
        moments.residual_moments(fit).var.item() == approx(np.var(y - x / 2)) == 1.25 != as_printed
    )
    assert moments.mse(fit).item() == approx(np.mean((y - x / 2) ** 2)) == 2.25


def example(factor_mean):
    model = models.Multiplicative(jnp.exp, models.Powers(3), 0.25, factor_mean=factor_mean)
    moments = model.moments()
    fit = moments.fit(0.9, intercept="drop")
    x, f = np.asarray(model.features(NODES)), np.exp(NODES)
    predicted = x @ np.asarray(fit.coef)
    return moments, fit, x, f, predicted, MASS @ ((factor_mean * f - predicted) ** 2 + 0.25 * f**2)


def test_erratum_2_42_is_a_raw_moment():
    moments, raw = models.Polynomial(jnp.exp, 3, 0.25).moments(), MASS @ np.exp(2 * NODES) + 0.25
    assert (moments.var_y + moments.noise_var).item() == approx(raw - math.sinh(1) ** 2)
    assert (raw, raw - math.sinh(1) ** 2) == approx((2.063, 0.682), abs=1e-3)


def test_erratum_2_41_with_2_45_subtracts_the_mean_twice():
    moments, fit, _, f, _, true_error = example(1)
    true = true_error - (MASS @ f) ** 2
    assert moments.residual_moments(fit).var.item() == approx(true)
    assert (true - (MASS @ f) ** 2, true) == approx((-0.872, 0.509), abs=1e-3)


def test_erratum_2_39_lacks_the_factors_mean():
    moments, _, x, f, _, _ = example(2)
    as_printed = (MASS * f) @ x[:, 0]
    assert (as_printed, moments.cov_xy[0].item()) == approx((0.637, 1.274), abs=1e-3)


def test_erratum_3_7_lacks_the_squared_mean():
    moments, fit, _, f, predicted, true_error = example(1)
    as_printed = MASS @ (0.25 * f**2 + predicted**2 - 2 * predicted * f)
    assert moments.mse(fit).item() == approx(true_error)
    assert (as_printed, true_error) == approx((0.076, 1.890), abs=1e-3)


def test_erratum_proposition_2_7_needs_x_to_determine_f():
    """With x = ξ² and f = ξ, y has variance ξ² + σ² given x, and σ² only given ξ."""
    model = models.Additive(lambda xi: xi, lambda xi: xi[:, None] ** 2, 0.01)
    X, y, mean = map(np.asarray, model.sample(jax.random.key(0), 100_000))
    assert y[X[:, 0] > 1].var() > 10 * y[X[:, 0] < -1].var()
    assert (y - mean)[X[:, 0] > 1].var() == approx((y - mean)[X[:, 0] < -1].var(), rel=0.05)


def test_errata_4_21_and_4_25():
    rows, B, lam = problem("tall")[0], np.arange(1.0, 5), 0.3
    (_, _, R, Z), B_lam = printed(rows, lam), np.asarray(models.Linear(B).moments().fit(lam).coef)
    law = ridge.estimator_distribution(rows, rows @ B, lam, noise_cov=1)
    np.testing.assert_allclose(law.bias(B_lam), Z @ B - B_lam)
    assert not np.allclose(law.bias(B_lam), B_lam + Z @ B)
    square = np.outer(law.bias(B), law.bias(B)) / (12 * lam) ** 2
    np.testing.assert_allclose(square, R @ np.outer(B, B) @ R)
    assert not np.allclose(square, R @ np.outer(B, B_lam) @ R)


def test_erratum_3_32_is_unstable():
    terms = sum(
        math.factorial(20) / math.factorial(s) * ((-1) ** s * math.e - 1 / math.e)
        for s in range(21)
    )
    as_printed = (terms - 2 * math.sinh(1) / 21) / (2 * math.sqrt(1 / 41 - 1 / 21**2))
    assert models.Polynomial(jnp.exp, 20, 0).moments().cov_xy[19].item() == approx(0.1016, abs=1e-4)
    assert abs(as_printed - 0.1016) > 1


def test_the_posts_penalty_prior_and_identity():
    X, y, _ = problem("tall")
    gamma, a = np.triu(np.ones((4, 4))), 12 * 0.3
    Xc, yc, penalty = X - X.mean(0), y - y.mean(), a * gamma.T @ gamma
    b = np.asarray(ridge.fit(X, y, 0.3, tikhonov=gamma).coef)
    np.testing.assert_allclose(Xc.T @ (yc - Xc @ b), penalty @ b)
    assert not np.allclose(Xc.T @ (yc - Xc @ b), a * gamma @ gamma.T @ b)

    cov = ridge.posterior(X, y, 0.3, noise_var=0.25, tikhonov=gamma).cov
    np.testing.assert_allclose(cov, np.linalg.inv(Xc.T @ Xc / 0.25 + penalty / 0.25))
    assert not np.allclose(np.linalg.solve(Xc.T @ Xc / 0.25 + penalty, Xc.T @ yc / 0.25), b)

    assert (Xc @ b) @ (yc - Xc @ b) == approx(b @ penalty @ b)
    rows, targets = map(np.asarray, ridge.virtual_samples(X, y, 0.3, tikhonov=gamma))
    assert (rows @ b) @ (targets - rows @ b) == approx(0, abs=1e-12)


def test_the_expected_error_is_the_mean_over_the_posterior():
    X, y, _ = problem("wide")
    belief, x = ridge.posterior(X, y, 0.3, noise_var=0.5, intercept="none"), population_rows(9)[0]
    misses = (np.asarray(belief.sample(jax.random.key(0), 100_000)) - np.asarray(belief.mean)) @ x.T
    assert belief.expected_error(x).item() == approx(np.mean(misses**2) + 0.5, rel=0.01)

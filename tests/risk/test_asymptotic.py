import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxridge as ridge
from jaxridge.models import Linear


@pytest.mark.sampled
@pytest.mark.parametrize("p", [40, 200, 400])
def test_the_ridgeless_limit_of_isotropic_features(p, dtype):
    """Theorem 1 of Hastie, Montanari, Rosset and Tibshirani (2022)."""
    moments, gamma = Linear(np.full(p, 2 / p**0.5, dtype), 0.5).moments(), p / 100
    found = ridge.asymptotic_errors(moments, 0, n=100, intercept="none")
    bias2 = 4 * max(1 - 1 / gamma, 0)
    variance = 0.5 * (gamma / (1 - gamma) if gamma < 1 else 1 / (gamma - 1))
    expected = [bias2, variance, 0.5 * max(1 - gamma, 0)]
    np.testing.assert_allclose([found.bias2, found.variance, found.train], expected, 2e-5, 1e-6)


@pytest.mark.slow
def test_it_diverges_at_interpolation_and_tunes_to_the_known_optimum():
    moments = Linear(jnp.full(50, 2 / 50**0.5), 0.5).moments()
    assert ridge.asymptotic_errors(moments, 0, n=51).test == np.inf
    n = jnp.array([20.0, 50, 200])

    def risk(lams):
        return jnp.diagonal(ridge.asymptotic_errors(moments, lams, n=n, intercept="none").test)

    np.testing.assert_allclose(ridge.tune(risk, jnp.ones(3)).lam, 0.5 * 50 / n / 4, rtol=2e-3)


def populations(p):
    rng = np.random.default_rng(0)
    coef, variances = rng.normal(size=p) / p**0.5, rng.uniform(0.2, 2, p)
    train = dict(cov_x=variances, mean_x=rng.normal(size=p) / p**0.5)
    test = dict(cov_x=variances[::-1], mean_x=rng.normal(size=p) / 5)
    return coef, train, test


@pytest.mark.slow
@pytest.mark.parametrize("intercept", ["fit", "drop", "none"])
def test_against_a_sweep_with_a_shifted_population_and_omitted_columns(intercept):
    coef, train, test = populations(250)
    model, test = Linear(coef, 0.3, **train), Linear(coef, 0.2, **test).moments()
    given = dict(ps=[40, 250], test=test, intercept=intercept)
    lams = np.array([0, 0.3])
    swept = ridge.sweep(jax.random.key(0), model, n=100, lams=lams, draws=200, **given)
    limit = ridge.asymptotic_errors(model.moments(), lams, n=100, **given)
    for name in ("train", "bias2", "variance", "test"):
        draws = np.asarray(getattr(swept, name))
        allowed = 0.03 * draws.mean(0) + 3 * draws.std(0) / len(draws) ** 0.5 + 1e-6
        np.testing.assert_array_less(abs(getattr(limit, name) - draws.mean(0)), allowed, name)


@pytest.mark.slow
@pytest.mark.parametrize("intercept", ["drop", "none"])
def test_diagonal_moments_are_the_dense_ones(intercept, x64):
    coef, train, test = populations(260)
    train["cov_x"][:2], gamma, lams = 0, np.linspace(0.5, 2, 260), np.array([0, 0.1])

    def results(form, scale):
        def moments(cov_x, mean_x):
            given = dict(mean_x=mean_x, mean_y=mean_x @ coef + 1, cov_xy=scale * cov_x * coef)
            var_y = scale * cov_x @ coef**2 + 0.1
            return ridge.Moments.from_covariance(cov_x=form(scale * cov_x), var_y=var_y, **given)

        ours, other, options = moments(**train), moments(**test), dict(intercept=intercept)
        limit = ridge.asymptotic_errors(
            ours, lams, n=[100, 400], ps=[150, 260], test=other, tikhonov=gamma, **options
        )
        fit = ours.fit(lams, tikhonov=gamma, **options)
        return limit.train, limit.test, fit.coef, other.mse(fit), ours.leading(258).var_y

    diagonal, dense = (
        jax.jvp(lambda x, form=form: results(form, x), (1.0,), (1.0,))
        for form in (jnp.array, jnp.diag)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-7, 1e-9), diagonal, dense)


@pytest.mark.slow
def test_derivatives_match_differences(x64):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 6)), rng.normal(size=(30, 2))

    @jax.jit
    def risk(t):
        moments = ridge.Moments.from_samples(X + t * X**2, y, noise_var=t)
        errors = ridge.asymptotic_errors(moments, t / 3, n=4 + t)
        return (errors.test + errors.train).sum()

    h, slope = 1e-4, jax.jit(jax.grad(risk))
    np.testing.assert_allclose(slope(0.3), (risk(0.3 + h) - risk(0.3 - h)) / (2 * h), rtol=1e-6)
    curvature = jax.jvp(slope, (0.3,), (1.0,))[1]
    np.testing.assert_allclose(curvature, (slope(0.3 + h) - slope(0.3 - h)) / (2 * h), rtol=1e-5)


def test_bad_input():
    moments = Linear(jnp.ones(3)).moments()
    with pytest.raises(ValueError, match="n must be above 1"):
        ridge.asymptotic_errors(moments, 0.1, n=1)
    with pytest.raises(ValueError, match="must be Moments"):
        ridge.asymptotic_errors(np.eye(3), 0.1, n=5)


@pytest.mark.slow
def test_the_training_error_without_noise_and_with_endless_rows():
    noiseless, noisy = (Linear(jnp.ones(10), noise).moments() for noise in (0, 0.25))
    found = ridge.asymptotic_errors(noiseless, 0, n=11, intercept="drop").train
    np.testing.assert_allclose(found, 0, atol=1e-9)
    found = ridge.asymptotic_errors(noisy, 0.1, n=1e30).train
    np.testing.assert_allclose(found, 0.25 + 10 / 11**2, 1e-5)

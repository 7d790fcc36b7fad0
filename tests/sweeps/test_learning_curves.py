"""The axis for n, and grids with far more columns than rows, against dense formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jaxridge as ridge
from jaxridge._sweeps.kernels import plan as planning

KEY, LAMS = jax.random.key(0), np.array([1e-3, 0.5])


def data(n, P, seed=0):
    rng = np.random.default_rng(seed)
    X, at = rng.normal(size=(2, n, P)) + 0.5, 1.2 * rng.normal(size=(25, P)) + 0.3
    return X, np.sin(X[..., 0]) + X[..., 1], at, np.sin(at[:, 0]) + at[:, 1]


def dense(X, mean, ns, ps, noise, at, truth, weights=None, tikhonov=None, **options):
    def cell(X, mean, n, p, lam):
        given = dict(
            weights=None if weights is None else weights[:n],
            tikhonov=None if tikhonov is None else tikhonov[:p],
        )
        level = noise if np.ndim(noise) == 0 else noise[:n]
        found = oracle.errors(X[:n, :p], mean[:n], lam, level, at[:, :p], truth, **given, **options)
        return found[:3]

    return np.array(
        [
            [[[cell(*x, n, p, lam) for lam in LAMS] for p in ps] for n in ns]
            for x in zip(X, mean, strict=True)
        ]
    )


def parts(result):
    return np.stack([result.train, result.bias2, result.variance], -1)


RNG = np.random.default_rng(1)
UNEVEN = dict(weights=np.r_[1, 0, RNG.uniform(0.5, 2, 10)], noise=RNG.uniform(0.1, 1, 12))
CASES = {
    "updates": (6, [12, 3, 7], [6, 2, 3, 4, 5], {}),
    "updates-uneven": (6, [5, 12], range(1, 7), UNEVEN | dict(intercept="drop")),
    "rows": (5, range(2, 13), [5], {}),
    "rows-drop": (14, range(2, 13), [14], dict(intercept="drop")),
    "rows-none": (5, range(1, 13), [4], dict(intercept="none")),
    "grams": (90, [12, 4], [90, 2, 11, 50], {}),
    "grams-drop": (90, [12], [80], dict(intercept="drop", tikhonov=RNG.uniform(0.5, 2, 90))),
    "grams-uneven": (90, [6, 12], [40, 90], UNEVEN | dict(intercept="none")),
    "grams-repaired": (90, [8, 12], [40, 90], dict(tikhonov=np.r_[0, RNG.uniform(0.5, 2, 89)])),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_every_route_over_n(name, dtype, routes):
    P, ns, ps, options = CASES[name]
    X, mean, at, truth = data(12, P)
    noise = options.get("noise", 0.3)
    options = {key: value for key, value in options.items() if key != "noise"}
    routes.force(name.split("-")[0])
    test = ridge.Moments.from_samples(at, truth)
    result = ridge.error_grid(X, mean, LAMS, ps=ps, ns=ns, noise_var=noise, test=test, **options)
    assert routes.taken[0] == name.split("-")[0]
    assert len(routes.taken) == 1 + name.endswith("repaired")
    assert result.dims == ("draw", "n", "p", "lam") and result.test.dtype == dtype
    expected = dense(X, mean, ns, ps, noise, at, truth, **options)
    tolerance = 3e-4 if dtype is np.float32 else 1e-8
    np.testing.assert_allclose(parts(result), expected, rtol=tolerance, atol=tolerance / 100)


@pytest.mark.slow
def test_groups_of_n_are_joined_in_order(x64, routes, monkeypatch):
    monkeypatch.setattr(planning, "_WORTH_STAGES", (0,))
    (X, mean, at, truth), ns = data(60, 40), [60, 4, 20, 5]
    plan = planning.make_plan.__wrapped__(
        2, tuple(ns), (39, 40), 2, 1, centres=True, nested=True, plain=True, cpu=True
    )
    assert len(plan.groups) > 1
    test = ridge.Moments.from_samples(at, truth)
    result = ridge.error_grid(X, mean, LAMS, ps=[39, 40], ns=ns, noise_var=0.3, test=test)
    np.testing.assert_allclose(parts(result), dense(X, mean, ns, [39, 40], 0.3, at, truth), 1e-8)


@pytest.mark.slow
def test_derivatives_over_n(x64):
    (X, mean, at, truth), ns = data(9, 30), [4, 9]
    test = ridge.Moments.from_samples(at, truth)

    def ours(X, lam):
        grid = ridge.error_grid(X, mean, lam[None], ps=[30], ns=ns, noise_var=0.3, test=test)
        return grid.test.sum()

    def theirs(X, lam):
        cells = ((x[:n], f[:n]) for x, f in zip(X, mean, strict=True) for n in ns)
        return sum(sum(oracle.errors(*x, lam, 0.3, at, truth, xp=jnp)[1:3]) for x in cells)

    for place in (0, 1):
        found, expected = (jax.jit(jax.grad(f, place))(X, jnp.array(0.1)) for f in (ours, theirs))
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-10)


@pytest.mark.slow
def test_every_sweep_function_takes_ns():
    model = ridge.models.Linear(jnp.ones(4), 0.5)
    sizes = dict(ns=[20, 8], ps=[2, 4], draws=6)
    result = ridge.sweep(KEY, model, lams=LAMS, **sizes)
    largest = ridge.sweep(KEY, model, lams=LAMS, n=20, ps=[2, 4], draws=6)
    np.testing.assert_allclose(result.test[:, 0], largest.test, rtol=1e-4)
    summary = ridge.sweep_summary(KEY, model, lams=LAMS, **sizes)
    np.testing.assert_allclose(summary.test.mean, result.mean().test, rtol=1e-5)
    np.testing.assert_array_equal(summary.best.p, result.best().p, strict=True)
    assert summary.to_xarray().best_p.dims == ("draw", "n")
    spectra = ridge.factor_sweep(KEY, model, **sizes)
    np.testing.assert_allclose(spectra.errors(LAMS).test, result.test, rtol=1e-4)
    by_n = spectra.errors_at(LAMS[:, None]).test
    np.testing.assert_allclose(by_n[:, 1], result.test[:, 1, :, 1], rtol=1e-4)
    tuned = ridge.sweep_tune(KEY, model, **sizes)
    np.testing.assert_allclose(tuned.loss, spectra.errors_at(tuned.lam).test, rtol=1e-4)
    median = result.median()
    assert median.to_xarray().test.sel(n=8, p=4).shape == median.best().p.shape == (2,)
    with pytest.raises(ValueError, match="either n"):
        ridge.sweep(KEY, model, n=5, lams=LAMS, **sizes)


@pytest.mark.slow
def test_a_hundred_thousand_columns(dtype):
    """A p×p array would take 40 GB."""
    p, n = 100_000, 12
    variances = np.arange(1, p + 1) ** -1.5
    model = ridge.models.Linear(np.ones(p, dtype), 0.1, cov_x=variances)
    result = ridge.sweep(KEY, model, n=n, ps=[1000, p], lams=LAMS, draws=1)
    X, _, mean = (np.asarray(x, float) for x in model.sample(jax.random.fold_in(KEY, 0), n))
    one = ridge.errors(
        X.astype(dtype), mean.astype(dtype), LAMS, noise_var=0.1, test=model.moments()
    )
    for place, size in enumerate([1000, p]):
        centre = X[:, :size].mean(0)
        rows = X[:, :size] - centre
        for column, lam in enumerate(LAMS):
            G = np.linalg.solve(rows @ rows.T + n * lam * np.eye(n), rows).T
            coef = G @ mean
            bias2 = variances @ (np.pad(coef, (0, p - size)) - 1) ** 2
            bias2 += (mean.mean() - centre @ coef) ** 2
            variance = 0.1 * ((variances[:size] @ G**2).sum() + ((1 / n - centre @ G) ** 2).sum())
            found = [result.test[0, place, column], one.test[column]][: place + 1]
            np.testing.assert_allclose(
                found, bias2 + variance + 0.1, rtol=1e-4 if dtype is np.float32 else 1e-9
            )


@pytest.mark.sampled
@pytest.mark.parametrize("lam", [0, 1e-8])
def test_a_steep_spectrum_with_many_columns(lam, dtype, routes):
    routes.force("grams")
    for exponent in (1, 2, 3, 4, 5):
        variances, coef = np.arange(1.0, 401) ** -exponent, np.ones(400)
        X = (np.random.default_rng(0).normal(size=(1, 50, 400)) * variances**0.5).astype(dtype)
        test, mean = ridge.models.Linear(coef, cov_x=variances).moments(), (X @ coef).astype(dtype)
        given = dict(ps=[400], noise_var=1.0, test=test, intercept="none")
        found = ridge.error_grid(X, mean, [lam], **given)
        U, s, Vt = np.linalg.svd(X[0].astype(float), full_matrices=False)
        gains = s / (s**2 + 50 * lam)
        expected = (
            gains**2 @ Vt**2 @ variances,
            (gains * (mean[0] @ U) @ Vt - coef) ** 2 @ variances,
        )
        tolerance = 1e-7 if dtype is np.float64 else 1e-3
        np.testing.assert_allclose(np.ravel([found.variance, found.bias2]), expected, tolerance)
    assert "grams" in routes.taken

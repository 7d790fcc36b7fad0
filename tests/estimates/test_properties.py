"""Random shapes, ranks, scales, offsets and precisions, against 60-digit arithmetic."""

import jax
import numpy as np
import oracle
import precise
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxridge as ridge
from jaxridge.sklearn import RidgeCV

# Few shapes, since each is compiled. Zero weights and zero columns make smaller problems of them.
SHAPES = [(1, 1), (1, 3), (7, 1), (9, 4), (5, 8)]
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@st.composite
def problems(draw):
    (n, p), dtype = draw(st.sampled_from(SHAPES)), draw(st.sampled_from([np.float32, np.float64]))
    rng, rank = np.random.default_rng(draw(st.integers(0, 1000))), draw(st.integers(0, p))
    X = rng.integers(-9, 10, (n, rank)) @ rng.integers(-2, 3, (rank, p)) * (rng.random(p) < 0.8)
    scale = 2.0 ** draw(st.integers(-25, 25))
    X = (
        (X + draw(st.sampled_from([0, 1, 10**5])))
        * scale
        * 2.0 ** rng.integers(0, draw(st.integers(1, 8)), p)
    )
    weights = rng.integers(draw(st.integers(0, 1)), 4, n)
    weights[0] += 1
    lam = scale**2 * 10.0 ** draw(st.integers(-2, 6))
    return X.astype(dtype), rng.normal(size=n).astype(dtype), dtype(lam), weights.astype(dtype)


@pytest.mark.slow
@seeded
@given(problems())
def test_fit(problem):
    X, y, lam, weights = problem
    expected = precise.coefficients(X, y, lam, weights)
    with jax.enable_x64(X.dtype == np.float64):
        coef = ridge.fit(X, y, lam, weights=weights).coef
        condition = ridge.condition_number(X, lam, weights=weights).item()
    sizes = np.sqrt(X.astype(float).var(0) + float(lam))
    assert (
        np.abs((np.asarray(coef) - expected) * sizes).max()
        <= 100 * np.finfo(X.dtype).eps * condition**2 * np.abs(y).max()
    )


@pytest.mark.slow
@seeded
@given(problems())
def test_errors(problem):
    X, y, lam, _ = problem
    expected = precise.error_grid(X, y, [lam], 0.5, X[::-1], y, np.ones(len(y)))[:, -1, 0]
    with jax.enable_x64(X.dtype == np.float64):
        errors = ridge.errors(X, y, lam, noise_var=0.5, test=ridge.Moments.from_samples(X[::-1], y))
    ours = [errors.train.item(), errors.bias2.item(), errors.variance.item()]
    assert min(ours) >= 0 and ours == pytest.approx(
        expected, rel=1e3 * float(np.finfo(X.dtype).eps), abs=10 * float(np.finfo(X.dtype).eps)
    )


# Just either side of the sizes at which a route changes: to eigenvectors and to a Cholesky factor
# of a Gram matrix, to two passes for the mean, and to the rows' side of a wide design.
EDGES = [(31, 6), (33, 7), (138, 12), (139, 12), (9, 8), (9, 9)]
FLAWS = ["none", "outlier", "heavy tails", "placeholders"]


@st.composite
def awkward(draw, shape, exponents=(0, 60, -60)):
    """float32 data with a flaw, and powers of two for the units of X and y: 2⁶⁰ is about 1e18."""
    rng, flaw = np.random.default_rng(draw(st.integers(0, 1000))), draw(st.sampled_from(FLAWS))
    X = rng.standard_t(1.5 if flaw == "heavy tails" else 30, shape) + draw(st.sampled_from([0, 9]))
    y, weights = np.tanh(X[:, 0]) + rng.normal(size=len(X)), rng.uniform(0.5, 2, len(X))
    if flaw == "outlier":
        X[draw(st.sampled_from([0, 3, -1])), 0] = -9999
    weights[1] = 0
    X, y, weights = (x.astype("float32").astype(float) for x in (X, y, weights))
    unit_x = 2.0 ** draw(st.sampled_from(exponents))
    unit_y = (
        draw(st.sampled_from([1, unit_x]))
        if unit_x != 1
        else 2.0 ** draw(st.sampled_from(exponents))
    )
    lam = 2.0 ** draw(st.integers(-3, 2))
    passed = [np.float32(x) for x in (X * unit_x, y * unit_y, lam * unit_x**2, weights)]
    if flaw == "placeholders":
        passed[0][1], passed[1][1] = draw(st.sampled_from([-9999, 3e38, np.nan])), np.nan
    return (X, y, lam, weights), passed, unit_x, unit_y


def assert_near(actual, expected, tolerance):
    gap = np.abs(np.asarray(actual, float) - expected).max()
    assert gap <= tolerance * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize("shape", EDGES, ids=str)
@settings(seeded, max_examples=40)
@given(st.data())
def test_every_route_to_a_fit_agrees_in_any_units(shape, data):
    (X, y, lam, weights), (A, b, penalty, w), unit_x, unit_y = data.draw(awkward(shape))
    expected = oracle.parts(X, lam, weights=weights)[0] @ y * (unit_y / unit_x)
    assert_near(ridge.fit(A, b, penalty, weights=w).coef, expected, 2e-4)
    assert_near(ridge.Moments.from_samples(A, b, weights=w).fit(penalty).coef, expected, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(33, 7), (139, 12), (9, 9)], ids=str)
@settings(seeded, max_examples=40)
@given(st.data())
def test_folds_are_refits_in_any_units(shape, data):
    (X, y, lam, weights), (A, b, penalty, w), _, unit_y = data.draw(awkward(shape, (0, 50, -60)))
    expected = oracle.held_out(X, y, lam, oracle.blocks(len(X), 4), weights=weights)[0]
    assert_near(ridge.kfold(A, b, penalty, folds=4, weights=w), expected * unit_y**2, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(33, 7), (9, 9)], ids=str)
@settings(seeded, max_examples=30)
@given(st.data())
def test_derivatives_in_float32(shape, data):
    (X, y, lam, weights), (A, b, penalty, w), _, _ = data.draw(awkward(shape, (0,)))
    direction = np.random.default_rng(0).normal(size=shape) * (weights > 0)[:, None]

    def summed(step):
        moved = X + step * direction, lam * (1 + step)
        return (oracle.parts(*moved, weights=weights)[0] @ y).sum()

    in_x, in_lam = (np.asarray(x, float) for x in slopes_of_summed_coef(A, penalty, b, w))
    terms = np.r_[(in_x * direction).ravel(), in_lam * lam]
    assert abs(terms.sum() - (summed(1e-6) - summed(-1e-6)) / 2e-6) < 1e-3 * np.abs(terms).sum()


slopes_of_summed_coef = jax.jit(
    jax.grad(lambda X, lam, y, w: ridge.fit(X, y, lam, weights=w).coef.sum(), (0, 1))
)


@pytest.mark.parametrize("shape", [(12, 3), (600, 12)], ids=["reflections", "gram"])
@pytest.mark.parametrize(
    ("unit_x", "unit_y"),
    [(1e18, 1e18), (1e-18, 1e-18), (1e30, 1e-3), (1e-30, 1), (1e-10, 1e-30), (100, 1e30)],
)
def test_moments_in_any_units(shape, unit_x, unit_y):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    y = X[:, 0] + rng.normal(size=len(X))
    A, b = np.float32(X * unit_x), np.float32(y * unit_y)
    moments = ridge.Moments.from_samples(A[::2], b[::2])
    moments = moments.merge(ridge.Moments.from_samples(A[1::2], b[1::2]))
    cov, coef = np.cov(X.T, y, bias=True), oracle.parts(X, 0)[0] @ y
    fit = moments.fit(0.0)
    assert_near(fit.coef, coef * unit_y / unit_x, 1e-5)
    assert_near(fit.predict(A), ((X - X.mean(0)) @ coef + y.mean()) * unit_y, 1e-5)
    if unit_x == unit_y:
        assert_near(np.diag(moments.cov_x), np.diag(cov)[:-1] * unit_x**2, 1e-5)
        assert_near(moments.var_y, cov[-1, -1] * unit_y**2, 1e-5)
        assert_near(moments.mse(fit), np.var(y - X @ coef) * unit_y**2, 1e-5)


@pytest.mark.parametrize(("unit_x", "unit_y"), [(1e30, 1e30), (1e-30, 1e-18), (1, 1e-30)])
def test_an_estimator_chooses_the_same_in_any_units(unit_x, unit_y):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 3))
    y, alphas = X[:, 0] + rng.normal(size=12), np.array([0.01, 3, 1000])
    scores = [oracle.held_out(X, y, alpha / 12, oracle.blocks(12, 3))[0] for alpha in alphas]
    model = RidgeCV(alphas * unit_x**2, cv=3).fit(np.float32(X * unit_x), np.float32(y * unit_y))
    assert_near(-model.best_score_, min(scores) * unit_y**2, 1e-5)
    coef = oracle.parts(X, alphas[np.argmin(scores)] / 12)[0] @ y
    assert_near(model.coef_, coef * unit_y / unit_x, 1e-5)


def test_finite_data_whose_sum_overflows_is_not_bad_input():
    fit = ridge.fit(np.eye(3, dtype="float32"), np.full(3, 1e37, "float32"), 1.0)
    assert np.isfinite(fit.predict(np.zeros((100, 3), "float32"))).all()


def test_a_new_float64_row_keeps_its_digits_beside_outliers():
    X = np.random.default_rng(0).normal(size=(9, 4)) + 1e9
    y = X[:, 0] - 1e9
    new, fit = np.r_[X[:1], np.zeros((2, 4))], ridge.fit(X, y, 0.1)
    expected = oracle.smoother(X - 1e9, X[:1] - 1e9, 0.1) @ y
    assert_near(fit.predict(new)[0], expected, 1e-5)
    assert_near(jax.jit(lambda fit: fit.predict(new))(fit)[0], expected, 1e-5)


@pytest.mark.slow
def test_streaming_ill_conditioned_states_in_float32():
    """A slow linear reservoir, whose states have a condition number above 1e7."""
    rng = np.random.default_rng(0)
    inputs, decay, states = (
        rng.normal(size=12_000),
        np.linspace(0.1, 0.9, 12),
        np.zeros((12_000, 12)),
    )
    for t in range(1, 12_000):
        states[t] = decay * states[t - 1] + inputs[t]
    y = np.roll(inputs, 2) + 0.05 * rng.normal(size=12_000)
    assert np.linalg.cond(states) > 1e7
    scores = []
    for dtype in (np.float32, np.float64):
        with jax.enable_x64(dtype is np.float64):
            chunks = [
                ridge.Moments.from_samples(X, t)
                for X, t in zip(*(np.split(x.astype(dtype), 24) for x in (states, y)), strict=True)
            ]
            seen = chunks[0]
            for chunk in chunks[1:-1]:
                seen = seen.merge(chunk)
            scores.append(np.asarray(chunks[-1].mse(seen.fit(np.array([1e-10, 1e-7, 1e-4])))))
    np.testing.assert_allclose(*scores, rtol=0.01)


def test_moments_of_very_wide_rows_merge_without_a_square_matrix(x64):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(12, 3000)) + 5, rng.normal(size=12)
    moments = ridge.Moments.from_samples(X[:5], y[:5]).merge(
        ridge.Moments.from_samples(X[5:], y[5:])
    )
    assert max(leaf.size for leaf in jax.tree.leaves(moments)) <= X.size
    np.testing.assert_allclose(moments.fit(0.1).coef, ridge.fit(X, y, 0.1).coef, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "p"), [(2100, 330), (330, 700)])
@pytest.mark.parametrize("shared", [0, 4, 300], ids=["gram", "refined", "spectral"])
def test_large_single_fits_in_float32_however_correlated(n, p, shared):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(n, p)) + shared / 4 * rng.normal(size=(n, 1))).astype("float32")
    y, Xc = rng.normal(size=n).astype("float32"), X - X.mean(0, dtype=float)
    expected = np.linalg.solve(Xc.T @ Xc + n * 0.01 * np.eye(p), Xc.T @ y)
    assert np.linalg.norm(np.asarray(ridge.fit(X, y, 0.01).coef) - expected) < (
        3e-4 if shared > 4 else 2e-5
    ) * np.linalg.norm(expected)

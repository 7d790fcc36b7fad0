"""Random shapes, ranks, scales, offsets and precisions, against 60-digit arithmetic."""

import jax
import numpy as np
import precise
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxridge as ridge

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

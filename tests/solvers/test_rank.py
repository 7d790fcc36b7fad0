"""In float32, faint directions that the data determine are kept, and null ones are dropped."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxridge as ridge

# On both sides of the size from which small values are factored twice, and wide.
SHAPES = [(80, 20), (150, 100), (40, 120)]
seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)


def spectra(n, p, faint, seed):
    """Twelve smooth peaks, and a target that depends on the faint rest. 200 test rows follow."""
    rng, places = np.random.default_rng(seed), np.linspace(0, 1, p)
    peaks = np.exp(-(((places[None] - np.linspace(0, 1, 12)[:, None]) / 0.15) ** 2))
    rest = rng.normal(size=(n + 200, p))
    X = rng.normal(size=(n + 200, 12)) @ peaks + faint * rest
    return X.astype("float32"), (rest @ rng.normal(size=p) / p**0.5).astype("float32")


def by_qr(X, y, a, dtype):
    rows = np.r_[X - X.mean(0, dtype=float), a**0.5 * np.eye(X.shape[1])].astype(dtype)
    Q, R = scipy.linalg.qr(rows, mode="economic")
    return scipy.linalg.solve_triangular(R, Q[: len(X)].T @ (y - y.mean()).astype(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("n", "p"), SHAPES)
@seeded
@given(st.sampled_from([1e-3, 1e-4, 2e-5, 7e-6]), st.sampled_from([0, 0.02, 1]), st.integers(0, 99))
def test_smooth_spectra_are_fitted_as_well_as_by_qr(n, p, faint, damping, seed):
    X, y = spectra(n, p, faint, seed)
    lam, new = damping * faint**2, X[n:] - X[:n].mean(0, dtype=float)
    exact, plain = (by_qr(X[:n], y[:n], n * max(lam, 1e-20), t) for t in (float, "float32"))
    coef = np.asarray(ridge.fit(X[:n], y[:n], [lam, lam]).coef[0])
    best, of_qr, ours = (np.std(new @ b - y[n:]) for b in (exact, plain, coef))
    assert ours < 1.04 * max(best, of_qr)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "p"), SHAPES)
@seeded
@given(st.sampled_from(["product", "columns", "rows"]), st.integers(0, 3), st.integers(0, 99))
def test_rounding_does_not_pass_for_data(n, p, kind, decades, seed):
    rng = np.random.default_rng(seed)
    few = rng.normal(size=(n, 9)).astype("float32")
    X = {
        "product": few @ rng.normal(size=(9, p)).astype("float32"),
        "columns": few[:, np.arange(p) % 9],
        "rows": rng.normal(size=(10, p))[np.arange(n) % 10],
    }[kind] * 10 ** rng.uniform(-decades, decades, (1, p))
    assert ridge.dof(X.astype("float32"), [0, 0])[0] == 9


def test_a_near_duplicate_is_told_from_a_duplicate():
    rng = np.random.default_rng(0)
    X, faint = rng.normal(size=SHAPES[1]), rng.normal(size=150)
    X[:, 1], X[:, 3] = X[:, 0] + 4e-6 * faint, X[:, 2]
    X = X.astype("float32")
    fit = ridge.fit(X, (faint + X[:, 2]).astype("float32"), [0, 0])
    assert ridge.dof(X, [0, 0])[0] == 99
    assert np.std(np.asarray(fit.predict(X)[0]) - X[:, 2] - faint) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(16, 6), (100, 30)])
@pytest.mark.parametrize("unit", [1e4, 1e8, 1e14])
def test_least_squares_ignores_the_unit_of_each_column(shape, unit):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=shape), rng.normal(size=shape[0])
    units = np.resize([unit, 1, 1 / unit, 1, unit**0.5], shape[1])
    expected = np.linalg.lstsq(X - X.mean(0), y)[0]
    found = ridge.fit(np.float32(X * units), np.float32(y), [0.0, 0.0]).coef[0]
    np.testing.assert_allclose(np.asarray(found) * units, expected, atol=3e-4 * abs(expected).max())

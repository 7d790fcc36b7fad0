"""Scores and held-out predictions with outliers, placeholders and extreme units, against refits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import jaxridge as ridge

TALL, WIDE = (60, 6), (36, 40)
LAMS = np.array([1e-6, 0.1, 30.0])
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def data(shape, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape)
    return X, X[:, :2] + 0.3 * rng.normal(size=(len(X), 2))


def refits(X, Y, lam, weights=None, intercept="fit", tikhonov=None):
    """Each row's prediction by a float64 QR with sorted rows and pivoted columns."""
    X, Y, (n, p) = np.asarray(X, float), np.asarray(Y, float), X.shape
    weights = np.ones(n) if weights is None else np.asarray(weights, float)
    virtual = (float(lam) * weights.sum()) ** 0.5 * (np.eye(p) if tikhonov is None else tikhonov)
    found = np.zeros(Y.shape)
    for i in range(n):
        kept = (np.arange(n) != i) & (weights > 0)
        w = weights[kept]
        mean_x, mean_y = (w @ A[kept] / w.sum() * (intercept != "none") for A in (X, Y))
        A = np.r_[w[:, None] ** 0.5 * (X[kept] - mean_x), virtual]
        B = np.r_[w[:, None] ** 0.5 * (Y[kept] - mean_y), np.zeros((len(virtual), Y.shape[1]))]
        order = np.argsort(-np.abs(A).max(1))
        Q, R, pivots = scipy.linalg.qr(A[order], mode="economic", pivoting=True)
        coef = scipy.linalg.solve_triangular(R, Q.T @ B[order])[np.argsort(pivots)]
        found[i] = (X[i] - mean_x) @ coef + mean_y if intercept == "fit" else X[i] @ coef
    return found


def refit_score(X, Y, lam, weights=None, **options):
    return np.average((refits(X, Y, lam, weights, **options) - Y) ** 2, 0, weights)


@st.composite
def awkward(draw, shape):
    """X, Y and weights with a few kinds of trouble at once."""
    X, Y = data(shape, draw(st.integers(0, 1000)))
    weights, huge = np.ones(len(X)), st.sampled_from([30, -9999, 99999, 1e8])
    kinds = st.sampled_from(["entry", "weight", "tail", "target", "absent", "alone"])
    for row, kind in enumerate(draw(st.lists(kinds, min_size=1, max_size=3, unique=True))):
        if kind == "entry":
            X[row, row] = draw(huge)
        elif kind == "weight":
            weights[row] = abs(draw(huge))
        elif kind == "tail":
            X[:, row] = np.exp(4 * X[:, row])
        elif kind == "target":
            Y[row, 1] = draw(huge)
        elif kind == "absent":
            weights[row], X[row, 3], Y[row] = 0, draw(huge), 1e30
        else:
            X[:, row] = np.arange(len(X)) == row
    return X, Y, weights


@jax.jit
def held_out(X, Y, lams, weights):
    return ridge.loo_predict(X, Y, lams, weights=weights)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "kind"), [(TALL, "float32"), (WIDE, "float32"), (TALL, "float64")]
)
@seeded
@given(st.data())
def test_predictions_are_those_of_refits(shape, kind, drawn):
    X, Y, weights = (x.astype(kind) for x in drawn.draw(awkward(shape)))
    lams = (LAMS * len(X) / weights.sum()).astype(kind)
    with jax.enable_x64(kind == "float64"):
        found = np.asarray(held_out(X, Y, lams, weights))
    sizes = np.abs(Y) * (weights > 0)[:, None]
    others = np.array([np.delete(sizes, i, 0).max(0) for i in range(len(X))])
    for lam, ours in zip(lams, found, strict=True):
        expected = refits(X, Y, lam, weights)
        # An outlier in X multiplies the rounding of a coefficient, even of a small one.
        reach = np.abs(expected) + others * (1 + 0.01 * np.abs(X).max(1, keepdims=True))
        assert (np.abs(ours - expected) / reach).max() < 3000 * np.finfo(kind).eps


@pytest.mark.slow
def test_an_eager_call_meets_an_outlier_after_ordinary_data():
    for where, value in [((7, 0), 0), ((7, 0), 50), ((9, 1), -9999), ((7, 0), 1e9)]:
        X, Y = (x.astype("float32") for x in data(TALL))
        X[where], Y = value, Y + Y[:, ::-1]
        np.testing.assert_allclose(ridge.loo(X, Y, 0.1), refit_score(X, Y, 0.1), rtol=1e-4)
    X, Y = (x.astype("float32") for x in data(TALL))
    X[7], Y[7] = -9999, -9999
    np.testing.assert_allclose(ridge.loo(X, Y, 0.1), refit_score(X, Y, 0.1), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (TALL, dict(intercept="drop", tikhonov=np.diff(np.eye(6), axis=0))),
        (WIDE, dict(intercept="none")),
    ],
)
def test_scores_and_their_slopes_with_a_penalty_for_each_target(shape, options):
    X, Y = (x.astype("float32") for x in data(shape))
    X[7, 0], X[20, 3], lams = 99999, -9999, np.array([0.05, 2], "float32")

    def score(lams, X):
        each = ridge.loo(ridge.factor(X, **options), Y, lams, per_target=True)
        return each.sum(), each

    slopes, scores = jax.jit(jax.grad(score, has_aux=True))(lams, X)
    for target, lam in enumerate(lams.astype(float)):
        low, middle, high = (
            refit_score(X, Y, lam * step, **options)[target] for step in (0.999, 1, 1.001)
        )
        assert scores[target].item() == approx(middle, rel=1e-3)
        assert slopes[target].item() == approx((high - low) / 0.002 / lam, rel=1e-2)


@pytest.mark.slow
def test_a_batch_in_which_few_rows_or_all_have_high_leverage():
    X, Y = (x.astype("float32") for x in data(WIDE))
    batch = np.stack([X, X, X])
    batch[1, 7, 0], batch[2, 5] = 99999, X[6]
    found = jax.jit(jax.vmap(lambda X: ridge.loo(X, Y, 1e-7)))(batch)
    np.testing.assert_allclose(found, [refit_score(X, Y, 1e-7) for X in batch], rtol=1e-3)


def test_an_absent_row_without_features_has_no_prediction():
    (X, Y), weights = (x.astype("float32") for x in data(TALL)), np.ones(60, "float32")
    expected = refits(X[1:], Y[1:], 0.1)
    X[0, 2], Y[0], weights[0] = np.nan, np.inf, 0
    found = np.asarray(held_out(X, Y, LAMS.astype("float32"), weights))[1]
    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1:], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_scores_do_not_depend_on_units(shape):
    @jax.jit
    def scores(X, Y, lam, gamma):
        design = ridge.factor(X, tikhonov=gamma)
        return [f(design, Y, lam) for f in (ridge.loo, ridge.gcv, ridge.reml_noise_var, ridge.reml)]

    def in_units(x, y, gamma):
        inputs = X * x, Y * y, 0.1 * (x / gamma) ** 2, np.linspace(1, 2, shape[1]) * gamma
        *squares, reml = np.asarray(scores(*map(np.float32, inputs)), float)
        return *(square / y**2 for square in squares), reml - (len(X) - 1) * np.log(y)

    X, Y = data(shape)
    expected = in_units(1, 1, 1)
    for unit in (1e-18, 1e18):
        for units in [(unit, 1, 1), (1, unit, 1), (1, 1, unit), (unit, 1 / unit, unit)]:
            np.testing.assert_allclose(in_units(*units), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_factored_design_gets_past_a_huge_entry(shape, weighted):
    X, Y = (x.astype("float32") for x in data(shape))
    X[3, 1], weights = 1e8, None
    if weighted:
        X[5], weights = np.nan, np.arange(len(X)) != 5
    found = ridge.loo_predict(ridge.factor(X, weights=weights), Y, 0.1)
    kept = np.arange(len(X)) != (5 if weighted else -1)
    assert np.asarray(found)[kept] == approx(refits(X[kept], Y[kept], 0.1), rel=4e-4, abs=4e-4)


def test_the_folds_of_a_factored_design_get_past_a_huge_entry():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 3)).astype("float32"), rng.normal(size=40).astype("float32")
    X[3, 1] = 1e9
    expected = oracle.held_out(X.astype(float), y, 0.1, oracle.blocks(40, 5))[0]
    np.testing.assert_allclose(ridge.kfold(ridge.factor(X), y, 0.1), expected, rtol=1e-4)


def score_by_solves(score, X, y, weights, gamma, lam):
    """A score from the n×n form, whose one solve cancels nothing as λ vanishes."""
    n, inverse = len(X), jnp.linalg.inv(gamma)
    rows = (X - X[:1]) @ inverse
    system = rows @ rows.T + lam * weights.sum() * jnp.diag(1 / weights)
    bordered = jnp.block([[system, jnp.ones((n, 1))], [jnp.ones((1, n)), jnp.zeros((1, 1))]])
    T = jnp.linalg.inv(bordered)[:n, :n] / weights[:, None]
    left = jnp.diagonal(T) if score == "loo" else jnp.trace(T) / n
    return weights @ (T @ y / left) ** 2 / weights.sum()


def score_by_refits(X, y, weights, gamma, lam):
    def error(row):
        options = dict(weights=weights * (1 - row), total=weights.sum(), tikhonov=gamma)
        return row @ y - oracle.smoother(X, (row @ X)[None], lam, xp=jnp, **options)[0] @ y

    return weights @ jax.vmap(error)(jnp.eye(len(X))) ** 2 / weights.sum()


def assert_same_gradients(ours, theirs, X, y, weights, gamma, lam):
    arguments = [np.float32(x) for x in (X, y, weights, gamma, lam)]
    found = jax.device_get(ours(*arguments))
    with jax.enable_x64(True):
        expected = jax.device_get(theirs(*map(np.float64, arguments)))
    for ours, theirs, scale in zip(found, expected, (1, 1, np.maximum(weights, 1)), strict=True):
        assert np.abs((ours - theirs) * scale).max() < 1e-4 * np.abs(theirs * scale).max()


def gradients(score):
    return jax.jit(jax.grad(score, (0, 1, 2)))


def our_gradients(name):
    score = getattr(ridge, name)
    return gradients(lambda X, y, w, gamma, lam: score(X, y, lam, weights=w, tikhonov=gamma))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_gradients_in_the_data_get_past_a_row_of_high_leverage(shape):
    ours, theirs = our_gradients("loo"), gradients(score_by_refits)
    for kind, value, lam in [("X", -9999, 0.1), ("X", 1e6, 0.1), ("w", 1e5, 1e-5), ("", 1, 1e-6)]:
        (X, Y), weights = data(shape), np.linspace(0.5, 2, shape[0])
        X[7, 0], weights[7] = value if kind == "X" else 1, value if kind == "w" else 1
        X[:, 3] = X[:, 3] if kind else np.arange(len(X)) == 7
        weights[0] *= kind != "X"
        assert_same_gradients(ours, theirs, X, Y[:, 0], weights, np.linspace(1, 2, shape[1]), lam)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["loo", "gcv"])
@pytest.mark.parametrize(("form", "lams"), [(jnp.diag, (1e-7, 0)), (jnp.asarray, (1e-7, 1e-9))])
def test_gradients_in_the_data_keep_their_digits_as_the_fit_interpolates(name, form, lams):
    (X, Y), weights, gamma = data(WIDE), np.linspace(0.5, 2, 36), np.diag(np.linspace(1, 2, 40))
    ours, theirs = our_gradients(name), gradients(partial(score_by_solves, name))

    def in_form(X, y, weights, gamma, lam):
        return ours(X, y, weights, form(gamma), lam)

    for lam in lams:
        assert_same_gradients(in_form, theirs, X, Y[:, 0], weights, gamma, lam)

"""Each factorisation on its own, which of them is chosen, and what an eager call compiles."""

import jax
import numpy as np
import oracle
import pytest
from problems import problem

import jaxridge as ridge
from jaxridge._core import fallbacks
from jaxridge._solvers.choose import Route, forced

RNG = np.random.default_rng(0)


def route_of(design):
    return Route(int(design.route))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["gram", "gram-wide"])
@pytest.mark.parametrize("route", [Route.GRAM, Route.DOUBLE_GRAM, Route.SVD], ids=lambda x: x.name)
def test_a_basis_makes_the_problem_diagonal(route, kind):
    X, _, options = problem(kind)
    with forced((route,)):
        design = ridge.factor(X, **options)
    basis, w = jax.tree.map(lambda x: np.asarray(x, float), design.basis), options["weights"]
    gamma = np.ones(X.shape[1]) if options["tikhonov"] is None else options["tikhonov"]
    alive = basis.alive > 0
    left, right = basis.left[:, alive], basis.right[:, alive]
    assert route_of(design) is route and alive.sum() == min(X.shape[1], (w > 0).sum() - 1)
    np.testing.assert_allclose(((X - w @ X / w.sum()) @ right)[w > 0], left[w > 0], atol=2e-5)
    strained = gamma[:, None] * right / basis.inverse_values[alive]
    for product in (left.T @ (w[:, None] * left), strained.T @ strained):
        np.testing.assert_allclose(product, np.eye(alive.sum()), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gram-dead", "gram-wide"])
@pytest.mark.parametrize("route", [Route.CHOLESKY, Route.DOUBLE_CHOLESKY], ids=lambda x: x.name)
def test_one_fit_and_its_gradient(route, kind):
    X, y, options = problem(kind)
    with forced((route, Route.SVD)):
        found = jax.value_and_grad(lambda y: ridge.fit(X, y, 0.3, **options).coef[0])(y.astype("f"))
    row = oracle.parts(X, 0.3, **options)[0][0]
    np.testing.assert_allclose(np.r_[found], np.r_[row @ y, row], atol=2e-6)


GAUSSIAN = RNG.normal(size=(200, 12))
DESIGNS = {
    "well conditioned": (GAUSSIAN, Route.GRAM, Route.GRAM),
    "power law": (GAUSSIAN / np.arange(1, 13) ** 3, Route.DOUBLE_GRAM, Route.SVD),
    "dummies": (np.eye(12)[np.arange(200) % 12], Route.DOUBLE_GRAM, Route.SVD),
    "graded": (GAUSSIAN * np.logspace(0, -9, 12), Route.SVD, Route.SVD),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", DESIGNS)
def test_eager_and_traced_calls_choose_alike(name, dtype):
    X, *expected = DESIGNS[name]
    for factor in (ridge.factor, jax.jit(ridge.factor)):
        assert route_of(factor(X.astype(dtype))) is expected[dtype is np.float64]


@pytest.mark.sampled
@pytest.mark.parametrize("wide", [False, True])
def test_two_gram_matrices_are_as_accurate_as_an_svd(wide, x64):
    axes = np.linalg.qr(RNG.normal(size=(100, 100)))[0]

    def design(decades):
        X = RNG.normal(size=(1200, 100)) * np.logspace(0, -decades, 100) @ axes
        X[:, 7], X[:, 9] = X[:, 8], 0
        return X.T if wide else X

    X = design(4.5)
    coef = X.T @ RNG.normal(size=len(X)) if wide else np.r_[np.ones(9), 0, np.ones(90)]
    found = ridge.factor(X, intercept="none")
    assert route_of(found) is Route.GRAM_TWICE and found.basis.alive.sum() == 98
    np.testing.assert_allclose(ridge.fit(found, X @ coef, 0).coef, coef, rtol=0, atol=1e-10)
    with forced((Route.GRAM_TWICE, Route.SVD)):
        faint = design(0)
        faint[:, 5] *= 1e-15
        for X in (design(11), faint):
            assert route_of(ridge.factor(X, intercept="none")) is Route.SVD


@pytest.mark.slow
def test_a_matrix_penalty_on_a_gram_matrix(dtype):
    gamma, y = np.diff(np.eye(12), 2, axis=0), GAUSSIAN[:, 0] + RNG.normal(size=200)
    design = ridge.factor(GAUSSIAN, tikhonov=gamma)
    assert route_of(design) is Route.GRAM
    tolerance = 300 * np.finfo(dtype).eps
    expected = oracle.parts(GAUSSIAN, 1e6, tikhonov=gamma)[0] @ y
    np.testing.assert_allclose(ridge.fit(design, y, 1e6).coef, expected, atol=max(tolerance, 1e-8))
    expected = oracle.reml(GAUSSIAN, y, 0.5, tikhonov=gamma, rank=10)[0]
    np.testing.assert_allclose(ridge.reml(design, y, 0.5), expected, rtol=tolerance)


@pytest.mark.parametrize(
    ("name", "most"), [("fit", 65), ("loo", 80), ("gcv", 80), ("errors", 105), ("kfold", 135)]
)
def test_a_first_call_compiles_few_fusions(name, most):
    """Each takes about 10 ms to compile. With all fallbacks there are three times as many."""
    X, test = GAUSSIAN.astype("float32"), ridge.models.Linear(np.ones(12, "float32")).moments()
    options = dict(noise_var=0.1, test=test) if name == "errors" else {}
    with fallbacks._depth(0):
        lowered = jax.jit(lambda X: getattr(ridge, name)(X, X[:, 0], 0.1, **options)).lower(X)
    assert "svd" not in lowered.as_text() and "gesdd" not in lowered.as_text()
    assert lowered.compile().as_text().count(" fusion(") <= most


@pytest.mark.slow
def test_the_design_in_a_result_falls_back_too():
    X = GAUSSIAN.astype("float32")
    X[:, 1] = X[:, 0] + 1e-3 * X[:, 1]
    y = 1000 * (X[:, 1] - X[:, 0])
    design = ridge.posterior(X, y, 1e-9, noise_var=1.0).design
    expected = oracle.parts(X.astype(float), 1e-9)[0] @ y
    np.testing.assert_allclose(ridge.fit(design, y, 1e-9).coef, expected, atol=0.2)

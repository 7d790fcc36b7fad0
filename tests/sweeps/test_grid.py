"""`error_grid` and the score grids, on every route."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import precise
import pytest
from problems import population_rows

import jaxridge as ridge


@pytest.fixture(scope="module")
def polynomial():
    """The paper's model, tested on [−1, 1] and on [1, 2], with exactly representable inputs."""
    model, lams = (
        ridge.models.Polynomial(jnp.exp, 20, 0.1),
        np.logspace(-6, 1, 64).astype("float32"),
    )
    xi = np.random.default_rng(0).uniform(-1, 1, 30)
    nodes, weights = (x.astype("float32") for x in np.polynomial.legendre.leggauss(40))
    X, mean = np.asarray(model.features(xi)), np.exp(xi).astype("float32")
    tests = [
        (np.asarray(model.features(at)), np.exp(at), weights) for at in (nodes, 1.5 + nodes / 2)
    ]
    checked = [0, 31, 32, 63]
    return (
        X,
        mean,
        lams,
        checked,
        [(test, precise.error_grid(X, mean, lams[checked], 0.1, *test)) for test in tests],
    )


@pytest.mark.sampled
def test_the_papers_polynomial_against_sixty_digits(polynomial, dtype):
    X, mean, lams, checked, tests = polynomial
    for (x, y, weights), (train, bias2, variance) in tests:
        test = ridge.Moments.from_samples(
            x.astype(dtype), y.astype(dtype), weights=weights, noise_var=0.1
        )
        grid = ridge.error_grid(
            X[None].astype(dtype), mean[None], lams, ps=range(1, 21), noise_var=0.1, test=test
        )
        tolerance = 3e-4 if dtype is np.float32 else 1e-8
        np.testing.assert_allclose(np.asarray(grid.train)[0][:, checked], train, rtol=tolerance)
        np.testing.assert_allclose(
            np.asarray(grid.test)[0][:, checked], bias2 + variance + 0.1, rtol=tolerance
        )
        assert all((field >= 0).all() for field in (grid.train, grid.bias2, grid.variance))


# name: (n, P, ps, intercept, weighted, noise by row, tikhonov)
ROUTES = {
    "updates": (14, 13, [13, 2, 7, 2], "drop", True, True, None),
    "updates-tall": (120, 6, range(1, 7), "none", False, False, "free"),
    "updates-in-stages": (12, 40, range(1, 41), "fit", True, True, "diagonal"),
    "direct": (30, 80, [10, 80], "fit", True, False, None),
    "grams": (30, 200, [10, 29, 200], "fit", True, False, None),
    "direct-matrix": (9, 6, [2, 6], "fit", False, False, "matrix"),
    "blocks": (110, 90, range(90, 0, -1), "drop", False, False, "free"),
    "blocks-wide": (40, 150, range(1, 151), "none", False, False, "diagonal"),
    "checkpoints": (60, 200, [200, 10, 59], "fit", False, False, None),
}


@pytest.mark.sampled
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_against_dense_formulas(route, x64, routes):
    n, P, ps, intercept, weighted, by_row, penalty = ROUTES[route]
    routes.force(route)
    rng = np.random.default_rng(0)
    X, lams = rng.normal(size=(3, n, P)) + 0.3, np.array([5.0, 1e-3, 1e5, 0.1])
    mean = (
        np.sin(X[..., 0]) + X[..., 1]
        if by_row
        else np.stack([np.sin(X[..., 0]), X[..., 1] + 2], -1)
    )
    noise = rng.uniform(0.1, 1, (3, n)) if by_row else np.array([0.2, 0.7])
    weights = np.r_[0, rng.uniform(0.5, 2, n - 1)] if weighted else None
    diagonal = rng.uniform(0.5, 2, P)
    tikhonov = dict(
        free=diagonal * (np.arange(P) != 1), diagonal=diagonal, matrix=np.diff(np.eye(P), axis=0)
    ).get(penalty)
    x, y = population_rows(P)
    test = ridge.Moments.from_samples(x, y if by_row else np.c_[y, y], noise_var=0.3)
    options = dict(intercept=intercept, weights=weights)
    grid = ridge.error_grid(
        X, mean, lams, ps=ps, noise_var=noise, test=test, tikhonov=tikhonov, **options
    )
    assert routes.taken == [route.split("-")[0]]
    assert grid.test.shape == (3, len(ps), 4, *mean.shape[2:])
    last = (2, ...) if by_row else (2, ..., 1)
    expected = [
        [
            oracle.errors(
                X[2, :, :p],
                mean[last],
                lam,
                noise[-1],
                x[:, :p],
                y,
                tikhonov=None if penalty is None else tikhonov[..., :p],
                **options,
            )[:3]
            for lam in lams
        ]
        for p in ps
    ]
    np.testing.assert_allclose(
        np.stack([grid.train[last], grid.bias2[last], grid.variance[last]], -1),
        expected,
        rtol=1e-8,
        atol=1e-13,
    )
    np.testing.assert_allclose(grid.test, grid.bias2 + grid.variance + 0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "lams", [[0, 1e-12, 0.1], np.logspace(-6, 1, 16)], ids=["from-zero", "usual"]
)
def test_double_descent_with_a_duplicate_column(lams, dtype):
    rng = np.random.default_rng(1)
    X, (x, y) = (
        rng.normal(size=(2, 16, 40)).astype("float32").astype(float),
        population_rows(40, 60),
    )
    X[1, :, 3], x[:, 3] = X[1, :, 0], x[:, 0]
    mean, test = np.cos(X[..., 0]), ridge.Moments.from_samples(x.astype(dtype), y.astype(dtype))
    grid = ridge.error_grid(
        X.astype(dtype), mean.astype(dtype), lams, ps=range(1, 41), noise_var=0.1, test=test
    )
    for draw, p in np.ndindex(2, 40):
        rows = X[draw, :, : p + 1]
        U, s, Vt = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
        for lam, actual in zip(lams, np.asarray(grid.test)[draw, p], strict=True):
            gain = np.where(s > 1e-9, s / (s**2 + 16 * lam + (s <= 1e-9)), 0)
            H = (x[:, : p + 1] - rows.mean(0)) @ Vt.T * gain @ U.T + 1 / 16
            expected = np.mean((H @ mean[draw] - y) ** 2) + 0.1 * (H**2).sum(1).mean()
            assert actual == pytest.approx(expected, rel=3e-4 if dtype is np.float32 else 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("updated", [False, True])
def test_score_grids_choose_the_model_size(updated, x64, monkeypatch):
    monkeypatch.setattr("jaxridge._sweeps.score_grid._WORTH_UPDATING", 0 if updated else np.inf)
    jax.clear_caches()
    rng = np.random.default_rng(0)
    X = rng.normal(size=(14, 16))
    y, ps, lams = X[:, :3].sum(1) + 0.1 * rng.normal(size=14), [13, 1, 3, 16], [1e-3, 0.5]
    loo = [
        [oracle.held_out(X[:, :p], y, lam, oracle.blocks(14, 14))[0] for lam in lams] for p in ps
    ]
    np.testing.assert_allclose(ridge.loo_grid(X, y, lams, ps=ps), loo, rtol=1e-8)
    gcv = [[oracle.gcv(X[:, :p], y, lam) for lam in lams] for p in ps]
    np.testing.assert_allclose(ridge.gcv_grid(X, y, lams, ps=ps), gcv, rtol=1e-8)
    assert ps[np.argmin(np.min(loo, 1))] == 3


@pytest.mark.slow
@pytest.mark.parametrize("score", [ridge.loo, ridge.gcv])
def test_updated_score_grids_match_one_design_at_a_time(score, dtype, monkeypatch):
    """With an outlier, a duplicate, an absent row, a free column, and slopes in λ."""
    monkeypatch.setattr("jaxridge._sweeps.score_grid._WORTH_UPDATING", 0)
    rng, ps = np.random.default_rng(0), range(1, 13)
    X, y, weights = rng.normal(size=(31, 12)), rng.normal(size=(31, 2)), rng.uniform(0.5, 2, 31)
    X[3, 2], X[:, 5], X[7], weights[7] = -9999, X[:, 1], np.nan, 0
    lams, gamma = np.array([0, 1e-3, 3], dtype), np.r_[0, np.ones(11)]
    X, y, grid = X.astype(dtype), y.astype(dtype), getattr(ridge, f"{score.__name__}_grid")

    def with_slopes(fn):
        return np.array(jax.jvp(fn, (lams,), (lams,)))

    found = with_slopes(lambda lams: grid(X, y, lams, ps=ps, weights=weights, tikhonov=gamma))
    with jax.enable_x64(True):
        lams, options = lams.astype(float), dict(weights=weights, tikhonov=gamma)
        for p in (2, 3, 6, 12):
            narrow = (X * (np.arange(12) < p)).astype(float), y.astype(float)
            expected = with_slopes(lambda lams, data=narrow: score(*data, lams, **options))
            tolerance = (1e-3 if dtype is np.float32 else 1e-9) * expected[:1]
            assert (np.abs(found[:, p - 1] - expected) <= tolerance).all(), p

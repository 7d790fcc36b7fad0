"""Free columns of wide designs, designs kept in results, long grids of λ and extreme units."""

import jax
import jax.extend
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import population_rows, problem

import jaxridge as ridge

quickly = settings(max_examples=20, deadline=None, derandomize=True, database=None)
N, P = 20, 70


def assert_close(actual, expected, tolerance):
    for name, value in expected.items():
        scale = tolerance * np.abs(value).max()
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=scale, err_msg=name)


def wide(seed, smallest=()):
    """Heavy tails, and a Γ that has these entries somewhere. All of it fits float32."""
    rng = np.random.default_rng(seed)
    X, gamma = rng.standard_t(3, (N, P)) + 0.5, rng.uniform(0.5, 2, P)
    gamma[rng.choice(P, len(smallest), replace=False)] = smallest
    arrays = X, X[:, 0] + rng.normal(size=N), gamma, rng.uniform(0.5, 2, N)
    return [x.astype(np.float32).astype(float) for x in arrays]


def ours(X, y, gamma, weights):
    design = ridge.factor(X, tikhonov=gamma, weights=weights)
    belief = ridge.posterior(design, y, 0.3, noise_var=1.0)
    return dict(
        coef=belief.mean,
        cov=belief.cov,
        variance=belief.predictive_variance(X[:3] + 1),
        condition=ridge.condition_number(design, 0.3),
        gcv=ridge.gcv(design, y, 0.3),
        reml=ridge.reml(design, y, 0.3),
    )


def textbook(X, y, gamma, weights, rank, xp=np):
    options = dict(tikhonov=gamma, weights=weights, xp=xp)
    G, R, m, Xc = oracle.parts(X, 0.3, **options)
    d, diagonal = X[:3] + 1 - (m @ X)[None], weights @ Xc**2 + 0.3 * weights.sum() * gamma**2
    return dict(
        coef=G @ y,
        cov=R,
        variance=1 + 1 / weights.sum() + ((d @ R) * d).sum(1),
        condition=xp.sqrt(xp.max(xp.diag(R) * diagonal)),
        gcv=oracle.gcv(X, y, 0.3, **options),
        reml=oracle.reml(X, y, 0.3, rank=rank, **options)[0],
    )


@pytest.mark.slow
def test_free_and_nearly_free_columns_of_a_wide_design(dtype):
    traced = jax.jit(ours)

    @quickly
    @given(st.integers(0, 99), st.integers(0, N - 6), st.sampled_from([0, 1e-12, 1e-6, 1e-2]))
    def check(seed, count, size):
        arrays = wide(seed, [size] * (min(count, 1) if size else count))
        actual = traced(*(x.astype(dtype) for x in arrays))
        expected = textbook(*arrays, np.count_nonzero(arrays[2]))
        assert_close(actual, expected, 2e-4 if dtype is np.float32 else 1e-9)

    check()


@pytest.mark.slow
def test_derivatives_beside_free_columns_in_float32():
    def slopes(function):
        return lambda at, direction: jax.jvp(function, at, direction)[1]

    traced = jax.jit(slopes(ours))
    for smallest in [(), (0, 0), (1e-6,)]:
        at, rng = wide(0, smallest), np.random.default_rng(1)
        direction = [x * rng.normal(size=x.shape) for x in at]
        ahead, behind = (
            textbook(
                *(x + h * d for x, d in zip(at, direction, strict=True)), np.count_nonzero(at[2])
            )
            for h in (1e-5, -1e-5)
        )
        expected = {name: (ahead[name] - behind[name]) / 2e-5 for name in ahead}
        assert_close(traced(*jax.tree.map(np.float32, (at, direction))), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("free", [3, 25], ids=["dummies", "more than rows"])
def test_undetermined_free_columns_get_the_smallest_coefficients(free):
    X, y, gamma, _ = wide(0)
    X[:, :3], gamma[:free] = np.eye(3)[np.arange(N) % 3], 0
    stacked = np.r_[X - X.mean(0), np.sqrt(0.3 * N) * np.diag(gamma)]
    expected = np.linalg.lstsq(stacked, np.r_[y - y.mean(), np.zeros(P)], 1e-10)[0]
    assert_close(vars(ridge.fit(X, y, 0.3, tikhonov=gamma)), dict(coef=expected), 1e-4)


def sizes_in(jaxpr):
    for step in jaxpr.eqns:
        yield from (getattr(x.aval, "size", 0) for x in step.outvars)
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from sizes_in(inner)


@pytest.mark.slow
def test_a_free_column_costs_no_square_of_the_columns():
    n, p = 100, 20_000

    def total(X, y, gamma):
        design, test = ridge.factor(X, tikhonov=gamma), ridge.Moments.from_samples(X, y)
        belief = ridge.posterior(design, y, 0.1, noise_var=1.0)
        return (
            ridge.errors(design, y, 0.1, noise_var=1.0, test=test).test
            + sum(score(design, y, 0.1) for score in (ridge.loo, ridge.reml, ridge.kfold))
            + ridge.condition_number(design, 0.1)
            + belief.expected_error(X)
        )

    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(n, p), (n,), (p,)])
    assert max(sizes_in(jax.make_jaxpr(total)(*shapes).jaxpr)) <= 8 * n * p


@pytest.mark.slow
def test_the_design_in_a_result_serves_every_lam():
    X, y, options = problem("gram")
    lams = np.array([0.01, 100.0])
    expected = [oracle.parts(X, lam, **options)[0] @ y for lam in lams]
    belief = ridge.posterior(X, y, 0.1, noise_var=1.0, **options)
    law = ridge.estimator_distribution(X, y, 0.1, noise_cov=1.0, **options)
    for design in (belief.design, law.design):
        assert_close(vars(ridge.fit(design, y, lams)), dict(coef=expected), 1e-4)


@pytest.mark.slow
def test_a_gradient_over_many_lams_is_small_and_right():
    X, y, _ = problem("gram")
    lams, rows = np.logspace(-2, 1, 20_000), population_rows(X.shape[1])
    test = ridge.Moments.from_samples(*rows)

    def total(X, lams):
        errors = ridge.errors(X, y, lams, noise_var=0.1, test=test)
        return (errors.train + errors.test + ridge.dof(X, lams)).sum()

    def by_textbook(lam):
        G, _, _, Xc = oracle.parts(X, lam)
        return sum(oracle.errors(X, y, lam, 0.1, *rows)[:3]) + np.trace(G @ Xc)

    gradient = jax.jit(jax.grad(total, (0, 1))).lower(X, lams).compile()
    assert gradient.memory_analysis().temp_size_in_bytes < 2**26
    some = lams[::3333]
    expected = [(by_textbook(lam + 1e-6) - by_textbook(lam - 1e-6)) / 2e-6 for lam in some]
    np.testing.assert_allclose(gradient(X, lams)[1][::3333], expected, rtol=1e-3)


@jax.jit
def summaries(X, y, lam, gamma, noise):
    design, test = ridge.factor(X, tikhonov=gamma), ridge.Moments.from_samples(X[:9], y[:9])
    errors = ridge.errors(X, y, lam, noise_var=noise, test=test, tikhonov=gamma)
    belief = ridge.posterior(design, y, lam, noise_var=noise)
    squares = dict(
        train=errors.train,
        test=errors.test,
        spread=ridge.error_spread(design, y, lam, noise_var=noise, test=test),
        variance=belief.expected_error(2 * X),
    )
    plain = dict(dof=ridge.dof(design, lam), condition=ridge.condition_number(design, lam))
    return squares, plain, ridge.estimator_distribution(design, y, lam, noise_cov=noise).std


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gram-none", "wide-free"])
def test_results_do_not_depend_on_units(kind):
    X, y, options = problem(kind)
    gamma = options["tikhonov"]

    def in_units(x, u, g):
        arrays = X * x, y * u, 0.5 * (x / g) ** 2, None if gamma is None else gamma * g, u * u / 2
        squares, plain, std = jax.tree.map(np.float64, summaries(*jax.tree.map(np.float32, arrays)))
        return (
            {name: value / u**2 for name, value in squares.items()} | plain | {"std": std * x / u}
        )

    expected = in_units(1.0, 1.0, 1.0)
    for size in (1e18, 1e-18):
        units = [(size, 1.0, 1.0), (1.0, size, 1.0), (size, size, 1.0)]
        for each in units + ([] if gamma is None else [(1.0, 1.0, size), (size, 1.0, size)]):
            assert_close(in_units(*each), expected, 2e-4)

"""Derivatives of grids, sweeps and spectra, against those of a plain solve."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from problems import population_rows

import jaxridge as ridge

LAMS = np.array([1e-2, 0.7])


def draw(n, P, degenerate):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, P)) + 0.4
    if degenerate:
        X[:, 1], X[:, 3], X[4] = 0, X[:, 0], X[2]
        X[4, 3] = X[4, 0]
    y = np.stack([np.sin(3 * X[:, 2]) + X[:, 0] + rng.normal(size=n), X[:, 2] + 1], 1)
    test_x, test_y = population_rows(P)
    given = dict(X=X, y=y, lams=LAMS, noise=np.array([0.3, 0.8]), test_x=test_x)
    return {**given, "test_y": np.c_[test_y, -test_y]}


def ours(ps, intercept, X, y, lams, noise, test_x, test_y, stored=False):
    given = dict(ps=ps, noise_var=noise, intercept=intercept)
    given["test"] = ridge.Moments.from_samples(test_x, test_y)
    if stored:
        grid = ridge.factor_grid(X[None], y[None], **given).errors(lams)
    else:
        grid = ridge.error_grid(X[None], y[None], lams, **given)
    return jnp.stack([grid.train[0], grid.bias2[0], grid.variance[0]], -1)


def plain(ps, intercept, X, y, lams, noise, test_x, test_y):
    def cell(p, lam, y, noise, test_y):
        kept = (jnp.arange(X.shape[1]) < p).astype(X.dtype)[None]
        parts = oracle.errors(X * kept, y, lam, noise, test_x, test_y, xp=jnp, intercept=intercept)
        return jnp.stack(parts[:3])

    for axes in [(None, None, 1, 0, 1), (None, 0, None, None, None)]:
        cell = jax.vmap(cell, axes)
    return jax.lax.map(lambda p: cell(p, lams, y, noise, test_y), jnp.asarray(ps))


def summary(fn, ps, intercept, **options):
    return lambda at: jnp.sin(fn(ps, intercept, **at, **options) + 1).sum()


def assert_close(found, expected, tolerance):
    for name, value in expected.items():
        scale = tolerance * np.abs(value).max()
        np.testing.assert_allclose(found[name], value, atol=scale, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "P", "ps", "intercept", "degenerate"),
    [(9, 14, range(1, 15), "fit", True), (9, 14, [13, 5, 8], "drop", False)]
    + [(30, 6, [2, 6], "none", True)],
)
def test_gradient_in_everything(n, P, ps, intercept, degenerate, dtype):
    at = draw(n, P, degenerate)
    with jax.enable_x64(True):
        expected = jax.device_get(jax.jit(jax.grad(summary(plain, list(ps), intercept)))(at))
    at = jax.tree.map(lambda x: x.astype(dtype), at)
    found = jax.jit(jax.grad(summary(ours, ps, intercept, stored=intercept == "drop")))(at)
    assert_close(found, expected, 3e-4 if dtype is np.float32 else 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inner", "outer"), [("lams", "lams"), ("lams", "X"), ("X", "lams"), ("X", "X")]
)
def test_second_derivatives_through_a_scan(inner, outer, x64):
    """Reverse mode twice, which a custom_jvp inside a scan does not survive."""
    at = draw(7, 8, False)

    def second(fn):
        def loss(at):
            one = summary(fn, [3, 8], "fit")
            return jax.lax.map(lambda shift: one({**at, "y": at["y"] * shift}), LAMS).sum()

        def slope(x):
            point = {**at, outer: x}
            return jnp.cos(jax.grad(lambda x: loss({**point, inner: x}))(point[inner])).sum()

        return {outer: jax.jit(jax.grad(slope))(at[outer])}

    assert_close(second(ours), second(plain), 1e-9)

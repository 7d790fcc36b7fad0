"""Results as pytrees: in batches, without values, and on several devices."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxridge as ridge

X = np.random.default_rng(0).normal(size=(2, 2, 9, 3)).astype("float32") + 5
ROWS, TARGETS = X[0, 0], X[0, 1, :, 0]
MODEL, SIZES = ridge.models.Linear(np.ones(3), 0.1), dict(n=9, ps=[3], lams=[0.1], draws=4)
RESULTS = {
    "moments": lambda X: ridge.Moments.from_samples(X, TARGETS),
    "design": ridge.factor,
    "posterior": lambda X: ridge.posterior(X, TARGETS, 0.1, noise_var=1),
    "law": lambda X: ridge.estimator_distribution(X, TARGETS, 0.1, noise_cov=1),
    "model": lambda X: ridge.models.Linear(X[0]),
    "summary": lambda X: ridge.sweep_summary(jax.random.key(0), MODEL, **SIZES),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_print_without_values(name):
    def printed(X):
        result = RESULTS[name](X)
        assert repr(result).split("(")[0] in type(result).__name__
        return result

    shapes = jax.eval_shape(printed, ROWS)
    for leaf in (lambda x: x, lambda x: np.ones((2, *x.shape), x.dtype), np.ndim, lambda _: None):
        assert repr(jax.tree.map(leaf, shapes)).split("(")[0] in type(shapes).__name__


@pytest.mark.parametrize("columns", [0, slice(2)], ids=["one target", "two"])
def test_every_moment_of_a_batch(columns):
    batch = jax.vmap(jax.vmap(ridge.Moments.from_samples))(X, X[..., columns])
    centred = X - X.mean(2, keepdims=True)
    cov = centred.mT @ centred / 9
    expected = dict(mean_x=X.mean(2), cov_x=cov, cov_xy=cov[..., columns])
    expected |= dict(mean_y=X.mean(2)[..., columns], var_y=X.var(2)[..., columns])
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(batch, name), value, atol=1e-5, strict=True)
    with pytest.raises(ValueError, match="batch of Moments"):
        batch.merge(jax.tree.map(lambda x: x[0, 0], batch))


def test_empty_moments_are_named_as_the_cause():
    with pytest.raises(ValueError, match="Moments are empty"):
        ridge.errors(ROWS, TARGETS, 0.1, noise_var=1, test=ridge.Moments.empty(3))


@pytest.mark.slow
def test_designs_sharded_over_explicit_axes():
    script = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
import jaxridge as ridge

def scores(X):
    y, moments = X[:, 0], ridge.Moments.from_samples(X, X[:, 0])
    fit = ridge.fit(X, y, 0.1, weights=y**2)
    return fit.predict(X), moments.merge(moments).cov_x, ridge.kfold(X, y, 0.1, folds=2)

X, mesh = jax.random.normal(jax.random.key(0), (4, 6, 2)), jax.make_mesh((2,), ("d",))
expected = jax.vmap(scores)(X)
actual = jax.vmap(scores)(jax.device_put(X, jax.NamedSharding(mesh, jax.P("d"))))
jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)

"""Settings for all tests, and the names that docstring examples use."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import jaxridge as ridge

matplotlib.use("agg")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session", autouse=True)
def example_names(doctest_namespace):
    from jaxridge import plot

    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 5))
    y = X.sum(1) + 0.1 * rng.normal(size=20)
    Y = X[:, :3] + 0.1 * rng.normal(size=(20, 3))
    arrays = dict(X=X, y=y, Y=Y, mean=X.sum(1))
    doctest_namespace.update({name: jnp.asarray(x, jnp.float32) for name, x in arrays.items()})
    population = ridge.models.Linear(jnp.ones(5), noise_var=0.01).moments()
    model = ridge.models.Polynomial(jnp.exp, degree=3, noise_var=0.1)
    doctest_namespace.update(key=jax.random.key(0))
    doctest_namespace.update(
        jax=jax, jnp=jnp, ridge=ridge, plot=plot, population=population, model=model
    )


@pytest.fixture(autouse=True)
def short_numbers(request):
    """Docstring examples show three decimals, of which the last may differ."""
    is_example = isinstance(request.node, pytest.DoctestItem)
    with (
        np.printoptions(precision=3, floatmode="fixed", suppress=True)
        if is_example
        else nullcontext()
    ):
        yield


@pytest.fixture(scope="module", autouse=True)
def forget_compiled_code():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()

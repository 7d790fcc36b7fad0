import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import data
from pytest import approx

import jaxridge as ridge


def two_valleys():
    rng = np.random.default_rng(11)
    X = rng.normal(size=(12, 3)) * [1, 10, 100]
    return X, X @ [1, 0, 0.02] + rng.normal(size=12)


@pytest.mark.sampled
def test_the_global_minimum_whatever_the_units(dtype):
    X, y = two_valleys()
    scales = np.array([1, 1e-9, 1e9, np.nan], dtype)

    def best(scale):
        design = ridge.factor(scale * X.astype(dtype))
        return ridge.tune(lambda lam: ridge.loo(design, y.astype(dtype), lam), 100.0)

    tuned = jax.jit(jax.vmap(best))(scales)
    np.testing.assert_allclose(tuned.lam, 0.020644 * scales**2, rtol=5e-4)
    np.testing.assert_allclose(tuned.loss, 1.308128 + 0 * scales, rtol=1e-5)
    assert tuned.converged.tolist() == [True, True, True, False] and not tuned.at_bound.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer", [None, optax.adam(0.1), optax.lbfgs()], ids=["default", "adam", "lbfgs"]
)
def test_the_exact_test_error_with_any_optimizer(optimizer):
    scales, coef = np.array([1, 30, 1000]), np.array([1, 0, 0.002])
    X = np.random.default_rng(0).normal(size=(10, 3)) * scales
    design, test = ridge.factor(X), ridge.models.Linear(coef, 1, cov_x=scales**2).moments()
    tuned = ridge.tune(
        lambda lam: ridge.errors(design, X @ coef, lam, noise_var=1, test=test).test,
        optimizer=optimizer,
    )
    assert tuned.converged and tuned.loss.item() == approx(2.14178, rel=1e-5)
    assert tuned.lam.item() == approx(0.101, rel=0.02)


@pytest.mark.slow
def test_an_optimum_at_the_edge_is_reported():
    X, y = data()[0], np.random.default_rng(3).normal(size=20)
    tuned = ridge.tune(lambda lam: ridge.loo(X, y, lam))
    assert tuned.at_bound and tuned.loss.item() == approx(y.var() * (20 / 19) ** 2, rel=1e-5)
    bounded = ridge.tune(lambda lam: jnp.log(lam) ** 2, bounds=(2, 50))
    assert bounded.at_bound and bounded.lam == 2


def test_a_stalled_optimizer_has_not_converged():
    assert not ridge.tune(
        lambda lam: lam - jnp.log(lam / 3) * 2, optimizer=optax.sgd(1e-5), max_steps=5
    ).converged


def test_a_factored_design_is_not_factored_again():
    design, y = ridge.factor(data()[0]), data()[1]
    text = jax.jit(lambda: ridge.tune(lambda lam: ridge.loo(design, y, lam)).lam).lower().as_text()
    assert "lapack" not in text and "solver" not in text and "while" in text


def test_work_that_does_not_depend_on_lam_is_done_once():
    seen = []

    def loss(lam):
        counted = jax.pure_callback(
            lambda x: seen.append(x) or x, jax.typeof(two), two, vmap_method="sequential"
        )
        return jnp.log(lam / counted) ** 2

    two = jnp.asarray(2.0, "float32")
    assert ridge.tune(loss).lam.item() == approx(2, rel=1e-4) and len(seen) == 1


def test_a_repeated_loss_is_compiled_once_and_never_stale(caplog):
    def best(target, power):
        return ridge.tune(lambda lam: jnp.log(lam / target**power) ** 2).lam.item()

    two, three = np.float32([2]), np.float32([3])

    def of_array(target):
        return ridge.tune(lambda lam: (jnp.log(lam[None] / target) ** 2).sum()).lam.item()

    assert of_array(two) == approx(2, rel=1e-4)
    with jax.log_compiles():
        assert of_array(three) == approx(3, rel=1e-4)
    assert "Compiling" not in caplog.text
    assert [best(2.0, 1), best(3.0, 1), best(3.0, 2)] == approx([2, 3, 9], rel=1e-4)


def test_a_loss_with_reverse_mode_only():
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, back: (2 * x * back,))
    tuned = ridge.tune(jax.jit(lambda lam: square(jnp.log(lam / 5))))
    assert tuned.lam.item() == approx(5, rel=1e-4)


def test_a_pytree(dtype):
    def loss(lam):
        return ((jnp.log(lam["a"]) - jnp.array([1.0, -4.0])) ** 2).sum() + jnp.cosh(
            jnp.log(lam["b"] / 50)
        )

    tuned = ridge.tune(loss, dict(a=jnp.ones(2), b=1.0))
    assert tuned.converged and [*tuned.lam["a"].tolist(), tuned.lam["b"].item()] == approx(
        [np.e, np.e**-4, 50], rel=3e-3
    )


@pytest.mark.slow
def test_one_lam_per_target_as_separate_problems(x64):
    X, y = data()
    Y = y[:, None] + np.random.default_rng(1).normal(size=(20, 2)) * [1, 3]
    design, grid = ridge.factor(X), np.logspace(-5, 1, 2000)
    tuned = ridge.tune(lambda lam: ridge.loo(design, Y, lam, per_target=True), np.ones(2))
    np.testing.assert_allclose(tuned.lam, grid[np.argmin(ridge.loo(design, Y, grid), 0)], rtol=5e-3)
    assert tuned.converged.all()


@pytest.mark.parametrize("init", [None, (1.0, 1.0)], ids=["scalar", "pytree"])
def test_the_result_is_differentiable(init, x64):
    def best(c):
        tuned = ridge.tune(
            lambda lams: sum(c**2 / lam + lam for lam in jax.tree.leaves(lams)), init
        )
        return jnp.array([jax.tree.leaves(tuned.lam)[0], tuned.loss])

    np.testing.assert_allclose(jax.jacrev(best)(3.0), [1, 2 if init is None else 4], rtol=1e-5)

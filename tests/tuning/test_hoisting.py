"""What `tune` repeats at each step, and where it runs."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose
from pytest import approx

import jaxridge as ridge
from jaxridge._core.program import trace_program as trace
from jaxridge._solvers.choose import searching
from jaxridge._tuning.hoisting import split, steps_within

pytestmark = pytest.mark.usefixtures("merged_folds")

N, P = 211, 12
rng = np.random.default_rng(0)
X = rng.normal(size=(N, P)).astype("f")
y = (X[:, 0] + 2 * rng.normal(size=N)).astype("f")
FACTORISATIONS = {"svd", "eigh", "qr", "geqrf", "cholesky"}


def halves(loss):
    """What `tune` keeps, and the steps that give its loss and slope at each λ."""
    lam = jnp.ones((), "float32")
    program, closure = trace(loss, lam)
    found = []

    def prepare(closure):
        prepared, finish = split(program, closure, lam)
        slope = jax.make_jaxpr(lambda lam: jax.jvp(lambda x: finish(prepared, x), (lam,), (lam,)))
        found.extend(steps_within(slope(lam).jaxpr))
        return prepared

    return jax.eval_shape(prepare, closure), found


def factorisations(steps):
    return {step.primitive.name for step in steps} & FACTORISATIONS


def gram_products(steps, rows=N // 8):
    """Products that sum over many rows for a whole p×p matrix."""
    return [
        step
        for step in steps
        if step.primitive.name == "dot_general"
        and step.outvars[0].aval.size >= P * P
        and any(step.invars[0].aval.shape[i] > rows for i in step.params["dimension_numbers"][0][0])
    ]


def shrunk(X, lam):
    s = jnp.linalg.eigvalsh(X.T @ X) / len(X)
    return (jnp.log(lam / s) ** 2).sum()


@jax.custom_jvp
def with_a_rule(X, lam):
    return shrunk(X, lam)


@with_a_rule.defjvp
def _(primals, tangents):
    return with_a_rule(*primals), jax.jvp(shrunk, primals, tangents)[1]


MIXED = {
    "jit": lambda X, lam: jax.jit(lambda lam: shrunk(X, lam))(lam),
    "checkpoint": jax.checkpoint(shrunk),
    "custom_jvp": with_a_rule,
    "map": lambda X, lam: lax.map(lambda A: shrunk(A, lam), X[:210].reshape(3, 70, P)).sum(),
    "carry": lambda X, lam: lax.fori_loop(
        0, 3, lambda i, sum_: sum_ / 2 + shrunk(lax.dynamic_slice_in_dim(X, 50 * i, 99), lam), 0.0
    ),
    "cond": lambda X, lam: lax.cond(X[0, 0] > 0, shrunk, lambda X, lam: shrunk(2 * X, lam), X, lam),
    "cond on lam": lambda X, lam: lax.cond(lam < 9, shrunk, lambda X, lam: 99 + lam, X, lam),
}


@pytest.mark.parametrize("name", MIXED)
def test_calls_loops_and_branches_are_split(name, x64):
    loss, A = MIXED[name], X.astype(float)

    def through_split(X, lam):
        prepared, finish = split(*trace(lambda lam: loss(X, lam), lam), lam)
        return finish(prepared, lam)

    def derivatives(loss):
        slope = jax.grad(loss, 1)
        return loss(A, 0.5), slope(A, 0.5), jax.grad(loss)(A, 0.5), jax.grad(slope)(A, 0.5)

    got, want = jax.jit(lambda: (derivatives(through_split), derivatives(loss)))()
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-9, atol=1e-12), got, want)
    with jax.enable_x64(False):
        steps = halves(lambda lam: loss(X, lam))[1]
    assert not factorisations(steps) and not gram_products(steps)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_a_score_is_factored_once(wrap):
    assert not factorisations(halves(wrap(lambda lam: ridge.loo(X, y, lam)))[1])


@pytest.mark.parametrize(
    "folds", [5, [(np.arange(150), np.arange(150, N))] * 2], ids=["5", "pairs"]
)
def test_kfold_repeats_only_the_cholesky_factor_that_holds_lam(folds):
    with searching(False):  # as `tune` traces a loss of several numbers
        steps = halves(lambda lam: ridge.kfold(X, y, lam, folds=folds))[1]
    assert factorisations(steps) <= {"cholesky"} and not gram_products(steps)


@pytest.mark.slow
def test_kfold_is_tuned_to_the_minimum_of_its_grid():
    grid = np.logspace(-2, 1, 300, dtype="f")
    scores = ridge.kfold(X, y, grid)
    tuned = ridge.tune(lambda lam: ridge.kfold(X, y, lam))
    assert tuned.lam.item() == approx(grid[scores.argmin()], rel=0.03)


def test_many_splits_do_not_each_keep_the_rows():
    rows = np.zeros((20_000, P), "f")
    kept = halves(lambda lam: ridge.kfold(rows, rows[:, 0], lam, folds=200))[0]
    assert sum(x.size for x in kept) < 25 * rows.size


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["default", "lbfgs"])
def test_a_problem_without_a_finite_loss_leaves_the_others(optimizer):
    def best(centres):
        return ridge.tune(
            lambda lam: jnp.cosh(jnp.log(lam / centres)), jnp.ones(3), optimizer=optimizer
        )

    centres = np.float32([2, np.nan, 50])
    for tuned in best(centres), jax.jit(best)(centres):
        assert_allclose(tuned.lam, centres, rtol=2e-3)
        assert tuned.converged.tolist() == [True, False, True]
    assert jax.grad(lambda c: best(c).lam[0])(centres)[0].item() == approx(1, rel=2e-3)


def test_a_reverse_mode_rule_inside_a_forward_one():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, back: (2 * back,))
    outer = jax.custom_jvp(lambda x: 2 * x)
    outer.defjvp(lambda primals, tangents: jax.jvp(double, primals, tangents))
    assert ridge.tune(lambda lam: outer(jnp.log(lam / 5)) ** 2).lam.item() == approx(5, rel=1e-4)


ON_TWO_DEVICES = """
import jax, jax.numpy as jnp, numpy as np, optax, jaxridge as ridge
from numpy.testing import assert_allclose
jax.config.update("jax_num_cpu_devices", 2)
mesh, centres = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,)), np.float32([2, 50])

def mapped(fn, out=jax.P("d")):
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=jax.P("d"), out_specs=out))

def loss(c, lam):
    inner = jax.lax.cond(c[0] > 9, lambda: c @ c / lam, lambda: jnp.sort(c)[0] ** 2 / lam)
    return (inner + lam).sum() / c[0]

for init, optimizer in (None, None), (jnp.ones(2), None), (None, optax.adam(0.1)):
    def best(c):
        return ridge.tune(lambda lam: loss(c, lam), init, optimizer=optimizer).lam.ravel()[:1]
    assert_allclose(mapped(best)(centres), centres, rtol=5e-3)

def pooled(c):
    return ridge.tune(lambda lam: jax.lax.psum(jnp.log(lam / c[0]) ** 2, "d")).lam
assert_allclose(mapped(pooled, jax.P())(centres), 10, rtol=1e-3)

def drawn(c):
    density = ridge.models.Density(jnp.exp, 0, 1)
    model = ridge.models.Polynomial(lambda x: c[0] + x, 2, 0.1, density=density)
    return model.sample(jax.random.key(0), 1)[2] - model.moments().mean_y
assert_allclose(*mapped(drawn)(centres), rtol=1e-3)

for device in jax.devices():
    with jax.default_device(device):
        assert ridge.tune(lambda lam: jnp.log(lam) ** 2).lam.devices() == {device}
"""


@pytest.mark.slow
def test_inside_shard_map_and_on_a_default_device():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], env=environment, check=True, timeout=300)

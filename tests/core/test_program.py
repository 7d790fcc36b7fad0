"""Traced programs are equal exactly when their values and derivatives are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxridge as ridge
from jaxridge._core.program import trace_program as trace

X = np.linspace(-1, 1, 4, dtype="f")


def with_slope(slope):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (f(*primals), slope * tangents[0]))
    return f


def with_pullback(slope):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (f(x), None), lambda _, cotangent: (slope * cotangent,))
    return f


def with_curvature(slope):
    f = jax.custom_jvp(lambda x: x * x / 2)
    f.defjvp(lambda primals, tangents: (f(*primals), with_slope(slope)(*primals) * tangents[0]))
    return f


CLOSURES = {
    "plain": lambda a: lambda x: {"sum": (a * x).sum(), "x": x},
    "relu": lambda a: lambda x: jax.nn.relu(a * x) + jnp.logaddexp(a, x),
    "jit": lambda a: jax.jit(lambda x: jax.jit(lambda x: x + a[::-1])(a * x) - 2 * a),
    "scan": lambda a: lambda x: jax.lax.map(lambda x: jax.nn.relu(a * x), x),
    "cond": lambda a: lambda x: jax.lax.cond(x[0] < 0, lambda: a * x, lambda: x),
    "checkpoint": lambda a: jax.checkpoint(lambda x: a * x),
    "custom_vjp": lambda a: lambda x: with_pullback(2.0)(a * x),
    "loo": lambda a: jax.jit(lambda x: ridge.loo(a[:, None], x, 0.1)),
}
CONSTANTS = {
    "literal": lambda k: lambda x: k * x,
    "literal in a loop": lambda k: lambda x: jax.lax.map(lambda x: k * x, x),
    "array in a loop": lambda k: lambda x: jax.lax.map(jax.jit(lambda x: (k * X) * x), x),
    "slope": with_slope,
    "array of slopes": lambda k: with_slope(k * X),
    "pullback": with_pullback,
    "curvature": with_curvature,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CLOSURES)
def test_arrays_that_a_function_closes_over_are_arguments(name):
    first, second = (CLOSURES[name](a) for a in (X + 2, X**2 - X))
    (program, _), (other, consts) = trace(first, X), trace(second, X)
    assert program == other and hash(program) == hash(other)
    got, want = jax.jit(program)(consts, X), second(X)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), got, want)
    assert jax.tree.map(np.shape, program.out) == jax.tree.map(np.shape, want)


@pytest.mark.parametrize("name", CONSTANTS)
def test_other_values_or_derivatives_make_another_program(name):
    first, same, other = (trace(CONSTANTS[name](k), X)[0] for k in (2.0, 2.0, 3.0))
    assert first == same and first != other


def test_a_function_is_traced_as_it_is_now():
    def f(x):
        return x**power

    for power in (2, 3):
        program, consts = trace(f, X)
        np.testing.assert_allclose(program(consts, X), X**power, rtol=1e-6)


def test_settings_are_part_of_a_program():
    programs = []
    for setting in (False, True):
        with jax.threefry_partitionable(setting):
            programs.append(trace(lambda key: jax.random.normal(key, (3,)), jax.random.key(0))[0])
    assert programs[0] != programs[1]


def test_the_rules_of_this_package_are_not_traced(monkeypatch):
    traced = []
    monkeypatch.setattr("jaxridge._core.program._derivative", traced.append)
    rows = np.random.default_rng(0).normal(size=(43, 7))
    ridge.tune(lambda lam: ridge.gcv(rows, rows[:, 0] ** 2, lam))
    sources = [step.params["jvp_jaxpr_fun"].debug_info.func_src_info for step in traced]
    assert not [source for source in sources if "jaxridge" in source]

"""jit, vmap, scan and export, and what every public function lowers to for a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import data

import jaxridge as ridge

KEY = jax.random.key(0)
LAMS = np.array([0.1, 1], "float32")


def population(X, y):
    return ridge.Moments.from_samples(X, y)


def linear(X):
    return ridge.models.Linear(X[0], 0.1, cov_x=X[1] ** 2)


def swept(fn, **lams):
    return lambda X, y: fn(KEY, linear(X), n=9, ps=[2, 5], draws=3, **lams)


def with_test(fn):
    return lambda X, y: fn(X, y, LAMS, noise_var=y**2, test=population(X, y), weights=y**2)


CALLS = {
    **{
        f.__name__: lambda X, y, f=f: f(X, LAMS)
        for f in (ridge.resolvent, ridge.shrinkage, ridge.dof, ridge.condition_number)
    },
    **{
        f.__name__: lambda X, y, f=f: f(X, y, LAMS)
        for f in (
            ridge.virtual_samples,
            ridge.loo,
            ridge.loo_predict,
            ridge.gcv,
            ridge.reml,
            ridge.reml_noise_var,
            ridge.kfold,
            ridge.kfold_predict,
        )
    },
    **{
        f.__name__: lambda X, y, f=f: f(X, y, LAMS, ps=[2, 5])
        for f in (ridge.loo_grid, ridge.gcv_grid)
    },
    "factor": lambda X, y: ridge.factor(X, tikhonov=X[:3]),
    "fit": lambda X, y: jax.grad(lambda X: ridge.fit(X, y, 0.1).predict(X).sum())(X),
    "errors": with_test(ridge.errors),
    "error_spread": with_test(ridge.error_spread),
    "Moments": lambda X, y: population(X, y).mse(
        population(X, y).merge(linear(X).moments()).fit(0.1)
    ),
    "posterior": lambda X, y: ridge.posterior(X, y, 0.1, noise_var=1).sample(KEY, 2),
    "estimator_distribution": lambda X, y: ridge.estimator_distribution(
        X, y, 0.1, noise_cov=1
    ).sample(KEY, 2),
    "tune": lambda X, y: ridge.tune(lambda lam: ridge.loo(X, y, lam)),
    "error_grid": lambda X, y: ridge.error_grid(
        X[None], y[None], LAMS, ps=range(1, 41), noise_var=1, test=population(X, y)
    ),
    "factor_grid": lambda X, y: ridge.factor_grid(
        X[None], y[None], ps=[2, 40], noise_var=y**2, test=population(X, y)
    ).errors(LAMS),
    "factor_sweep": lambda X, y: swept(ridge.factor_sweep)(X, y).errors_at(0.1),
    "sweep": swept(ridge.sweep, lams=LAMS),
    "sweep_summary": swept(ridge.sweep_summary, lams=LAMS),
    "sweep_tune": swept(ridge.sweep_tune),
    "asymptotic_errors": lambda X, y: ridge.asymptotic_errors(
        population(X, y), LAMS, n=9, ps=[2, 5]
    ),
    "Kernel": lambda X, y: ridge.loo(ridge.Kernel(X[:40]), y[:40], LAMS),
    "ns": lambda X, y: ridge.sweep(KEY, linear(X), ns=range(2, 50), ps=[5], lams=LAMS, draws=3),
    "wide": lambda X, y: ridge.sweep(
        KEY, linear(X.T.repeat(9, 1)), n=9, ps=[9, 800], lams=LAMS, draws=3
    ),
    "models": lambda X, y: ridge.models.RandomFeatures(y, 4).moments(),
}


def for_cuda(fn, *arguments):
    return jax.jit(fn).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def test_every_public_function_is_listed():
    functions = {name for name in ridge.__all__ if name.islower()}
    assert functions - set(CALLS) == {"forward_splits", "sweep_chunks"}  # these run on the host


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_products_are_at_full_precision_on_cuda(name):
    text = for_cuda(CALLS[name], *(x.astype("float32") for x in data(90, 40)))
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert (
        "lapack" not in text and "callback" not in text and (products or name == "virtual_samples")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("n", "P"), [(20, 20), (100, 64), (400, 256), (64, 256)])
def test_the_hot_path_has_only_batched_solver_calls_on_cuda(n, P, monkeypatch):
    from jaxridge._sweeps.cells import find_cells
    from jaxridge._sweeps.grid import _read

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    draws, test = 64, ridge.models.Linear(jnp.ones(P)).moments()
    X, ps = jnp.ones((draws, n, P)), range(1, P + 1)
    grid = _read(X, X[..., 0], np.ones(32), ps, None, 1, test, "fit", None, None, None)
    job = grid.job._replace(repairs=False)
    text = for_cuda(lambda *inputs: find_cells(*inputs, job), grid.source.own, grid.shared)
    calls = re.findall(r"custom_call @cusolver_([a-z]+).*? : \(tensor<([\dx]+)xf32", text)
    per_draw = [
        (name, [int(size) for size in shape.split("x")])
        for name, shape in calls
        if shape.count("x") == 2
    ]
    assert per_draw and len(calls) == len(per_draw)
    for name, (batch, *sides) in per_draw:
        assert batch == draws and max(sides) <= dict(geqrf=128 * batch, potrf=np.inf)[name]


def test_results_pass_through_scan_vmap_and_export_without_retracing():
    X, y = (x.astype("float32") for x in data())
    traces = []

    @jax.jit
    def run(model, X, y):
        traces.append(None)

        def add(moments, rows):
            return moments.merge(ridge.Moments.from_samples(*rows)), None

        moments = jax.lax.scan(add, ridge.Moments.empty(5), (X.reshape(5, 4, 5), y.reshape(5, 4)))[
            0
        ]
        fits = jax.vmap(moments.fit)(LAMS)
        return fits.coef, jax.vmap(model.moments().mse)(fits)

    coef, _ = run(linear(X), X, y)
    run(linear(2 * X), 2 * X, y)
    assert len(traces) == 1
    np.testing.assert_allclose(coef, ridge.fit(X, y, LAMS).coef, rtol=1e-5)
    exported = jax.export.export(jax.jit(lambda X, y: ridge.fit(X, y, LAMS)))(X, y)
    np.testing.assert_allclose(
        exported.call(X, y).predict(X), ridge.fit(X, y, LAMS).predict(X), atol=1e-5
    )


def test_many_batched_factorisations_at_once_do_not_hang():
    X = np.random.default_rng(0).normal(size=(4, 64, 80, 40)).astype("float32")
    dofs = jax.jit(lambda X: [jax.vmap(lambda X: ridge.dof(X, 0.0))(x) for x in X])(X)
    np.testing.assert_allclose(dofs, 40, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(200, 50), (30, 60)], ids=["tall", "wide"])
@pytest.mark.parametrize("split", ["X", "y", "lam", "weights"])
def test_any_one_argument_may_differ_between_devices(split, shape):
    n, p = shape
    given = dict(X=jnp.ones(shape), y=jnp.ones(n), lam=jnp.ones(()), weights=jnp.ones(n))
    population = ridge.models.Linear(jnp.ones(p)).moments()

    def everything(X, y, lam, weights):
        results = [f(X, y, lam, weights=weights) for f in (ridge.fit, ridge.kfold, ridge.loo)]
        results.append(ridge.dof(X, lam, weights=weights))
        results.append(ridge.errors(X, y, lam, noise_var=1, test=population, weights=weights))
        return sum(x.sum() for x in jax.tree.leaves(results))

    def local(values):
        value, slope = jax.value_and_grad(lambda x: everything(**{**given, split: x}))(values[0])
        return (value + slope.sum())[None]

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("devices",))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices"))
    # Mismatched types raise only when the program is lowered.
    assert jax.jit(mapped).lower(given[split][None]).out_info.shape == (1,)

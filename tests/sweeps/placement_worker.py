"""On two CPU devices: placed arguments, a default device, a mesh in context, and `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)

import jaxridge as ridge  # noqa: E402

key, model = jax.random.key(0), ridge.models.Linear(jnp.ones(3), 0.1)
grid = dict(n=8, ps=[1, 2, 3], lams=[1e-3, 0.1], draws=6)
second, mesh = jax.devices()[1], jax.make_mesh((2,), ("draws",))
cells = np.asarray(ridge.sweep(key, model, **grid).test)


def agree(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def both(key, model, **options):
    summary = ridge.sweep_summary(key, model, **grid, **options, quantiles=False)
    return ridge.sweep(key, model, **grid, **options).test, summary.test.mean


def check(results):
    agree(results[0], cells)
    agree(results[1], cells.mean(0))
    return results


def placed_arguments():
    check(both(jax.device_put(key, second), model))
    check(both(key, jax.device_put(model, second)))
    check(both(*jax.device_put((key, model), jax.NamedSharding(mesh, jax.P()))))


def a_default_device():
    with jax.default_device(second):
        assert all(x.devices() == {second} for x in check(both(key, model)))


def a_mesh_in_context():
    with jax.set_mesh(mesh):
        check(both(key, model, mesh=mesh))
        check(both(key, model))
        check(jax.jit(lambda key: both(key, model, mesh=mesh))(key))
        spectra = ridge.factor_sweep(key, model, n=8, ps=grid["ps"], draws=6)
        agree(spectra.errors(grid["lams"]).test, cells)


def sharded_designs():
    X, _, mean = jax.vmap(lambda i: model.sample(jax.random.fold_in(key, i), 8))(jnp.arange(6))
    split = jax.device_put((X, mean), jax.NamedSharding(mesh, jax.P("draws")))

    def errors(X, mean):
        given = dict(ps=grid["ps"], noise_var=0.1, test=model.moments())
        return ridge.error_grid(X, mean, grid["lams"], **given).test

    agree(errors(*split), cells)
    agree(jax.jit(errors)(*split), cells)


def inside_shard_map():
    def local(keys):
        X, y, mean = model.sample(keys[0], 8)
        given = dict(ps=grid["ps"], noise_var=0.1, test=model.moments())

        def loss(lam):
            return ridge.error_grid(X[None], mean[None], lam[None], **given).test.sum()

        results = (
            *both(keys[0], model),
            jax.grad(loss)(y.var()),
            ridge.loo_grid(X, y, grid["lams"], ps=grid["ps"]),
            ridge.sweep_tune(keys[0], model, n=8, ps=[2], draws=2).loss,
        )
        return jax.tree.map(lambda x: x[None], results)

    keys, auto = jax.random.split(key), jax.sharding.Mesh(jax.devices(), ("keys",))
    mapped = jax.shard_map(local, mesh=auto, in_specs=jax.P("keys"), out_specs=jax.P("keys"))
    for found, expected in zip(jax.jit(mapped)(keys), jax.jit(local)(keys[1:]), strict=True):
        agree(found[1:], expected)


if __name__ == "__main__":
    import sys

    globals()[sys.argv[1]]()
    print("agreed")

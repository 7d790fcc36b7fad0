"""Sweep on several CPU devices, alone or as one of two processes, and compare with one device."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
if len(sys.argv) > 2:
    address = f"127.0.0.1:{sys.argv[3]}"
    jax.distributed.initialize(
        address,
        2,
        int(sys.argv[2]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

import jaxridge as ridge  # noqa: E402

key, model = jax.random.key(0), ridge.models.Polynomial(jnp.exp, 5, 0.1)
grid = dict(n=8, ps=[2, 5], lams=[1e-3, 0.1], draws=range(2, 13))
everywhere = jax.make_mesh((jax.device_count(),), ("any name",))
mesh = everywhere if jax.process_count() > 1 else None
alone = ridge.sweep(key, model, **grid, mesh=jax.sharding.Mesh(jax.local_devices()[:1], ("one",)))

np.testing.assert_allclose(ridge.sweep(key, model, **grid, mesh=mesh).test, alone.test, rtol=1e-4)
summary = ridge.sweep_summary(key, model, **grid, mesh=mesh)
assert summary.test.count == 11
np.testing.assert_allclose(summary.test.mean, alone.test.mean(0), rtol=1e-4)
np.testing.assert_array_equal(summary.best.p, alone.best().p)
if mesh is None:
    traced = jax.jit(lambda key: ridge.sweep_summary(key, model, **grid, mesh=everywhere))(key)
    np.testing.assert_allclose(traced.test.median, summary.test.median, rtol=1e-3)

    X, y, _ = model.sample(key, 30)

    def local(X, y):
        return jax.tree.map(lambda x: x[None], ridge.Moments.from_samples(X, y))

    rows = jax.sharding.Mesh(jax.devices(), ("rows",))
    split = dict(mesh=rows, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    moments = jax.jit(jax.shard_map(local, **split))(X, y).pooled()
    np.testing.assert_allclose(moments.fit(0.1).coef, ridge.fit(X, y, 0.1).coef, atol=1e-5)
print("agreed")

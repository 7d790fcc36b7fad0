"""Run a function of a batch of draws on one device, or split over a mesh."""

import os
from collections.abc import Callable, Hashable
from functools import cache, lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxridge._core.host import on_cpu
from jaxridge._core.types import PyTree

_WHOLE = PartitionSpec()


def choose_mesh(mesh: Mesh | None, eager: bool) -> Mesh | None:
    """The devices to split draws over, or None for the default device."""
    if not isinstance(mesh, Mesh | None):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    if _mesh_is_set():
        return jax.sharding.get_mesh() if eager and mesh is None else mesh
    if mesh is None:
        several = eager and jax.default_device.value is None and jax.local_device_count() > 1
        return Mesh(jax.local_devices(), ("draws",)) if several else None
    return Mesh(mesh.devices, mesh.axis_names)


def _mesh_is_set() -> bool:
    """By the caller's `jax.set_mesh`, which all arrays must then follow."""
    return not jax.sharding.get_abstract_mesh().empty


def snapshot(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Concrete arrays as they are now, on all of `mesh`, wherever they were placed before."""

    def place(x: PyTree) -> PyTree:
        if not isinstance(x, jax.Array):
            x = np.array(x) if isinstance(x, np.ndarray) else x
        elif jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(
                place(jax.random.key_data(x)), impl=jax.random.key_impl(x)
            )
        elif mesh is None and not x.committed:
            return x
        else:
            x = np.asarray(x)
        return jax.device_put(x, None if mesh is None else NamedSharding(mesh, _WHOLE))

    return jax.tree.map(place, tree)


def thread_count(mesh: Mesh | None) -> int:
    """XLA runs a loop of small operations on one core, so each core gets chunks of its own.

    On an accelerator a second thread hides the host's work. A mesh needs its calls in one order.
    """
    if mesh is not None:
        return 1
    if not on_cpu():
        return 2
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def make_stage(
    fn: Callable[..., PyTree], mesh: Mesh | None, static: Hashable, donate: bool = False
) -> jax.stages.Wrapped:
    """Jit `fn(*own, shared, static)`, with `own` and the result split along their first axis.

    `donate` gives up the first argument.
    """

    def call(*arguments: PyTree) -> PyTree:
        def local(*arguments: PyTree) -> PyTree:
            return fn(*arguments, static)

        if mesh is None:
            return local(*arguments)
        split = PartitionSpec(mesh.axis_names)
        specs = (split,) * (len(arguments) - 1) + (_WHOLE,)
        if explicit := mesh.abstract_mesh.explicit_axes:
            arguments = *jax.reshard(arguments[:-1], PartitionSpec(explicit)), arguments[-1]
        mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
        return mapped(*arguments)

    return jax.jit(call, donate_argnums=(0,) * donate)


stage = lru_cache(maxsize=64)(make_stage)


@cache
def _replicate(mesh: Mesh) -> Callable[[PyTree], PyTree]:
    return jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, _WHOLE))


def collect(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Bring concrete arrays that are split over a mesh to one local device, on every host."""
    if mesh is None:
        return tree
    if _mesh_is_set():
        return _replicate(mesh)(tree)
    if mesh.is_multi_process:
        return jax.tree.map(lambda x: x.addressable_data(0), _replicate(mesh)(tree))
    return jax.device_put(tree, np.ravel(mesh.devices)[0])

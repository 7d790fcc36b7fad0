"""Accept arrays that are sharded over explicit mesh axes, which `jax.make_mesh` makes by default.

Solvers and loops have no rule for such axes, so the compiler is left to place the work.
"""

import functools
from collections.abc import Callable

import jax
from jax import Array

from jaxridge._core.types import PyTree


def on_any_mesh[T](fn: Callable[..., T]) -> Callable[..., T]:
    """For a function of arrays, inside `jit`. Results stay sharded only along axes of `vmap`."""

    @functools.wraps(fn)
    def call(*args: PyTree) -> T:
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return fn(*args)
        whole = jax.NamedSharding(mesh, jax.P())
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=whole)(*args)

    return call


def replicated[T](tree: T) -> T:
    """With no array split along an explicit axis."""

    def whole(x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x

    return jax.tree.map(whole, tree)

"""Branches, loops and updates that keep their meaning under `vmap` and `shard_map`."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxridge._core.types import PyTree


@custom_vmap
def any_in_batch(flag: Array) -> Array:
    """`flag`, or under vmap whether it is set anywhere, so that `lax.cond` stays a branch."""
    return flag


@any_in_batch.def_vmap
def _any_over_batch(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_in_batch(jnp.any(flag)), False


def tied_to[T](data: PyTree, tree: T) -> T:
    """`tree`, marked as differing between devices wherever `data` does.

    Inside `shard_map`, a loop's start or a branch's constant must have the type of its results.
    """
    leaves = [jnp.zeros_like(x, shape=(), dtype=bool) for x in jax.tree.leaves(data)]
    flag = reduce(jnp.logical_or, leaves)
    # A leaf that appears twice stays one array.
    distinct = {id(x): x for x in jax.tree.leaves(tree)}
    tied = {i: lax.select(jnp.broadcast_to(flag, jnp.shape(x)), x, x) for i, x in distinct.items()}
    return jax.tree.map(lambda x: tied[id(x)], tree)


def varying_alike[T](tree: T) -> T:
    """Inside `shard_map`, all that a `custom_linear_solve` reads must be of one such type."""
    return tied_to(tree, tree)


def fall_back[T](needed: Array, careful: Callable[[], T], fast: Callable[[], T]) -> T:
    """Run `careful` if any problem of a batch needs it, and otherwise only `fast`."""
    branches = (lambda branch=branch: tied_to(needed, branch()) for branch in (careful, fast))
    return lax.cond(any_in_batch(needed), *branches)


def set_row(place: Array, rows: Array, row: Array, axis: int = 0) -> Array:
    """For a `place` that a batch shares. Plain vmap would make it a scatter, which copies more."""

    @custom_vmap
    def update(place: Array, rows: Array, row: Array) -> Array:
        return lax.dynamic_update_index_in_dim(rows, row, place, axis, allow_negative_indices=False)

    @update.def_vmap
    def _(size: int, batched: list[bool], place: Array, *arrays: Array) -> tuple[Array, bool]:
        rows, row = (
            x if has_axis else jnp.broadcast_to(x, (size, *x.shape))
            for x, has_axis in zip(arrays, batched[1:], strict=True)
        )
        return set_row(place[0] if batched[0] else place, rows, row, axis + 1), True

    return update(place, rows, row)

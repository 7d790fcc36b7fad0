"""Run a function of a batch of draws on one device, or split over a mesh."""

import os
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxridge._host import on_cpu

_AXIS = "draws"
SPLIT, WHOLE = PartitionSpec(_AXIS), PartitionSpec()

# XLA stops at 256-bit vectors unless asked, and its lighter passes compile these loops as well.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}
# A loop of tiny steps gains from never offering work to XLA's threads.
_TINY_STEP_OPTIONS = _CPU_OPTIONS | {"xla_cpu_multi_thread_eigen": False}
# For a CPU whose memory cannot be read.
_ASSUMED_MEMORY = 2**40


def choose_mesh(mesh: Mesh | None, eager: bool) -> Mesh | None:
    """A flat mesh, or None for the default device."""
    if mesh is None:
        return (
            Mesh(jax.local_devices(), (_AXIS,)) if eager and jax.local_device_count() > 1 else None
        )
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    return Mesh(mesh.devices.ravel(), (_AXIS,))


def device_memory() -> int:
    """In bytes."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["bytes_limit"]
    return (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if hasattr(os, "sysconf")
        else _ASSUMED_MEMORY
    )


def thread_count(mesh: Mesh | None) -> int:
    """XLA runs a loop of small operations on one core, so each core gets chunks of its own.

    On an accelerator a second thread hides the host's work. A mesh needs its calls in one order.
    """
    if mesh is not None:
        return 1
    if not on_cpu():
        return 2
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_stage(
    fn: Callable[..., Any],
    mesh: Mesh | None,
    static: Any,
    eager: bool,
    donate: bool = False,
    tiny_steps: bool = False,
) -> Callable[..., Any]:
    """Jit `fn(*own, shared, static)`, with `own` and the result split along their first axis.

    Only an `eager`, so outermost, call may set compiler options.
    `donate` gives up the first argument.
    """

    def call(*arguments: Any) -> Any:
        def local(*arguments: Any) -> Any:
            return fn(*arguments, static)

        if mesh is None:
            return local(*arguments)
        specs = (SPLIT,) * (len(arguments) - 1) + (WHOLE,)
        return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=SPLIT, check_vma=False)(
            *arguments
        )

    for_cpu = _TINY_STEP_OPTIONS if tiny_steps else _CPU_OPTIONS
    options = for_cpu if eager and on_cpu() else None
    return jax.jit(call, donate_argnums=(0,) * donate, compiler_options=options)


stage = lru_cache(maxsize=256)(compile_stage)


@cache
def _replicate(mesh: Mesh) -> Callable[[Any], Any]:
    return jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, WHOLE))


def collect(tree: Any, mesh: Mesh | None) -> Any:
    """Bring concrete arrays that are split over a mesh to one local device, on every host."""
    if mesh is None:
        return tree
    if mesh.is_multi_process:
        return jax.tree.map(lambda x: x.addressable_data(0), _replicate(mesh)(tree))
    return jax.device_put(tree, np.ravel(mesh.devices)[0])


class ResultTooLarge(MemoryError, ValueError):
    """A request whose result the device cannot hold."""


def require_room(what: str, size: int, advice: str) -> None:
    room = device_memory()
    if size > 0.8 * room:
        raise ResultTooLarge(
            f"{what} would take {size / 2**30:,.1f} GiB, "
            f"but the device has {room / 2**30:,.1f} GiB. {advice}"
        )

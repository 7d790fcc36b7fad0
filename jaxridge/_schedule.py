"""Cut the draws into chunks that fit in memory."""

from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxridge._checks import require_count
from jaxridge._chunks import even_size
from jaxridge._devices import device_memory, thread_count
from jaxridge._host import on_cpu
from jaxridge._plan import Plan

# On a CPU: a batch stays in cache, and a chunk is short enough for Ctrl-C and small enough that
# the allocator reuses its arrays.
_CPU_BATCH_NUMBERS = 2**16
_CPU_CHUNK_NUMBERS = 2**19
_CPU_CHUNK_NANOSECONDS = 2e8
# cuSOLVER's batched eigh fails near 32,000 matrices.
_LARGEST_BATCH = 8192


def working_numbers(dtype: np.dtype) -> int:
    """How many numbers the working arrays of one batch may hold."""
    return min(device_memory() // (16 * dtype.itemsize), 2**24 if on_cpu() else 2**29)


class Schedule(NamedTuple):
    batch: int  # draws side by side on a device
    chunk: int  # draws in one call, on all devices together
    threads: int


def make_schedule(
    draws: int,
    plan: Plan,
    stored: int,
    lams: int,
    dtype: np.dtype,
    batch_size: int | None,
    mesh: Mesh | None,
    eager: bool,
) -> Schedule:
    """`stored` counts the numbers that one draw's data and results hold while its chunk runs."""
    devices, threads = 1 if mesh is None else mesh.size, thread_count(mesh) if eager else 1
    share = -(-max(draws, 1) // (devices * (threads if on_cpu() else 1)))
    if on_cpu():
        batch = _CPU_BATCH_NUMBERS // (plan.numbers() + stored)
        cost = plan.cost() * -(-lams // plan.lanes)
        most = min(_CPU_CHUNK_NUMBERS // stored, int(_CPU_CHUNK_NANOSECONDS / cost))
    else:
        batch = most = min(working_numbers(dtype) // (plan.numbers() + stored), _LARGEST_BATCH)
    batch = even_size(
        share, batch if batch_size is None else require_count("batch_size", batch_size)
    )
    batches = even_size(-(-share // batch), most // batch)
    return Schedule(batch, batch * batches * devices, threads)

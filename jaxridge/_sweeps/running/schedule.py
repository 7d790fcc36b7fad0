"""Cut the draws into chunks that fit in memory."""

from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxridge._core.checks import require_count
from jaxridge._core.host import on_cpu
from jaxridge._core.memory import device_memory
from jaxridge._linalg.chunks import even_size
from jaxridge._sweeps.kernels.plan import Plan
from jaxridge._sweeps.running.devices import thread_count

# On a CPU: a batch stays in cache, and a chunk is short enough for Ctrl-C and small enough that
# the allocator reuses its arrays.
_CPU_BATCH_NUMBERS = 2**18
_CPU_CHUNK_NUMBERS = 2**20
_CPU_CHUNK_NANOSECONDS = 2e8
_FEW_CHUNKS = 32
# In nanoseconds, as it takes about that long to start them and to join their chunks.
_WORTH_THREADS = 1e6
_ACCELERATOR_NUMBERS = 2**31 - 1
# cuSOLVER's batched eigh, which direct factorisations call, fails near 32,000 matrices.
_LARGEST_DIRECT_BATCH = 8192


def _accelerator_numbers(dtype: np.dtype) -> int:
    return min(device_memory() // (8 * dtype.itemsize), _ACCELERATOR_NUMBERS)


def evaluation_batch(plan: Plan, dtype: np.dtype) -> int:
    """How many draws' stored spectra to evaluate side by side."""
    room = _CPU_CHUNK_NUMBERS if on_cpu() else _accelerator_numbers(dtype)
    return max(1, room // (plan.spectra * plan.lams * sum(plan.widest()) * plan.targets))


class Schedule(NamedTuple):
    batch: int  # draws side by side on a device
    chunk: int  # draws in one call, on all devices together
    threads: int


def make_schedule(
    draws: int,
    plan: Plan,
    stored: int,
    dtype: np.dtype,
    batch_size: int | None,
    mesh: Mesh | None,
    eager: bool,
) -> Schedule:
    """`stored` counts the numbers that one draw's data and results hold while its chunk runs."""
    devices, threads = 1 if mesh is None else mesh.size, thread_count(mesh) if eager else 1
    if batch_size is None and plan.cost() * draws < _WORTH_THREADS:
        threads = 1
    share = -(-max(draws, 1) // (devices * (threads if on_cpu() else 1)))
    if on_cpu():
        batch = 1 if plan.direct or plan.wide else _CPU_BATCH_NUMBERS // plan.numbers()
        most = min(_CPU_CHUNK_NUMBERS // stored, int(_CPU_CHUNK_NANOSECONDS / plan.cost()))
        # A loop over batches takes time to compile, which only a long job repays.
        most = min(most, share // _FEW_CHUNKS) if eager else most
    else:
        most = _accelerator_numbers(dtype) // (plan.numbers() + stored)
        batch = most = min(most, _LARGEST_DIRECT_BATCH) if plan.direct or plan.wide else most
    batch = even_size(
        share, batch if batch_size is None else require_count("batch_size", batch_size)
    )
    batches = even_size(-(-share // batch), most // batch)
    return Schedule(batch, batch * batches * devices, threads)

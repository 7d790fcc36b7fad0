"""Cut the draws into chunks that fit in memory, and run them in order with a progress bar."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxridge._blas import one_thread
from jaxridge._checks import require_count
from jaxridge._chunks import even_size
from jaxridge._devices import device_memory, on_cpu, thread_count
from jaxridge._host import aligned_empty
from jaxridge._plan import Plan

T = TypeVar("T")

# On a CPU: a batch stays in cache, and a chunk is short enough for Ctrl-C and small enough that
# the allocator reuses its arrays.
_CPU_BATCH_NUMBERS = 2**16
_CPU_CHUNK_NUMBERS = 2**19
_CPU_CHUNK_NANOSECONDS = 2e8
# cuSOLVER's batched eigh fails near 32,000 matrices.
_LARGEST_BATCH = 8192


class ResultTooLarge(MemoryError, ValueError):
    """A request whose result the device cannot hold."""


def require_room(what: str, size: int, advice: str) -> None:
    room = device_memory()
    if size > 0.8 * room:
        raise ResultTooLarge(
            f"{what} would take {size / 2**30:,.1f} GiB, "
            f"but the device has {room / 2**30:,.1f} GiB. {advice}"
        )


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


def run_chunks(
    work: Callable[[int], T], draws: int, schedule: Schedule, progress: bool | None
) -> Iterator[tuple[int, int, T]]:
    """Yield each chunk's start, its count of real draws, and `work(start)`."""
    from tqdm.auto import tqdm  # slow to import, and idle under jit

    # These settings are per thread.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def in_thread(start: int) -> T:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(work(start))

    starts, pending = iter(range(0, draws, schedule.chunk)), deque[tuple[int, Future[T]]]()
    pool = ThreadPoolExecutor(schedule.threads)
    hidden = jax.process_index() > 0 or (None if progress is None else not progress)
    alone = one_thread() if schedule.threads > 1 and draws > schedule.chunk else nullcontext()
    bar = tqdm(
        total=draws, unit="draw", unit_scale=True, disable=hidden, delay=0 if progress else 1
    )
    try:
        with alone, bar:
            while True:
                while (
                    len(pending) <= schedule.threads and (start := next(starts, None)) is not None
                ):
                    pending.append((start, pool.submit(in_thread, start)))
                    if schedule.threads == 1:
                        # On a mesh, the consumer's calls must not interleave with the next chunk's.
                        break
                if not pending:
                    return
                start, future = pending.popleft()
                count, result = min(schedule.chunk, draws - start), future.result()
                bar.update(count)
                yield start, count, result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@partial(jax.jit, donate_argnums=0)
def _write(whole: Array, part: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, part, start, 0)


def join_chunks(chunks: Iterable[tuple[int, int, T]], draws: int) -> T:
    """Write what `run_chunks` yields into one result, so that no second copy is ever held."""
    wholes: list[Any] = []
    for start, count, chunk in chunks:
        parts, structure = jax.tree.flatten(chunk)
        if count == draws == len(parts[0]):
            return chunk
        wholes = wholes or [
            (aligned_empty if on_cpu() else jnp.empty)((draws, *x.shape[1:]), x.dtype)
            for x in parts
        ]
        for i, part in enumerate(parts):
            if on_cpu():
                wholes[i][start : start + count] = np.asarray(part)[:count]
            else:
                wholes[i] = _write(wholes[i], part[:count], np.int32(start))
    return jax.tree.unflatten(structure, jax.device_put(wholes, may_alias=True))

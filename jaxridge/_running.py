"""Run chunks of draws in order, on several threads and with a progress bar, and join them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._blas import one_thread
from jaxridge._host import aligned_empty, on_cpu
from jaxridge._schedule import Schedule

T = TypeVar("T")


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

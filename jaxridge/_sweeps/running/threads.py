"""Run chunks of draws in order, on several threads and with a progress bar, and join them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.host import aligned_empty, on_cpu
from jaxridge._core.types import PyTree


def in_threads[T](work: Callable[[int], T], starts: range, threads: int) -> Iterator[T]:
    """`map(work, starts)`, running ahead of the consumer. `work` may only run compiled code."""
    if threads == 1 or len(starts) == 1:
        yield from map(work, starts)
        return
    # These settings are per thread, and decide how arguments reach the device.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def in_thread(start: int) -> T:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(work(start))

    pending = deque[Future[T]]()
    pool = ThreadPoolExecutor(threads)
    try:
        for start in starts:
            pending.append(pool.submit(in_thread, start))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def with_progress[T](
    chunks: Iterable[tuple[int, int, T]], draws: int, progress: bool | None
) -> Iterator[tuple[int, int, T]]:
    """Each chunk is its start, its count of real draws, and its result."""
    from tqdm.auto import tqdm  # slow to import, and idle under jit

    hidden = jax.process_index() > 0 or (None if progress is None else not progress)
    delay = 0 if progress else 1
    with tqdm(total=draws, unit="draw", unit_scale=True, disable=hidden, delay=delay) as bar:
        for chunk in chunks:
            bar.update(chunk[1])
            yield chunk


@partial(jax.jit, donate_argnums=0)
def _write(whole: Array, part: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, part, start, 0)


def join_chunks[T](chunks: Iterable[tuple[int, int, T]], draws: int) -> T:
    """Write chunks into one result, so that no second copy is ever held."""
    wholes: list[PyTree] = []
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

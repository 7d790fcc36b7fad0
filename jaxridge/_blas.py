"""Hold LAPACK to one thread while XLA's threads, or ours, need the cores.

After each call its idle threads spin, which can triple the time of the work around it.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

# LAPACK starts no threads for smaller matrices, and gains from them on larger ones.
_SIZES_WORTH_HOLDING = range(64, 768)

# Re-entrant, since the garbage collector may close an abandoned sweep at any point.
_lock, _limit, _holders = threading.RLock(), ExitStack(), 0


@cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (loads the LAPACK that JAX calls, so that it is found)

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """The limit is the whole process's, so the last of overlapping holders lifts it."""
    global _holders
    with _lock:
        if _holders == 0:
            _limit.enter_context(_libraries().limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _limit.close()


def threads_for(shape: tuple[int, ...]) -> AbstractContextManager:
    """For an eager call that factors a design of this shape."""
    return one_thread() if min(shape, default=0) in _SIZES_WORTH_HOLDING else nullcontext()

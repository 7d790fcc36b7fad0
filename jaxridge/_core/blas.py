"""Hold LAPACK to one thread while XLA's threads, or ours, need the cores.

After each call its idle threads spin, which can triple the time of the work around it.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

from threadpoolctl import LibController, ThreadpoolController

# LAPACK starts no threads for smaller matrices, and gains from them on larger ones.
_SIZES_WORTH_HOLDING = range(64, 768)

# Re-entrant, since the garbage collector may close an abandoned sweep at any point.
_lock, _holders = threading.RLock(), 0
_usual: list[int] = []


@cache
def _libraries() -> list[LibController]:
    """Those that spin. The others take limits thread by thread, which would not reach XLA's."""
    import scipy.linalg  # noqa: F401  (loads the LAPACK that JAX calls, so that it is found)

    found = ThreadpoolController().select(internal_api="openblas").lib_controllers
    return [library for library in found if library.threading_layer == "pthreads"]


def _set_threads(library: LibController, count: int) -> None:
    library.set_num_threads(count)
    # From 3.8, threadpoolctl ignores every other thread until the one that set a limit lets go.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


@contextmanager
def one_thread() -> Iterator[None]:
    """The limit is the whole process's, so the last of overlapping holders lifts it."""
    global _holders, _usual
    with _lock:
        if _holders == 0:
            _usual = [library.num_threads for library in _libraries()]
            for library, count in zip(_libraries(), _usual, strict=True):
                if count > 1:
                    _set_threads(library, 1)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            for library, count in zip(_libraries(), _usual, strict=True):
                # A limit that someone else has set meanwhile stays.
                if _holders == 0 and count > 1 and library.num_threads == 1:
                    _set_threads(library, count)


def threads_for(shape: tuple[int, ...]) -> AbstractContextManager:
    """For an eager call that factors a design of this shape."""
    return one_thread() if min(shape, default=0) in _SIZES_WORTH_HOLDING else nullcontext()

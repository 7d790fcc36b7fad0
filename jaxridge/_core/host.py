"""Large host arrays that JAX's CPU back end can use without copying.

XLA's own large buffers come in small pages, and touching those costs several times the copy.
NumPy asks for huge pages, and JAX adopts a NumPy array whose data starts on a cache line.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

_ALIGNMENT = 64
_WORTH_ALIGNING = 2**22


def on_cpu() -> bool:
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) == "cpu"


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned(array: Any) -> Any:
    """A large NumPy array, copied if JAX would copy it more slowly. Anything else as it is."""
    if not isinstance(array, np.ndarray) or array.nbytes < _WORTH_ALIGNING:
        return array
    if array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy

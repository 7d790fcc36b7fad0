"""The names of what functions take."""

from typing import Any, TypeAlias

import jax
import numpy as np
import numpy.typing as npt

Shape: TypeAlias = tuple[int, ...]
# What users pass: a JAX, NumPy or pandas array, nested lists, or a number.
ArrayLike: TypeAlias = npt.ArrayLike | jax.Array
# An argument once it is read. Host data stays on the host until a compiled function takes it.
AnyArray: TypeAlias = jax.Array | np.ndarray
# Nested containers of arrays. No static type can say which.
PyTree: TypeAlias = Any


# The arguments of a compiled function, by name.
Inputs: TypeAlias = dict[str, PyTree]

"""The names of what functions take."""

from typing import Any

import jax
import numpy as np
import numpy.typing as npt

type Shape = tuple[int, ...]
# What users pass: a JAX, NumPy or pandas array, nested lists, or a number.
type ArrayLike = npt.ArrayLike | jax.Array
# An argument once it is read. Host data stays on the host until a compiled function takes it.
type AnyArray = jax.Array | np.ndarray
# Nested containers of arrays. No static type can say which.
type PyTree = Any


# The arguments of a compiled function, by name.
type Inputs = dict[str, PyTree]

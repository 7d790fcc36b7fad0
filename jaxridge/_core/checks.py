"""Turn what users pass into arrays, and refuse bad shapes and values."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxridge._core.types import AnyArray, ArrayLike, Inputs, PyTree, Shape

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
_NOT_NEGATIVE = frozenset({"lam", "lams", "weights", "noise_var", "var_y", "std", "factor_var"})
# Inputs that need some positive entry, and what it means if they have none.
_NOT_ALL_ZERO = {
    "weights": "weights are all zero, which leaves no rows",
    "Moments.count": "the Moments are empty: merge some rows into them before using them",
}


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def is_eager(tree: PyTree) -> bool:
    """Whether a result from `tree` is concrete. Inside jit, even one from constants is not."""
    return not is_traced((tree, jnp.add(0, 0)))


def as_array(name: str, value: Any) -> Any:
    """A real JAX or NumPy array. Host data stays on the host, in the precision it came in."""
    if not isinstance(value, jax.Array | np.ndarray):
        if hasattr(value, "toarray"):
            raise ValueError(f"{name} is sparse; pass a dense array, such as {name}.toarray()")
        if value is None:
            raise ValueError(f"{name} must be an array of numbers, not None")
        if isinstance(value, list | tuple) and is_traced(value):
            return jnp.asarray(value)
    try:
        if isinstance(value, np.ma.MaskedArray):
            value = np.ma.filled(value.astype(FLOAT64), np.nan)
        elif not isinstance(value, jax.Array):
            value = np.asarray(value)
        if value.dtype.kind in "OUS":
            value = value.astype(FLOAT64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if value.dtype.kind in "cmM":
        raise ValueError(f"{name} must hold real numbers, not {value.dtype}")
    return value


def working_dtype(*arrays: AnyArray) -> np.dtype:
    """float64 if JAX allows it and some array is float64 or integer; otherwise float32."""
    single = all(x.dtype.kind in "fV" and x.dtype.itemsize <= 4 for x in arrays)
    return FLOAT32 if single else np.dtype(jax.dtypes.canonicalize_dtype(FLOAT64))


def cast(name: str, value: object, dtype: np.dtype) -> Any:
    array = as_array(name, value)
    with np.errstate(over="ignore"):  # the test of values finds it, if it matters
        return array if array.dtype == dtype else array.astype(dtype)


def require_shape(name: str, shape: Shape, allowed: list[Shape], reason: str) -> None:
    if shape not in allowed:
        expected = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{name} has shape {shape}, but {reason}, so it must be {expected}")


def require_axes(name: str, shape: Shape, *layouts: str) -> None:
    """Each layout names its axes, as in "n, p"; none may be empty."""
    expected = " or ".join(f"({layout})" for layout in layouts)
    if len(shape) not in [len(layout.rstrip(",").split(",")) for layout in layouts]:
        raise ValueError(f"{name} has shape {shape}, but it must be {expected}")
    if 0 in shape:
        raise ValueError(f"{name} has shape {shape}: it is empty, and must be {expected}")


def require_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a concrete integer of at least {least}, not {value!r}")
    return int(value)


def _named_arrays(name: str, value: PyTree) -> Iterator[tuple[str, AnyArray]]:
    if hasattr(value, "checked_inputs"):
        for inner_name, inner in value.checked_inputs().items():
            yield from _named_arrays(inner_name or name, inner)
    else:
        yield from ((name, leaf) for leaf in jax.tree.leaves(value) if leaf.dtype.kind == "f")


def require_values(**inputs: PyTree) -> None:
    """Raise for the first bad value among the inputs that are concrete."""
    for name, array in (pair for item in inputs.items() for pair in _named_arrays(*item)):
        if isinstance(array, Tracer):
            continue
        values = np.asarray(array)
        if not np.isfinite(values).all():
            where = tuple(map(int, np.argwhere(~np.isfinite(values))[0]))
            place = f", first at index {where}" if where else ""
            raise ValueError(f"{name} is not finite: it holds NaN or infinity{place}")
        if name in _NOT_NEGATIVE and (values < 0).any():
            raise ValueError(f"{name} must not be negative, but it holds {values.min():g}")
        if name in _NOT_ALL_ZERO and not values.any():
            raise ValueError(_NOT_ALL_ZERO[name])


def read_parameters(**given: ArrayLike) -> Inputs:
    """A model's parameters as JAX arrays of one precision, which the first of them sets."""
    arrays = {name: as_array(name, value) for name, value in given.items()}
    dtype = working_dtype(next(iter(arrays.values())))
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    require_values(**arrays)
    return {name: jnp.asarray(array) for name, array in arrays.items()}


def values_are_good(**inputs: PyTree) -> Array:
    """The traced form of `require_values`."""
    good = jnp.asarray(True)
    for name, array in (pair for item in inputs.items() for pair in _named_arrays(*item)):
        good &= (0 * array).sum() == 0  # much faster than testing each entry
        if name in _NOT_NEGATIVE:
            good &= (array >= 0).all()
        if name in _NOT_ALL_ZERO:
            good &= (array > 0).any()
    return good


def poison[T](tree: T, good: Array) -> T:
    """NaN, or False, unless `good`. A product, since `where` would leave a zero gradient."""

    def spoil(x: Array) -> Array:
        return x & good if x.dtype == bool else x * jnp.where(good, 1, jnp.nan).astype(x.dtype)

    return jax.tree.map(spoil, tree)

"""Read the arguments that public functions share."""

import numpy as np
from jax import Array

from jaxridge._core.checks import (
    as_array,
    cast,
    is_traced,
    require_axes,
    require_shape,
    working_dtype,
)
from jaxridge._core.types import AnyArray, ArrayLike, Shape
from jaxridge._data.penalty import read_penalty
from jaxridge._data.problem import Problem
from jaxridge._data.rows import to_rows


class _Unset(str):
    """Reads as its text, but can be told from the same word passed by a caller."""


FIT: str = _Unset("fit")


def read_intercept(intercept: object) -> str:
    if not isinstance(intercept, str) or intercept not in ("fit", "drop", "none"):
        raise ValueError(f'intercept must be "fit", "drop" or "none", not {intercept!r}')
    return "fit" if intercept is FIT else intercept


def read_weights(weights: ArrayLike | None, x_shape: Shape, dtype: np.dtype) -> Array | None:
    if weights is None:
        return None
    weights = cast("weights", weights, dtype)
    require_shape("weights", weights.shape, [x_shape[-2:-1]], f"X has shape {x_shape}")
    return weights


def read_problem(
    X: ArrayLike,
    intercept: str,
    weights: ArrayLike | None,
    tikhonov: ArrayLike | None,
    *data: AnyArray,
    is_kernel: bool = False,
) -> Problem:
    """`data` are further arrays that have a say in the precision."""
    X = as_array("X", X)
    require_axes("X", X.shape, "n, p")
    intercept, dtype = read_intercept(intercept), working_dtype(X, *data)
    weights = read_weights(weights, X.shape, dtype)
    rows = to_rows(X, dtype, intercept != "none" and not is_kernel, weights)
    return Problem(rows, weights, read_penalty(tikhonov, X.shape, dtype), intercept, is_kernel)


def require_targets(name: str, shape: Shape, x_shape: Shape) -> None:
    """Targets have one entry, or one row of q entries, for each row of X."""
    rows = x_shape[:-1]
    if shape[: len(rows)] != rows or len(shape) > len(rows) + 1 or 0 in shape:
        with_targets = f"({', '.join(map(str, rows))}, q)"
        raise ValueError(
            f"{name} has shape {shape}, but X has shape {x_shape}, "
            f"so it must be {rows} or {with_targets}"
        )


def read_lam(lam: ArrayLike, dtype: np.dtype, targets: Shape | None = None) -> Array:
    """`targets` is the shape that ends `lam` when there is one value per target."""
    lam = cast("lam", lam, dtype)
    if lam.size == 0:
        raise ValueError(f"lam has shape {lam.shape}: it is empty")
    if targets == ():
        raise ValueError(
            f"per_target=True needs y of shape (n, q) to align lam of shape {lam.shape} with, "
            "but y has shape (n,)"
        )
    if targets is not None and lam.shape[-1:] != targets:
        raise ValueError(
            f"lam has shape {lam.shape}, but with per_target=True its last axis must match "
            f"the targets' shape {targets}"
        )
    return lam


def flat_grid(lam: Array, per_target: bool = False) -> tuple[Array, Shape]:
    """λ as `(L, 1, 1)`, or `(L, 1, q)` per target, and the shape that L stands for."""
    grid = lam.shape[:-1] if per_target else lam.shape
    return lam.reshape(-1, 1, lam.shape[-1] if per_target else 1), grid


def read_sizes(name: str, given: ArrayLike, most: float, of: str) -> tuple[int, ...]:
    """`ps` or `ns`, which may reach the `most` that there are `of` something."""
    listed: object = given if hasattr(given, "shape") or not np.iterable(given) else list(given)
    if is_traced(listed):
        raise ValueError(
            f"{name} must be concrete, since they fix shapes: close over them under jit"
        )
    sizes = np.asarray(listed)
    require_axes(name, sizes.shape, f"number of {name[0]},")
    if sizes.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers, not {sizes.dtype}")
    if sizes.min() < 1 or sizes.max() > most:
        allowed = f"lie between 1 and the {most} {of}" if of else "be at least 1"
        raise ValueError(f"{name} must {allowed}, but they run from {sizes.min()} to {sizes.max()}")
    return tuple(sizes.tolist())


def read_ps(ps: ArrayLike, columns: int) -> tuple[int, ...]:
    return read_sizes("ps", ps, columns, "columns of X")


def read_noise(noise_var: ArrayLike, name: str, y_shape: Shape, dtype: np.dtype) -> Array:
    noise = cast("noise_var", noise_var, dtype)
    require_shape(
        "noise_var", noise.shape, [(), y_shape[1:], y_shape], f"{name} has shape {y_shape}"
    )
    return noise

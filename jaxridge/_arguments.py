"""Read the arguments that public functions share."""

from typing import Any

import numpy as np
from jax import Array

from jaxridge._centring import to_table
from jaxridge._checks import (
    Shape,
    as_array,
    cast,
    is_traced,
    require_axes,
    require_shape,
    working_dtype,
)
from jaxridge._problem import Problem


class _Unset(str):
    """Reads as its text, but can be told from the same word passed by a caller."""


FIT: str = _Unset("fit")


def read_intercept(intercept: Any) -> str:
    if not isinstance(intercept, str) or intercept not in ("fit", "drop", "none"):
        raise ValueError(f'intercept must be "fit", "drop" or "none", not {intercept!r}')
    return "fit" if intercept is FIT else intercept


def read_weights(weights: Any, x_shape: Shape, dtype: np.dtype) -> Any:
    if weights is None:
        return None
    weights = cast("weights", weights, dtype)
    require_shape("weights", weights.shape, [x_shape[-2:-1]], f"X has shape {x_shape}")
    return weights


def read_tikhonov(tikhonov: Any, x_shape: Shape, dtype: np.dtype) -> tuple[Any, bool]:
    """Γ, and `Problem.all_penalised` for it."""
    if tikhonov is None:
        return None, True
    p = x_shape[-1]
    gamma = as_array("tikhonov", tikhonov)
    if gamma.ndim not in (1, 2) or gamma.shape[-1] != p or gamma.size == 0:
        raise ValueError(
            f"tikhonov has shape {gamma.shape}, but X has shape {x_shape}, "
            f"so it must be a diagonal ({p},) or a matrix (k, {p})"
        )
    known = gamma.ndim == 1 and not is_traced(gamma)
    all_penalised = known and bool((np.abs(np.asarray(gamma)) >= np.finfo(dtype).tiny).all())
    return cast("tikhonov", gamma, dtype), all_penalised


def read_problem(X: Any, intercept: str, weights: Any, tikhonov: Any, *data: Any) -> Problem:
    """`data` are further arrays that have a say in the precision."""
    X = as_array("X", X)
    require_axes("X", X.shape, "n, p")
    intercept, dtype = read_intercept(intercept), working_dtype(X, *data)
    weights = read_weights(weights, X.shape, dtype)
    gamma, all_penalised = read_tikhonov(tikhonov, X.shape, dtype)
    table = to_table(X, dtype, intercept != "none", weights)
    return Problem(table, weights, gamma, intercept, all_penalised)


def require_targets(name: str, shape: Shape, x_shape: Shape) -> None:
    """Targets have one entry, or one row of q entries, for each row of X."""
    rows = x_shape[:-1]
    if shape[: len(rows)] != rows or len(shape) > len(rows) + 1 or 0 in shape:
        with_targets = f"({', '.join(map(str, rows))}, q)"
        raise ValueError(
            f"{name} has shape {shape}, but X has shape {x_shape}, "
            f"so it must be {rows} or {with_targets}"
        )


def read_lam(lam: Any, dtype: np.dtype, targets: Shape | None = None) -> Any:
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


def read_ps(ps: Any, columns: int) -> tuple[int, ...]:
    ps = ps if hasattr(ps, "shape") or not np.iterable(ps) else list(ps)
    if is_traced(ps):
        raise ValueError("ps must be concrete, since they fix shapes: close over them under jit")
    sizes = np.asarray(ps)
    require_axes("ps", sizes.shape, "number of p,")
    if sizes.dtype.kind not in "iu":
        raise ValueError(f"ps must be integers, not {sizes.dtype}")
    if sizes.min() < 1 or sizes.max() > columns:
        raise ValueError(
            f"ps must lie between 1 and the {columns} columns of X, "
            f"but they run from {sizes.min()} to {sizes.max()}"
        )
    return tuple(sizes.tolist())


def read_noise(noise_var: Any, name: str, y_shape: Shape, dtype: np.dtype) -> Any:
    noise = cast("noise_var", noise_var, dtype)
    require_shape(
        "noise_var", noise.shape, [(), y_shape[1:], y_shape], f"{name} has shape {y_shape}"
    )
    return noise

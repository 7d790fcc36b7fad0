"""Full-precision products, and solver calls that are safe to batch on every platform."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.scipy.linalg import cho_solve

# Rounding on repeated values, such as those of dummy variables, adds up along a sum until a null
# direction passes for data. So long sums are cut into runs of about these lengths.
_QR_BLOCK_ROWS = 128
_FLOAT32_RUN = 2048

# A GPU's default float32 product keeps about three digits.
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def matmul(A: Any, B: Any) -> Array:
    if A.ndim == B.ndim == 2 and A.dtype == jnp.float32 and len(B) >= 4 * _FLOAT32_RUN:
        runs = A.shape[1] // max(_FLOAT32_RUN, 4 * min(len(A), B.shape[1]))
        if runs > 1:
            size = -(-len(B) // runs)
            A, B = (pad_to(x, runs * size).reshape(runs, size, x.shape[1]) for x in (A.T, B))
            return einsum("rsi,rsj->rij", A, B).sum(0)
    return jnp.matmul(A, B, precision=lax.Precision.HIGHEST)


def epsilon(x: Any) -> float:
    return float(jnp.finfo(x.dtype).eps)


def weigh(weights: Array | None, rows: Array) -> Array:
    """Multiply each row by its weight; None stands for all ones."""
    return rows if weights is None else jnp.expand_dims(weights, range(1, rows.ndim)) * rows


def sqrt_or_none(weights: Array | None) -> Array | None:
    return None if weights is None else jnp.sqrt(weights)


def pad_to(x: Array, *shape: int) -> Array:
    """Append zeros until the leading axes have at least the given sizes."""
    sizes = shape + x.shape[len(shape) :]
    return jnp.pad(x, [(0, max(size - have, 0)) for size, have in zip(sizes, x.shape, strict=True)])


def _solver(call: Callable[..., Any]) -> Callable[..., Any]:
    """Cut derivatives off a solver call, and on a CPU run a batch of them one by one.

    jax 0.10 deadlocks when as many batched LAPACK calls run at once as there are cores, which
    any user's vmap could cause. Later versions loop over the batch anyway.
    """
    looped = sequential_vmap(call)
    return jax.jit(
        lambda *args: lax.platform_dependent(*lax.stop_gradient(args), cpu=looped, default=call)
    )


def _finite(A: Array) -> Array:
    """Iterative solvers may spin on NaN; the caller poisons the result by another path."""
    return jnp.where(jnp.isfinite(A), A, 0)


def _divide_upper(U: Array, B: Array) -> Array:
    return lax.linalg.triangular_solve(U, B, left_side=False, lower=False)


def _cholesky(A: Array) -> Array:
    # A is symmetric, and its transpose is already laid out as LAPACK wants it.
    return lax.linalg.cholesky(A.T, symmetrize_input=False).T


def _cholesky_and_inverse(A: Array) -> tuple[Array, Array]:
    upper = _cholesky(A)
    return upper, _divide_upper(upper, jnp.eye(len(A), dtype=A.dtype))


eigh = _solver(lambda A: tuple(jnp.linalg.eigh(_finite(A), symmetrize_input=False)))
svd = _solver(lambda A: tuple(jnp.linalg.svd(_finite(A), full_matrices=False)))
svd_by_qr_iteration = _solver(
    lambda A: tuple(
        lax.linalg.svd(_finite(A), full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR)
    )
)
_qr = _solver(lambda A: tuple(jnp.linalg.qr(A)))
_qr_triangle = _solver(lambda A: jnp.triu(jnp.linalg.qr(A, mode="raw")[0].T[: min(A.shape)]))
qr_reflectors = _solver(lambda A: tuple(jnp.linalg.qr(A, mode="raw")))
divide_upper = _solver(_divide_upper)  # (U, B) -> B U⁻¹
cholesky = _solver(_cholesky)  # A = UᵀU -> U
cholesky_solve = _solver(lambda U, B: cho_solve((U.T, True), B))
cholesky_and_inverse = _solver(_cholesky_and_inverse)  # A = UᵀU -> (U, U⁻¹)


def _row_blocks(A: Array) -> Array | None:
    """A tall A in short blocks, or None."""
    size = max(_QR_BLOCK_ROWS, 3 * A.shape[1])
    count = len(A) // size
    if count < 2:
        return None
    size = -(-len(A) // count)
    return pad_to(A, count * size).reshape(count, size, -1)


def qr_triangle(A: Array) -> Array:
    blocks = _row_blocks(A)
    return (
        _qr_triangle(A)
        if blocks is None
        else qr_triangle(lax.collapse(jax.vmap(_qr_triangle)(blocks), 0, 2))
    )


def qr(A: Array) -> tuple[Array, Array]:
    blocks = _row_blocks(A)
    if blocks is None:
        return _qr(A)
    within, triangles = jax.vmap(_qr)(blocks)
    between, R = qr(lax.collapse(triangles, 0, 2))
    return lax.collapse(matmul(within, between.reshape(triangles.shape)), 0, 2)[: len(A)], R


@custom_vmap
def any_in_batch(flag: Array) -> Array:
    """`flag`, or under vmap whether it is set anywhere, so that `lax.cond` stays a branch."""
    return flag


@any_in_batch.def_vmap
def _any_over_batch(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_in_batch(jnp.any(flag)), False


def tied_to(data: Any, tree: Any) -> Any:
    """`tree`, marked as differing between devices wherever `data` does.

    Inside `shard_map`, a loop's start or a branch's constant must have the type of its results.
    """
    leaves = [jnp.zeros_like(x, shape=(), dtype=bool) for x in jax.tree.leaves(data)]
    flag = reduce(jnp.logical_or, leaves)
    return jax.tree.map(lambda x: jnp.where(flag, x, x), tree)


def fall_back(needed: Array, careful: Callable[[], Any], fast: Callable[[], Any]) -> Any:
    """Run `careful` if any problem of a batch needs it, and otherwise only `fast`."""
    branches = (lambda branch=branch: tied_to(needed, branch()) for branch in (careful, fast))
    return lax.cond(any_in_batch(needed), *branches)

"""Solver calls without derivatives, in the forms that each platform batches."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxridge._core.branching import any_in_batch
from jaxridge._core.types import PyTree
from jaxridge._linalg.arrays import epsilon, pad_to
from jaxridge._linalg.products import matmul

# A long QR is cut into blocks for the reason that `matmul` cuts long sums. A GPU factors a batch
# of blocks at once up to this many rows, and one by one beyond.
_QR_BLOCK_ROWS = 128
_LEAST_STEPS_TO_UNDERFLOW = 16


def _solver(
    call: Callable[..., PyTree], cpu_call: Callable[..., PyTree] | None = None
) -> Callable[..., PyTree]:
    """Cut derivatives off a solver call."""
    chosen = partial(lax.platform_dependent, cpu=cpu_call, default=call) if cpu_call else call
    return jax.jit(lambda *args: chosen(*lax.stop_gradient(args)))


def _finite(A: Array) -> Array:
    """Iterative solvers may spin on NaN; the caller poisons the result by another path."""
    return jnp.where(jnp.isfinite(A), A, 0)


def _qr_solver(call: Callable[[Array], PyTree]) -> Callable[..., PyTree]:
    """`call` gives the triangle last.

    Among exactly repeated rows, what is left of each column shrinks by a rounding at every step
    until it is subnormal. XLA's threads read that as zero, and LAPACK then divides by it. So such
    a call is made again, with the entries moved apart in their last bit.
    """

    def on_a_cpu(A: Array) -> PyTree:
        found = call(A)
        if A.dtype == jnp.float32 or min(A.shape) < _LEAST_STEPS_TO_UNDERFLOW:
            return found

        failed = jnp.isnan(jax.tree.leaves(found)[-1][-1, -1])

        def again() -> PyTree:
            places = jnp.arange(A.size, dtype=A.dtype).reshape(A.shape)
            apart = A + 2 * epsilon(A) * (places * 0.618 % 1 * places % 1) * A
            return call(jnp.where(failed, apart, A))

        return lax.cond(any_in_batch(failed), again, lambda: found)

    return _solver(call, on_a_cpu)


def _divide_upper(U: Array, B: Array) -> Array:
    return lax.linalg.triangular_solve(U, B, left_side=False, lower=False)


def _cholesky(A: Array) -> Array:
    # A is symmetric, and its transpose is already laid out as LAPACK wants it.
    return lax.linalg.cholesky(A.T, symmetrize_input=False).T


def _cholesky_and_inverse(A: Array) -> tuple[Array, Array]:
    upper = _cholesky(A)
    return upper, _divide_upper(upper, jnp.eye(len(A), dtype=A.dtype))


def _svd(A: Array, algorithm: lax.linalg.SvdAlgorithm | None = None) -> tuple[Array, ...]:
    return tuple(lax.linalg.svd(_finite(A), full_matrices=False, algorithm=algorithm))


eigh = _solver(lambda A: tuple(jnp.linalg.eigh(_finite(A), symmetrize_input=False)))
svd = _solver(_svd)
# Accurate in the small values too, if large columns come first. So is a GPU's default, Jacobi's
# method; the QR iteration would not be batched there, and a TPU lacks it.
graded_svd = _solver(_svd, partial(_svd, algorithm=lax.linalg.SvdAlgorithm.QR))
_qr = _qr_solver(lambda A: tuple(jnp.linalg.qr(A)))
_qr_triangle = _qr_solver(lambda A: jnp.triu(jnp.linalg.qr(A, mode="raw")[0].T[: min(A.shape)]))
qr_reflectors = _solver(lambda A: tuple(jnp.linalg.qr(A, mode="raw")))
tridiagonal = _solver(lambda A: tuple(lax.linalg.tridiagonal(_finite(A).T)))
_reflected = [_solver(partial(lax.linalg.ormqr, transpose=flag)) for flag in (False, True)]
divide_upper = _solver(_divide_upper)  # (U, B) -> B U⁻¹
cholesky = _solver(_cholesky)  # A = UᵀU -> U
cholesky_solve = _solver(lambda U, B: cho_solve((U.T, True), B))
cholesky_and_inverse = _solver(_cholesky_and_inverse)  # A = UᵀU -> (U, U⁻¹)


def _row_blocks(A: Array, batched: bool) -> Array | None:
    """A tall A in short blocks, or None. If they are to be `batched`, short enough for that."""
    n, p = A.shape
    if batched and 2 * p <= _QR_BLOCK_ROWS:
        count = -(-n // _QR_BLOCK_ROWS)
    else:
        count = n // (max(_QR_BLOCK_ROWS, 3 * p) * (1 if batched or A.dtype == jnp.float32 else 4))
    if count < 2:
        return None
    size = -(-n // count)
    return pad_to(A, count * size).reshape(count, size, p)


def _triangle_by_blocks(A: Array, batched: bool) -> Array:
    blocks = _row_blocks(A, batched)
    if blocks is None:
        return _qr_triangle(A)
    return _triangle_by_blocks(lax.collapse(jax.vmap(_qr_triangle)(blocks), 0, 2), batched)


def _qr_by_blocks(A: Array, batched: bool) -> tuple[Array, Array]:
    blocks = _row_blocks(A, batched)
    if blocks is None:
        return _qr(A)
    within, triangles = jax.vmap(_qr)(blocks)
    between, R = _qr_by_blocks(lax.collapse(triangles, 0, 2), batched)
    return lax.collapse(matmul(within, between.reshape(triangles.shape)), 0, 2)[: len(A)], R


def _by_blocks(factor: Callable[[Array, bool], PyTree], A: Array) -> PyTree:
    if len(A) <= _QR_BLOCK_ROWS or 2 * A.shape[1] > _QR_BLOCK_ROWS:
        return factor(A, False)
    return lax.platform_dependent(
        lax.stop_gradient(A), cpu=lambda A: factor(A, False), default=lambda A: factor(A, True)
    )


def qr_triangle(A: Array) -> Array:
    return _by_blocks(_triangle_by_blocks, A)


def qr(A: Array) -> tuple[Array, Array]:
    return _by_blocks(_qr_by_blocks, A)


def tridiagonal_rotation(packed: Array, scales: Array, B: Array, transposed: bool) -> Array:
    """Q B or Qᵀ B for the Q of `tridiagonal`, which leaves the first row alone."""
    rest = _reflected[transposed](packed[1:, :-1], scales, B[1:])
    return jnp.concatenate([B[:1], rest])

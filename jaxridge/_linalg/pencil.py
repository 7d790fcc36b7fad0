"""The inverse of a pencil `gram + a·penalty` that is diagonal in value but not in derivative.

Values cost no more than the diagonal; the rules below follow from dR = −R dM R, and are
written with `solve` so that they can be differentiated again.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import varying_alike
from jaxridge._linalg.autodiff import derivative_only, graft
from jaxridge._linalg.chunks import map_penalties
from jaxridge._linalg.products import apply, einsum, matmul


class Pencil(NamedTuple):
    """R = (gram + a·penalty)⁻¹ for L penalties, or for L × q when each target has its own."""

    gram: Array  # (k, k)
    penalty: Array  # (k, k)
    a: Array  # (L, 1, 1) or (L, 1, q)
    diagonal: Array  # (L, k, 1) or (L, k, q): the value of R, frozen

    def solve(self, B: Array, transposed: bool = False) -> Array:
        """R B, or Rᵀ B, as `(L, k, c)` for B of shape `(k, c)` or `(L, k, c)`."""
        spec = "ji,ljc->lic" if transposed else "ij,ljc->lic"
        B = jnp.broadcast_to(B, (len(self.a), *B.shape[-2:]))
        (gram, penalty, a, diagonal), B = varying_alike((self, B))

        def matvec(x: Array) -> Array:
            return einsum(spec, gram, x) + a * einsum(spec, penalty, x)

        def scale(_: object, b: Array) -> Array:
            return diagonal * b

        return lax.custom_linear_solve(matvec, B, scale, scale)

    def dense(self) -> Array:
        return self.solve(jnp.eye(len(self.gram), dtype=self.gram.dtype))

    def after(self, B: Array, transposed: bool = False) -> Array:
        """B R, or B Rᵀ."""
        return self.solve(B.mT, not transposed).mT

    def between(self, left: Array, B: Array) -> Array:
        """left R B as `(L, n, c)`. R goes with the smaller side, if all columns share it."""
        if self.a.shape[2] > 1 or B.shape[1] <= len(left):
            return apply(left, self.solve(B))
        product = matmul(lax.collapse(self.after(left), 0, 2), B)
        return product.reshape(len(self.a), len(left), -1)

    def sandwich(self, A: Array) -> Array:
        """R A Rᵀ."""
        return self.after(self.solve(A), transposed=True)

    def for_each(self, fn: Callable[..., Array], *args: Array) -> Array:
        """`fn(pencil, *args)`, `(L,)` or `(L, n)`, also for λ by target: `(L, 1 or n, Q)`."""
        count, _, columns = self.a.shape
        diagonal = self.diagonal.mT.reshape(-1, len(self.gram), 1)
        plain = self._replace(a=self.a.reshape(-1, 1, 1), diagonal=diagonal)
        return fn(plain, *args).reshape(count, columns, -1).mT


def _in_chunks(fn: Callable[[Pencil], Array], pencil: Pencil) -> Array:
    """For an `fn` whose derivatives need a k×k matrix for each penalty."""

    def chunk(penalties: tuple[Array, Array]) -> Array:
        return fn(pencil._replace(a=penalties[0], diagonal=penalties[1]))

    return map_penalties(chunk, (pencil.a, pencil.diagonal), 1, pencil.gram.size)


def _trace_with_change(N: Array, pencil: Pencil, change: Pencil) -> Array:
    """tr(N dM) for each penalty."""
    a, da = pencil.a[:, 0, 0], change.a[:, 0, 0]
    return (
        einsum("lij,ji->l", N, change.gram)
        + a * einsum("lij,ji->l", N, change.penalty)
        + da * einsum("lij,ji->l", N, pencil.penalty)
    )


def trace(pencil: Pencil, C: Array) -> Array:
    """tr(R C), `(L,)`."""
    return _in_chunks(lambda pencil: _trace(pencil, C), pencil)


@jax.custom_jvp
def _trace(pencil: Pencil, C: Array) -> Array:
    value = matmul(pencil.diagonal[..., 0], jnp.diagonal(C))
    return graft(value, jnp.trace(pencil.solve(C), axis1=1, axis2=2))


@_trace.defjvp
def _trace_jvp(
    primals: tuple[Pencil, Array], tangents: tuple[Pencil, Array]
) -> tuple[Array, Array]:
    (pencil, C), (change, dC) = primals, tangents
    moved = _trace_with_change(pencil.after(pencil.solve(C)), pencil, change)
    return _trace(pencil, C), einsum("lij,ji->l", pencil.dense(), dC) - moved


def trace_of_sandwich(pencil: Pencil, A: Array, B: Array, a_is_diagonal: bool) -> Array:
    """tr(R A Rᵀ B) for symmetric A and B, `(L,)`. A diagonal A saves a factor k throughout."""

    @jax.custom_jvp
    def value(pencil: Pencil, A: Array, B: Array) -> Array:
        r = pencil.diagonal[..., 0]
        if a_is_diagonal:
            quick = matmul(r * r, jnp.diagonal(A) * jnp.diagonal(B))
        else:
            quick = (matmul(r, A * B) * r).sum(1)
        return graft(quick, einsum("lij,ij->l", pencil.sandwich(A), B))

    @value.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        (pencil, A, B), (change, dA, dB) = primals, tangents
        RtBR = pencil.after(pencil.solve(B, transposed=True))
        product = apply(A, RtBR)
        if a_is_diagonal:
            product = graft(jnp.diagonal(A)[None, :, None] * RtBR, product)
        moved = _trace_with_change(pencil.solve(product), pencil, change)
        direct = einsum("lij,ij->l", RtBR, dA) + einsum("lij,ij->l", pencil.sandwich(A), dB)
        return value(pencil, A, B), direct - 2 * moved

    return _in_chunks(lambda pencil: value(pencil, A, B), pencil)


def logdet_change(pencil: Pencil) -> Array:
    """Zero, `(L,)`, with the derivatives of the log determinant of the pencil's non-zero part."""
    diagonal = jnp.where(jnp.isinf(pencil.diagonal), 0, pencil.diagonal)
    return _in_chunks(_logdet_change, pencil._replace(diagonal=diagonal))


@jax.custom_jvp
def _logdet_change(pencil: Pencil) -> Array:
    entries = jnp.diagonal(pencil.gram)[None] + pencil.a[:, 0] * jnp.diagonal(pencil.penalty)[None]
    return derivative_only((pencil.diagonal[..., 0] * entries).sum(1))


@_logdet_change.defjvp
def _logdet_jvp(primals: tuple[Pencil], tangents: tuple[Pencil]) -> tuple[Array, Array]:
    return _logdet_change(*primals), _trace_with_change(primals[0].dense(), *primals, *tangents)


def diagonal_of(pencil: Pencil, left: Array, right: Array) -> Array:
    """diag(left R rightᵀ), `(L, n)`, one penalty at a time so that derivatives stay n×k."""

    @jax.checkpoint
    def one(penalty: tuple[Array, Array]) -> Array:
        single = pencil._replace(a=penalty[0][None], diagonal=penalty[1][None])
        return (left.T * single.solve(right.T)[0]).sum(0)

    value = einsum("lk,nk->ln", pencil.diagonal[..., 0], left * right)
    return graft(value, lax.map(one, (pencil.a, pencil.diagonal)))

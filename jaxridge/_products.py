"""Large matrix products, laid out the way that XLA runs fastest."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._chunks import even_size
from jaxridge._linalg import matmul, tied_to

# XLA has no symmetric product. Panels this wide skip most of one triangle at full speed.
_PANEL = 160
_MOST_PANELS = 4
# On a CPU, rows are taken about this many numbers at a time, which stay in cache.
_BLOCK_NUMBERS = 2**19
_LEAST_BLOCK_ROWS = 1024


def _panels(B: Array) -> list[Array]:
    """The rows of B Bᵀ, each panel from its diagonal on."""
    count = max(1, min(_MOST_PANELS, len(B) // _PANEL))
    edges = [len(B) * i // count for i in range(count + 1)]
    return [matmul(B[start:stop], B[start:].T) for start, stop in pairwise(edges)]


def _mirrored(panels: list[Array]) -> Array:
    if len(panels) == 1:
        return panels[0]
    size = panels[0].shape[1]
    # Written in place: as one fused expression this takes XLA minutes to compile.
    whole = jnp.zeros((size, size), panels[0].dtype)
    for panel in panels:
        start = size - panel.shape[1]
        for part in (panel.T, panel):
            whole = lax.dynamic_update_slice(whole, part, (start, start))
    return whole


def gram(A: Array) -> Array:
    """AᵀA."""
    if A.shape[1] >= len(A):
        return _mirrored(_panels(A.T))
    return cross_products(lambda A: (A, A[:, :0]), A)[0]


@jax.custom_jvp
def outer(A: Array) -> Array:
    """A Aᵀ."""
    return _mirrored(_panels(A))


@outer.defjvp
def _outer_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = matmul(tangents[0], primals[0].T)
    return outer(*primals), half + half.T


def cross_products(prepare: Callable[[Any], tuple[Array, Array]], rows: Any) -> tuple[Array, Array]:
    """XᵀX and Xᵀy for `X, y = prepare(rows)`, which acts row by row and is never stored whole."""
    n, p = jax.tree.leaves(rows)[0].shape
    size = even_size(
        n, max(_BLOCK_NUMBERS // p, _LEAST_BLOCK_ROWS) if jax.default_backend() == "cpu" else n
    )

    def products(X: Array, y: Array) -> tuple[list[Array], Array]:
        return _panels(X.T), matmul(y.T, X).T

    def add_block(i: Array, sums: Any) -> Any:
        # The last block is moved back to fit, over rows that are counted already.
        start = jnp.minimum(i * size, n - size)
        X, y = prepare(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows))
        fresh = (start + jnp.arange(size, dtype=start.dtype) >= i * size)[:, None]
        return jax.tree.map(jnp.add, sums, products(jnp.where(fresh, X, 0), y))

    if size == n:
        panels, moment = products(*prepare(rows))
    else:
        zeros = jax.tree.map(
            jnp.zeros_like, jax.eval_shape(lambda rows: products(*prepare(rows)), rows)
        )
        panels, moment = lax.fori_loop(0, -(-n // size), add_block, tied_to(rows, zeros))
    return _mirrored(panels), moment


def apply(matrix: Array, x: Array) -> Array:
    """`matrix`, `(n, k)`, times each of `(L, k, q)`, as one product."""
    count, k, q = x.shape
    if q == 1:
        return matmul(x[..., 0], matrix.T)[..., None]
    return matmul(matrix, x.swapaxes(0, 1).reshape(k, -1)).reshape(-1, count, q).swapaxes(0, 1)

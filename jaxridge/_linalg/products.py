"""Full-precision matrix products, laid out the way that XLA runs fastest."""

from functools import partial
from itertools import combinations_with_replacement, pairwise

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.types import AnyArray
from jaxridge._linalg.arrays import pad_to

# XLA has no symmetric product. Panels this wide skip most of one triangle at full speed.
_PANEL = 96
_MOST_PANELS = 4
# Below this many multiply-adds, panels save less than they take to compile.
_LEAST_WORK_FOR_PANELS = 3e7


# Rounding on repeated values, such as those of dummy variables, adds up along a sum until a null
# direction passes for data. So long sums are cut into runs of about this length.
_FLOAT32_RUN = 2048

# A GPU's default float32 product keeps about three digits.
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def matmul(A: AnyArray, B: AnyArray) -> Array:
    if A.ndim == B.ndim == 2 and A.dtype == jnp.float32 and len(B) >= 4 * _FLOAT32_RUN:
        runs = A.shape[1] // max(_FLOAT32_RUN, 4 * min(len(A), B.shape[1]))
        if runs > 1:
            size = -(-len(B) // runs)
            A, B = (pad_to(x, runs * size).reshape(runs, size, x.shape[1]) for x in (A.T, B))
            return einsum("rsi,rsj->rij", A, B).sum(0)
    return jnp.matmul(A, B, precision=lax.Precision.HIGHEST)


def panel_spans(size: int, length: int) -> list[slice]:
    """How to cut the `size` vectors, each of this `length`, whose inner products are wanted."""
    count = min(_MOST_PANELS, max(1, int((size / _PANEL) ** 0.6 + 0.5)))
    if size * size * length < _LEAST_WORK_FOR_PANELS:
        count = 1
    edges = [(size * i // count + 8) // 16 * 16 for i in range(count)]
    return [slice(*span) for span in pairwise([*edges, size])]


def upper_tiles(panels: list[Array]) -> list[Array]:
    """The tiles of B Bᵀ on and above the diagonal, for the B that these panels stack into."""
    return [matmul(A, B.T) for A, B in combinations_with_replacement(panels, 2)]


def mirrored(tiles: list[Array], spans: list[slice]) -> Array:
    """The symmetric matrix that has these `upper_tiles`."""
    if len(tiles) == 1:
        return tiles[0]
    # Written in place: as one fused expression this takes XLA minutes to compile.
    whole = jnp.zeros((spans[-1].stop,) * 2, tiles[0].dtype)
    for tile, (rows, columns) in zip(tiles, combinations_with_replacement(spans, 2), strict=True):
        whole = lax.dynamic_update_slice(whole, tile, (rows.start, columns.start))
        if rows != columns:
            whole = lax.dynamic_update_slice(whole, tile.T, (columns.start, rows.start))
    return whole


@jax.custom_jvp
def outer(A: Array) -> Array:
    """A Aᵀ."""
    spans = panel_spans(*A.shape)
    return mirrored(upper_tiles([A[span] for span in spans]), spans)


@outer.defjvp
def _outer_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = matmul(tangents[0], primals[0].T)
    return outer(*primals), half + half.T


def gram(A: Array) -> Array:
    """AᵀA."""
    return outer(A.T)


def apply(matrix: Array, x: Array) -> Array:
    """`matrix`, `(n, k)`, times each of `(L, k, q)`, transposing as little as it can."""
    count, k, q = x.shape
    if q == 1:
        return matmul(x[..., 0], matrix.T)[..., None]
    if count > 1 and q >= max(len(matrix), 64):
        return matmul(jnp.broadcast_to(matrix, (count, *matrix.shape)), x)
    return matmul(matrix, x.swapaxes(0, 1).reshape(k, -1)).reshape(-1, count, q).swapaxes(0, 1)

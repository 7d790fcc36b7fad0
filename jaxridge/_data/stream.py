"""Sums over the rows of a regression, taken a block at a time. Nothing here is differentiated.

On a CPU, writing a centred copy of a large design costs more than multiplying it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import fall_back, tied_to
from jaxridge._core.host import on_cpu
from jaxridge._core.types import PyTree
from jaxridge._data.rows import LazyRows
from jaxridge._linalg.arrays import pad_to, sqrt_or_none, weigh
from jaxridge._linalg.cholesky import condition_limit
from jaxridge._linalg.chunks import even_size
from jaxridge._linalg.products import matmul, mirrored, panel_spans, upper_tiles

# A block of about this many numbers stays in cache.
_BLOCK_NUMBERS = 2**18
# Shorter blocks spend too long on adding up their products.
_LEAST_ROWS_PER_COLUMN = 2
_ENOUGH_ROWS = 1024


class CrossProducts(NamedTuple):
    xx: Array  # (p, p)
    xy: Array  # (p, q)
    yy: Array  # (q,)


class Stream(NamedTuple):
    """Rows of x and y, which count as multiplied by the square roots of `weights`."""

    x: LazyRows
    y: LazyRows
    weights: Array | None

    def whole(self) -> tuple[Array, Array]:
        root = sqrt_or_none(self.weights)
        return weigh(root, self.x.whole()), weigh(root, self.y.whole())

    def cross_products(self) -> CrossProducts:
        spans, q = panel_spans(*self.x.values.shape[::-1]), self.y.values.shape[1]
        transposes = on_cpu() and (len(spans) > 1 or q > spans[-1].stop)

        def products(block: Stream) -> PyTree:
            panels = [block._replace(x=block.x.columns(span)).whole()[0].T for span in spans]
            if transposes:
                # XLA multiplies A Bᵀ far faster than AᵀB, yet would fold the transposes back in.
                panels = lax.optimization_barrier(panels)
            y = block.whole()[1]
            # A product with a single column would be fused with the transpose, and run slowly.
            wide = pad_to(y, 0, 2) if q == 1 and transposes else y
            return upper_tiles(panels), [matmul(x, wide) for x in panels], (y**2).sum(0)

        tiles, xy, yy = self._sum(products)
        return CrossProducts(mirrored(tiles, spans), jnp.concatenate(xy)[:, :q], yy)

    def misses(self, coef: Array) -> tuple[Array, Array]:
        """For the residuals r = y − x·coef, each target's ‖r‖², and xᵀr."""

        def products(block: Stream) -> tuple[Array, Array]:
            x, y = block.whole()
            residuals = y - matmul(x, coef)
            return (residuals**2).sum(0), matmul(residuals.T, x).T

        return self._sum(products)

    def residual_squares(
        self, products: CrossProducts, coef: Array, condition: Array, right: Array | None = None
    ) -> Array:
        """Each target's ‖y − x·coef‖², from the rows only if the products would cancel too far.

        With a `right` that makes x orthonormal, what x could still fit is left out.
        """
        estimate = products.yy - (coef * (2 * products.xy - matmul(products.xx, coef))).sum(0)

        def from_rows() -> Array:
            squares, slope = self.misses(coef)
            if right is None:
                return squares
            return jnp.maximum(squares - (matmul(right.T, slope) ** 2).sum(0), 0)

        cancelled = estimate * condition_limit(coef) < products.yy * condition
        return fall_back(cancelled.any(), from_rows, lambda: estimate)

    def _sum(self, summand: Callable[["Stream"], PyTree]) -> PyTree:
        """Over blocks of rows."""
        (n, p), q = self.x.values.shape, self.y.values.shape[1]
        most = max(_BLOCK_NUMBERS // (p + q), min(_LEAST_ROWS_PER_COLUMN * p, _ENOUGH_ROWS))
        size = even_size(n, most if on_cpu() else n)
        if size == n:
            return summand(self)

        def add_block(i: Array, sums: PyTree) -> PyTree:
            # The last block is moved back to fit, over rows that are counted already.
            start = jnp.minimum(i * size, n - size)
            fresh = start + jnp.arange(size, dtype=start.dtype) >= i * size
            x, y, weights = jax.tree.map(
                lambda rows: lax.dynamic_slice_in_dim(rows, start, size),
                (self.x.values, self.y.values, self.weights),
            )
            weights = weigh(weights, fresh.astype(x.dtype))
            block = Stream(self.x._replace(values=x), self.y._replace(values=y), weights)
            return jax.tree.map(jnp.add, sums, summand(block))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(summand, self))
        return lax.fori_loop(0, -(-n // size), add_block, tied_to(self, zeros))


def row_products(x: LazyRows, diagonal: Array | None) -> Array:
    """The kernel x Γ⁻² xᵀ of a wide design, summed over blocks of its columns."""
    n, p = x.values.shape
    size = even_size(p, max(_BLOCK_NUMBERS // n, _ENOUGH_ROWS) if on_cpu() else p)
    spans = panel_spans(n, p)

    def tiles(i: Array | int) -> list[Array]:
        # The last block is moved back to fit, over columns that are counted already.
        start = jnp.minimum(i * size, p - size)
        block, gamma = jax.tree.map(
            lambda v: lax.dynamic_slice_in_dim(v, start, size, v.ndim - 1), (x, diagonal)
        )
        scale = (start + jnp.arange(size, dtype=start.dtype) >= i * size).astype(x.values.dtype)
        scale = scale if gamma is None else scale / gamma
        return upper_tiles(
            [block._replace(values=block.values[span]).whole() * scale[None] for span in spans]
        )

    if size == p:
        return mirrored(tiles(0), spans)
    zeros = tied_to((x, diagonal), jax.tree.map(jnp.zeros_like, jax.eval_shape(tiles, 0)))
    sums = lax.fori_loop(
        0, -(-p // size), lambda i, sums: jax.tree.map(jnp.add, sums, tiles(i)), zeros
    )
    return mirrored(sums, spans)

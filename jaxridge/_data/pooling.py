"""Merge `Moments` in square-root form."""

from dataclasses import replace
from operator import methodcaller

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxridge._core.sharding import on_any_mesh
from jaxridge._data.diagonal import ALWAYS_SQUARE
from jaxridge._data.moments import MomentArrays
from jaxridge._data.root import Root
from jaxridge._data.rows import pooled_centre
from jaxridge._linalg.arrays import weigh


def keeps_rows(n: int, p: int) -> bool:
    return p > max(n, ALWAYS_SQUARE)


def _combine[M: MomentArrays](parts: M, sizes: list[int], reduces: bool = True) -> M:
    """`parts` has one leading entry per part, except that its rows are joined end to end."""
    part_of_row, root = np.repeat(np.arange(len(sizes)), sizes), parts.root
    count = parts.count.sum()
    share = parts.count / jnp.where(count == 0, 1, count)
    centre_x, gaps_x = pooled_centre(parts.centre_x, share)
    centre_y, gaps_y = pooled_centre(parts.centre_y, share)
    noise, rest, tangent_xx, tangent_xy = jax.tree.map(
        lambda x: weigh(share, x).sum(0),
        (parts.noise_var, root.rest, root.tangent_xx, root.tangent_xy),
    )
    if root.mass is None:
        x, y = jnp.concatenate([root.x, gaps_x]), jnp.concatenate([root.y, gaps_y])
        root = Root(
            x, y, rest, jnp.concatenate([share[part_of_row], share]), tangent_xx, tangent_xy
        )
    else:
        x, y = root.x + gaps_x[part_of_row], root.y + gaps_y[part_of_row]
        root = Root(x, y, rest, root.mass * share[part_of_row])
    keep = parts.root.mass is not None and keeps_rows(*root.x.shape)
    root = root if keep else root.reduced() if reduces else root.frozen()
    return replace(
        parts, count=count, centre_x=centre_x, centre_y=centre_y, root=root, noise_var=noise
    )


def stacked[M: MomentArrays](batch: M, reduces: bool = False) -> M:
    """One leading axis of `Moments`, merged, but with all their rows unless it `reduces` them."""
    root = jax.vmap(methodcaller("dense"))(batch.root)
    parts, rows = root.x.shape[:2]
    x, y, mass = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (root.x, root.y, root.mass))
    return _combine(
        replace(batch, root=root._replace(x=x, y=y, mass=mass)), [rows] * parts, reduces
    )


@jax.jit
@on_any_mesh
def pool[M: MomentArrays](batch: M) -> M:
    return stacked(batch, reduces=True)


@jax.jit
@on_any_mesh
def merge_pair[M: MomentArrays](*pair: M) -> M:
    """Two `Moments`, whose roots may differ in form."""
    roots = [part.root.dense() for part in pair]
    if any(root.mass is None for root in roots):
        roots = [root if root.mass is None else root.reduced() for root in roots]
    x, y, mass = jax.tree.map(lambda *x: jnp.concatenate(x), *[(r.x, r.y, r.mass) for r in roots])
    rowless = [
        replace(m, root=r._replace(x=r.rest, y=r.rest, mass=None))
        for m, r in zip(pair, roots, strict=True)
    ]
    parts = jax.tree.map(lambda *x: jnp.stack(x), *rowless)
    parts = replace(parts, root=parts.root._replace(x=x, y=y, mass=mass))
    return _combine(parts, [len(root.x) for root in roots])

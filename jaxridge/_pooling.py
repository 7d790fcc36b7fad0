"""Merge `Moments` in square-root form."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxridge._centring import pooled_centre
from jaxridge._linalg import weigh
from jaxridge._root import Root
from jaxridge._sharding import on_any_mesh

# Up to this many columns, moments take the same p×p form whatever rows they came from.
_ALWAYS_SQUARE = 256


def keeps_rows(n: int, p: int) -> bool:
    return p > max(n, _ALWAYS_SQUARE)


def _combine(parts: Any, sizes: list[int]) -> Any:
    """`parts` has one leading entry per part, except that its rows are joined end to end."""
    part_of_row, root = np.repeat(np.arange(len(sizes)), sizes), parts.root
    count = parts.count.sum()
    share = parts.count / jnp.where(count == 0, 1, count)
    centre_x, gaps_x = pooled_centre(parts.centre_x, share)
    centre_y, gaps_y = pooled_centre(parts.centre_y, share)
    noise, rest, slack_xx, slack_xy = jax.tree.map(
        lambda x: weigh(share, x).sum(0), (parts.noise_var, root.rest, root.slack_xx, root.slack_xy)
    )
    if root.mass is None:
        x, y = jnp.concatenate([root.x, gaps_x]), jnp.concatenate([root.y, gaps_y])
        root = Root(x, y, rest, jnp.concatenate([share[part_of_row], share]), slack_xx, slack_xy)
    else:
        x, y = root.x + gaps_x[part_of_row], root.y + gaps_y[part_of_row]
        root = Root(x, y, rest, root.mass * share[part_of_row])
    keep = parts.root.mass is not None and keeps_rows(*root.x.shape)
    root = root if keep else root.reduced()
    return replace(
        parts, count=count, centre_x=centre_x, centre_y=centre_y, root=root, noise_var=noise
    )


@jax.jit
@on_any_mesh
def pool(batch: Any) -> Any:
    """One leading axis of `Moments`, merged."""
    root, (parts, rows) = batch.root, batch.root.x.shape[:2]
    x, y, mass = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (root.x, root.y, root.mass))
    return _combine(replace(batch, root=root._replace(x=x, y=y, mass=mass)), [rows] * parts)


@jax.jit
@on_any_mesh
def merge_pair(*pair: Any) -> Any:
    """Two `Moments`, whose roots may differ in form."""
    roots = [part.root for part in pair]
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

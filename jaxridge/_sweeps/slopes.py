"""Derivatives of a grid that is computed from frozen factors.

Each cell depends on one value of each dial, such as λ. So its slopes in the dials are cells too,
which come from the same factors in one pass. Derivatives in the data need another route.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxridge._core.types import Inputs, PyTree
from jaxridge._linalg.lazy_rule import rule_of, with_rule
from jaxridge._linalg.products import einsum

# Arrays that broadcast against the cells.
Dials = dict[str, Array]
Formula = Callable[[Dials], PyTree]
Extend = Callable[[Formula], Formula]
# (extend, data, dials) -> cells. It must pass its formula for the cells through `extend`.
_Way = Callable[[Extend, PyTree, Dials], PyTree]

# The name under which a checkpoint can keep the cells and their slopes.
SLOPES = "jaxridge_slopes"


def _with_slopes(formula: Formula, names: tuple[str, ...]) -> Formula:
    def sloped(dials: Dials) -> tuple[PyTree, Inputs]:
        slopes = {}
        for name in names:
            ones = {
                other: jnp.ones_like(x) if other == name else None for other, x in dials.items()
            }
            value, slopes[name] = rule_of(formula)((dials,), (ones,))
        return value, slopes

    return sloped


def _times(change: Array, slopes: Array) -> Array:
    """Reverse mode sums this product over p, which a CPU does far faster as a matrix product."""
    count, rest = slopes.shape[-3], slopes.shape[-2:]
    if change.shape[-3] == count:
        return change * slopes
    flat = jnp.broadcast_to(change, (*change.shape[:-2], *rest)).reshape(*change.shape[:-2], -1)
    spread = einsum("ps,...sc->...pc", jnp.ones((count, 1), flat.dtype), flat)
    return (spread * slopes.reshape(spread.shape)).reshape(slopes.shape)


class Routes(NamedTuple):
    frozen: _Way
    # Slow, but right to any order in everything.
    general: _Way
    # (data, dials) -> anything with the cells' first derivatives in the data.
    first_order: Callable[[PyTree, Dials], PyTree] | None = None
    # For each derivative taken so far, the dials that it moves.
    orders: tuple[tuple[str, ...], ...] = ()

    def cells(self, data: PyTree, dials: Dials) -> PyTree:
        found = self.frozen(self._extend, *lax.stop_gradient((data, dials)))
        return with_rule(found, self._rule, (data, dials))

    def _extend(self, formula: Formula) -> Formula:
        return reduce(_with_slopes, self.orders, formula)

    def _rule(self, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        general, terms = rule_of(partial(self.general, self._extend)), []
        if jax.tree.leaves(tangents[0]):
            if self.first_order is None or self.orders:
                return general(primals, tangents)
            in_data = tangents[0], dict.fromkeys(tangents[1])
            change = rule_of(self.first_order)(lax.stop_gradient(primals), in_data)[1]
            terms.append(with_rule(change, rule_of(lambda *x: general(*x)[1]), (primals, in_data)))
        moved = {name: x for name, x in tangents[1].items() if x is not None}
        if moved:
            found = self._replace(orders=(*self.orders, tuple(moved))).cells(*primals)
            value, slopes = jax.tree.map(lambda x: checkpoint_name(x, SLOPES), found)
            terms += [jax.tree.map(partial(_times, moved[x]), slopes[x]) for x in moved]
        else:
            value = self.cells(*primals)
        return value, reduce(partial(jax.tree.map, jnp.add), terms)

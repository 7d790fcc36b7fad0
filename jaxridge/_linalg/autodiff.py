"""Take a value from an accurate formula and its derivatives from a smooth one.

Factors have no derivative where singular values repeat or vanish, though the results built
from them do. So factors are frozen, and these tools attach the right derivatives, to any order.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxridge._core.types import PyTree

# A primitive rather than a custom_jvp: inside a scan, reverse mode inlines those and forgets
# their rule, which makes a second derivative wrong in silence. For the same reason every
# custom_jvp in this package has a body, or a rule's first result, with the right derivative.
_zero = Primitive("derivative_only")
_zero.def_impl(jnp.zeros_like)
_zero.def_abstract_eval(lambda x: x)
mlir.register_lowering(_zero, mlir.lower_fun(jnp.zeros_like, multiple_results=False))
batching.defvectorized(_zero)
ad.primitive_jvps[_zero] = lambda primals, tangents: (_zero.bind(*primals), tangents[0])


def derivative_only(smooth: Array) -> Array:
    """Zero, with the derivatives of `smooth`, which is dead code until one is taken."""
    return _zero.bind(smooth)


def graft(value: Array, smooth: Array) -> Array:
    """`value` with the derivatives of `smooth`."""
    return lax.stop_gradient(value) + derivative_only(smooth)


def not_negative(x: Array) -> Array:
    """For a sum of squares that rounding alone can push below zero. NaN stays NaN."""
    return graft(jnp.maximum(x, 0), x)


def safe_sqrt(x: Array) -> Array:
    """A square root whose derivative at zero is zero rather than NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def jvp_of_perturbed(fn: Callable[..., PyTree], primals: PyTree, tangents: PyTree) -> PyTree:
    """`jax.jvp`, tracing nothing for leaves whose tangent is None or a symbolic zero."""
    structure: PyTree
    leaves, structure = jax.tree.flatten(primals)
    changes = enumerate(structure.flatten_up_to(tangents))
    moving = {i: t for i, t in changes if not isinstance(t, SymbolicZero | None)}

    def of_moving(values: dict[int, Array]) -> PyTree:
        return fn(*jax.tree.unflatten(structure, [values.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


def blend(
    sharp: Callable[..., Array], smooth: Callable[..., Array], a: Array, *rest: PyTree
) -> Array:
    """Two forms of one function of `(a, *rest)` that acts on each penalty in `a` separately.

    `sharp` gives the value and the first derivative in `a`; `smooth` gives all others.
    """

    def slope(fn: Callable[..., Array], a: Array, *rest: PyTree) -> Array:
        return jax.jvp(lambda a: fn(a, *rest), (a,), (jnp.ones_like(a),))[1]

    @jax.custom_jvp
    def blended(a: Array, rest: PyTree) -> Array:
        return sharp(a, *rest)

    @partial(blended.defjvp, symbolic_zeros=True)
    def _(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        (a, rest), (da, drest) = primals, tangents
        terms = []
        if not isinstance(da, SymbolicZero):
            terms.append(da * graft(slope(sharp, a, *rest), slope(smooth, a, *rest)))
        if not all(isinstance(t, SymbolicZero) for t in jax.tree.leaves(drest)):
            terms.append(jvp_of_perturbed(partial(smooth, a), rest, drest)[1])
        value = graft(sharp(a, *rest), smooth(a, *rest))
        return value, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)

    return blended(a, rest)

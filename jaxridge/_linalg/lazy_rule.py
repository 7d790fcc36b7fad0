"""A custom derivative that is traced only when it is taken, and that no transformation forgets.

Inside a scan, reverse mode inlines a `custom_jvp`. If its body has no derivative, as a frozen
kernel has none, a second derivative is then wrong in silence.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxridge._core.types import PyTree
from jaxridge._linalg.autodiff import jvp_of_perturbed

# (arguments, tangents) -> (values, tangents). An argument that stands still has the tangent None.
Rule = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]

_ruled = Primitive("with_rule")
_ruled.multiple_results = True


def with_rule(values: PyTree, rule: Rule, arguments: PyTree) -> PyTree:
    """`values`, which `rule` computes anew from `arguments` if a derivative is taken."""
    (outputs, shape), (inputs, structure) = map(jax.tree.flatten, (values, arguments))

    def flat_rule(primals: list, tangents: list) -> tuple[list, list]:
        found, changes = rule(*(jax.tree.unflatten(structure, x) for x in (primals, tangents)))
        return jax.tree.leaves(found), jax.tree.leaves(changes)

    ruled = _ruled.bind(*outputs, *inputs, count=len(outputs), rule=flat_rule)
    return jax.tree.unflatten(shape, ruled)


def rule_of(fn: Callable[..., PyTree]) -> Rule:
    """Plain autodiff."""
    return partial(jvp_of_perturbed, fn)


def _values(*operands: PyTree, count: int, rule: Rule) -> list:
    return list(operands[:count])


def _jvp(primals: PyTree, tangents: PyTree, *, count: int, rule: Rule) -> tuple[list, list]:
    return rule(
        list(primals[count:]), [None if type(t) is ad.Zero else t for t in tangents[count:]]
    )


def _transpose(cotangents: PyTree, *operands: PyTree, count: int, rule: Rule) -> list:
    """For values that are linear in some arguments. Their own transpose gives the value again."""
    cotangents, arguments = list(map(ad.instantiate_zeros, cotangents)), operands[count:]
    linear = [ad.is_undefined_primal(x) for x in arguments]
    zeros = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else None for x in arguments]
    known = [None if flag else x for flag, x in zip(linear, arguments, strict=True)]

    def pull_back(known: list, cotangents: list) -> list:
        origin = [None if x is None else jnp.zeros(x.shape, x.dtype) for x in shapes]
        point = [x if y is None else y for x, y in zip(known, origin, strict=True)]
        return jax.vjp(lambda change: rule(point, change)[1], origin)[1](cotangents)[0]

    def only_derivative(arguments: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        changes = rule_of(pull_back)(arguments, tangents)[1]
        return with_rule(jax.tree.map(jnp.zeros_like, changes), only_derivative, arguments), changes

    shapes = [None if x is None else jax.typeof(x) for x in zeros]
    return [*lax.stop_gradient(cotangents), *with_rule(zeros, only_derivative, (known, cotangents))]


def _batch(operands: PyTree, axes: PyTree, *, count: int, rule: Rule) -> tuple[list, list]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    leading = jax.vmap(lambda *x: x, tuple(axes[:count]), axis_size=size)(*operands[:count])
    batched = jax.vmap(rule, (list(axes[count:]),) * 2, axis_size=size)
    return _ruled.bind(*leading, *operands[count:], count=count, rule=batched), [0] * count


_ruled.def_impl(_values)
_ruled.def_abstract_eval(_values)
mlir.register_lowering(_ruled, lambda _, *operands, **params: _values(*operands, **params))
ad.primitive_jvps[_ruled] = _jvp
ad.primitive_transposes[_ruled] = _transpose
batching.primitive_batchers[_ruled] = _batch

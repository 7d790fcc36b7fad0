"""Run a frozen piece of a float32 program in float64, whatever JAX's x64 flag says.

`jax.enable_x64` alone does not survive `vmap` or `grad` of a function that is already traced. So
the piece is one primitive, which sets the flag whenever JAX looks inside. A TPU has no float64
worth the name, and runs it in float32.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from jaxridge._core.checks import FLOAT32, FLOAT64
from jaxridge._core.types import PyTree

_in_double = Primitive("in_double")
_in_double.multiple_results = True


def in_double[T](fn: Callable[..., T], *args: PyTree) -> T:
    """`fn(*args)`, rounded back, without derivatives. `fn` may not close over a tracer."""
    leaves, structure = jax.tree.flatten(lax.stop_gradient(args))
    if all(x.dtype != FLOAT32 for x in leaves):
        return fn(*jax.tree.unflatten(structure, leaves))
    results = []

    def narrow(*leaves: Array) -> list[Array]:
        found, shape = jax.tree.flatten(fn(*jax.tree.unflatten(structure, leaves)))
        results.append(shape)
        return found

    def wide(*leaves: Array) -> list[Array]:
        return _recast(narrow(*_recast(leaves, FLOAT32, FLOAT64)), FLOAT64, FLOAT32)

    found = _bind(wide, narrow, leaves)
    return jax.tree.unflatten(results[0], found)


def _recast(leaves: Sequence[Array], old: np.dtype, new: np.dtype) -> list[Array]:
    return [jnp.asarray(x, new) if x.dtype == old else x for x in leaves]


def _bind(wide: Callable, narrow: Callable, leaves: Sequence[Array]) -> list[Array]:
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(wide)(*leaves)
    return _in_double.bind(*leaves, jaxpr=jaxpr, narrow=narrow)


def _run(*leaves: Array, jaxpr: Jaxpr, narrow: Callable) -> list[Array]:
    with jax.enable_x64(True):
        return jaxpr_as_fun(jaxpr)(*leaves)


def _lower(context: mlir.LoweringRuleContext, *operands: object, **params: object) -> Sequence:
    with jax.enable_x64(True):
        return mlir.lower_fun(_run)(context, *operands, **params)


def _batch(leaves: Sequence, axes: Sequence, *, jaxpr: Jaxpr, narrow: Callable) -> tuple:
    found = _bind(jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)), jax.vmap(narrow, tuple(axes)), leaves)
    return found, [0] * len(found)


_in_double.def_impl(_run)
_in_double.def_abstract_eval(lambda *_, jaxpr, narrow: jaxpr.out_avals)
mlir.register_lowering(_in_double, _lower)
mlir.register_lowering(_in_double, mlir.lower_fun(lambda *x, jaxpr, narrow: narrow(*x)), "tpu")
batching.primitive_batchers[_in_double] = _batch

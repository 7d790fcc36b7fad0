"""A row of weight zero is absent, whatever it holds.

Multiplying it by its weight is not enough: NaN and overflow survive that, and a wide design mixes
all its rows. So such a row is overwritten with one that counts, before any work is done.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxridge._core.types import AnyArray, Inputs, PyTree

# Zeros, or ones while a derivative in its argument is taken. A custom_jvp would be forgotten
# inside a scan.
_perturbed = Primitive("perturbed")
_perturbed.def_impl(jnp.zeros_like)
_perturbed.def_abstract_eval(lambda x: x)
mlir.register_lowering(_perturbed, mlir.lower_fun(jnp.zeros_like, multiple_results=False))
batching.defvectorized(_perturbed)
ad.primitive_jvps[_perturbed] = lambda primals, tangents: (jnp.ones_like(primals[0]), tangents[0])


def _by_row(flags: Array, rows: AnyArray) -> Array:
    return flags.reshape(flags.shape + (1,) * (rows.ndim - 1))


def _heaviest(rows: Array, weights: Array) -> Array:
    row = lax.stop_gradient(jnp.asarray(rows)[jnp.argmax(weights)])
    return jnp.where(jnp.any(weights != 0), row, 0)[None]


def overwritten(rows: Array, weights: Array, kept: Array) -> Array:
    """`rows`, with the heaviest of them in place of those that are not `kept`."""
    return jnp.where(_by_row(kept, rows), rows, _heaviest(rows, weights))


def _needed(rows: Array, weights: Array) -> Array:
    """Rows that count and, for a derivative in the weights, ordinary ones that do not."""
    rows, counted = lax.stop_gradient(rows).reshape(len(rows), -1), weights != 0
    anchor = _heaviest(rows, weights)
    distance = jnp.abs(rows - anchor)
    reach = jnp.where(counted[:, None], distance, 0).max(0, keepdims=True)
    # A constant column has no scale of its own.
    borrowed = jnp.maximum(reach.max(), jnp.abs(anchor))
    reach = jnp.where(reach > 0, reach, jnp.where(borrowed > 0, borrowed, 1))
    ordinary = (distance * float(jnp.finfo(rows.dtype).eps) ** 0.25 <= reach).all(1)
    return counted | (ordinary & (_perturbed.bind(jnp.asarray(weights)) > 0))


def harmless(rows: Array, weights: Array | None) -> Array:
    """`rows`, `(n, ...)`, with nothing in those of weight zero that could reach a result."""
    return rows if weights is None else overwritten(rows, weights, _needed(rows, weights))


def counted_on_host(rows: AnyArray, weights: AnyArray | None) -> Any:
    """What can be checked of `rows`: zeros stand in the absent ones, and None if that is unknown.

    The axes of `weights` are the leading ones of `rows`, or broadcast to them.
    """
    if weights is None or isinstance(rows, Tracer):
        return rows
    if isinstance(weights, Tracer):
        return None
    counted = np.asarray(weights) != 0
    return np.where(counted.reshape(counted.shape + (1,) * (rows.ndim - counted.ndim)), rows, 0)


def _problem(inputs: Inputs) -> Any:
    return getattr(inputs.get("X"), "problem", inputs.get("X"))


def weights_of(inputs: Inputs) -> Any:
    return inputs.get("weights", getattr(_problem(inputs), "weights", None))


def may_have_absent_rows(inputs: Inputs) -> bool:
    weights = weights_of(inputs)
    if weights is None:
        return False
    readable = not isinstance(weights, Tracer) and getattr(weights, "is_fully_addressable", True)
    return not (readable and np.asarray(weights).all())


def map_rows(fn: Callable[[str, PyTree], AnyArray], inputs: Inputs) -> Inputs:
    """Apply `fn` to the name and values of each of a call's inputs that has one entry per row."""
    changed: Inputs = {}
    for name in ("X", "y", "mean"):
        value = inputs.get(name)
        if hasattr(value, "origin"):
            changed[name] = value.with_values(fn(name, value.values))  # type: ignore[union-attr]
        elif value is not None and value is _problem(inputs):
            rows = fn(name, value.X.values)
            if value.is_kernel and rows is not None:
                rows = fn(name, rows.T).T
            changed[name] = replace(value, X=value.X.with_values(rows))
    noise, targets = inputs.get("noise_var"), inputs.get("y", inputs.get("mean"))
    if noise is not None and targets is not None and noise.shape == targets.shape:
        changed["noise_var"] = fn("noise_var", noise)
    return inputs | changed


def without_absent_rows(inputs: Inputs) -> Inputs:
    """A call's inputs made `harmless`. Each `Rows` among them remembers how it came."""
    weights, verdicts = weights_of(inputs), []

    def judge(name: str, rows: Array) -> Array:
        usable = jnp.where(rows < 0, jnp.nan, rows) if name == "noise_var" else rows
        verdicts.append(_needed(usable, weights))
        return rows

    map_rows(judge, inputs)
    if not verdicts:
        return inputs
    kept = reduce(jnp.logical_and, verdicts)
    inputs = map_rows(lambda _, rows: overwritten(rows, weights, kept), inputs)
    # A placeholder has no derivative in its weight.
    frozen = jnp.where(kept, weights, lax.stop_gradient(weights))
    if "weights" in inputs:
        return inputs | {"weights": frozen}
    is_factored = inputs["X"] is not _problem(inputs)
    return inputs if is_factored else inputs | {"X": replace(inputs["X"], weights=frozen)}


def remember_rows(result: PyTree, inputs: Inputs) -> PyTree:
    """Give the unaltered rows to each weighted design in `result`, to predict the absent ones."""
    problem = _problem(inputs)
    if getattr(problem, "weights", None) is None:
        return result

    def is_problem(node: object) -> bool:
        return isinstance(node, type(problem))

    def remember(node: PyTree) -> PyTree:
        if not is_problem(node):
            return node
        return replace(node, X=node.X._replace(given=problem.X.unaltered()))

    return jax.tree.map(remember, result, is_leaf=is_problem)

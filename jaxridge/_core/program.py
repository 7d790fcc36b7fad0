"""A user's function as a traced program, which is recognised by what it does, not by identity."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.core.primitives import custom_jvp_call_p, custom_vjp_call_p, jit_p

from jaxridge._core.types import PyTree

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RULE = {custom_jvp_call_p: "jvp_jaxpr_fun", custom_vjp_call_p: "bwd"}
# Rules whose derivatives keep calling new rules are followed this far, and then never match.
_DEEPEST_RULE = 4


@dataclass(frozen=True, eq=False)
class _Form:
    """A jaxpr's operations, and the arrays that it and the `jit`s it calls have compiled in."""

    operations: Hashable
    digest: int
    arrays: tuple

    def __hash__(self) -> int:
        return self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Form) and self.operations == other.operations


_forms: WeakKeyDictionary[Jaxpr | ClosedJaxpr, _Form] = WeakKeyDictionary()


@dataclass(frozen=True)
class Program:
    """Equal programs have the same values and derivatives, given the same `consts`."""

    operations: Hashable
    out: PyTree = field(compare=False)
    inputs: list = field(compare=False)
    steps: list = field(compare=False)
    outputs: list = field(compare=False)

    def __call__(self, consts: Sequence, *args: PyTree) -> PyTree:
        leaves, remaining = jax.tree.leaves(args), iter(consts)
        own = [next(remaining) for _ in range(len(self.inputs) - len(leaves))]
        known = dict(zip(self.inputs, own + leaves, strict=True))
        results = evaluate(self.steps, known, self.outputs, _with_arrays_from(remaining))
        return jax.tree.unflatten(jax.tree.structure(self.out), results)


def trace_program(fn: Callable[..., PyTree], *args: PyTree) -> tuple[Program, list]:
    """`fn` as it is now, and the arrays it closes over: `fn(*args) == program(consts, *args)`."""
    leaves, structure = jax.tree.flatten(args)

    # JAX always traces a fresh function, so one that reads a changed variable is not stale.
    def fresh(*leaves: Array) -> PyTree:
        return fn(*jax.tree.unflatten(structure, leaves))

    traced, out = jax.make_jaxpr(fresh, return_shape=True)(*leaves)
    form, jaxpr = _read_form(traced, ()), traced.jaxpr
    operations = form.operations, jax.tree.structure(out)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return Program(operations, out, inputs, jaxpr.eqns, jaxpr.outvars), list(form.arrays)


def run_step(step: JaxprEqn, inputs: list) -> list:
    with step.ctx.manager:
        result = step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))
    return list(result) if step.primitive.multiple_results else [result]


def evaluate(
    steps: Sequence[JaxprEqn],
    known: dict,
    outputs: Sequence,
    run: Callable[[JaxprEqn, list], list] = run_step,
) -> list:
    """The values of `outputs`, given those of the `known` variables."""
    known = dict(known)

    def read(atoms: Sequence) -> list:
        return [x.val if isinstance(x, Literal) else known[x] for x in atoms]

    for step in steps:
        known.update(zip(step.outvars, run(step, read(step.invars)), strict=True))
    return read(outputs)


def _with_arrays_from(consts: Iterator) -> Callable[[JaxprEqn, list], list]:
    """Run steps, opening each `jit` that has arrays compiled in to give it the next `consts`."""

    def run(step: JaxprEqn, inputs: list) -> list:
        if step.primitive is not jit_p or not _form(step.params["jaxpr"], ()).arrays:
            return run_step(step, inputs)
        body = step.params["jaxpr"].jaxpr
        known = {x: next(consts) for x in body.constvars}
        known.update(zip(body.invars, inputs, strict=True))
        return evaluate(body.eqns, known, body.outvars, run)

    return run


def _form(jaxpr: Jaxpr | ClosedJaxpr, rules: tuple) -> _Form:
    """`rules` are the custom derivatives that `jaxpr` is part of."""
    if rules:
        return _read_form(jaxpr, rules)
    if (form := _forms.get(jaxpr)) is None:
        form = _forms[jaxpr] = _read_form(jaxpr, rules)
    return form


def _read_form(closed: Jaxpr | ClosedJaxpr, rules: tuple) -> _Form:
    jaxpr, arrays = getattr(closed, "jaxpr", closed), list(getattr(closed, "consts", ()))
    numbers = dict[Var, int]()

    def name(x: Var | Literal) -> Hashable:
        if isinstance(x, Literal):
            return x.aval, _contents(x.val)
        return numbers.setdefault(x, len(numbers))

    def action(step: JaxprEqn) -> Hashable:
        if step.primitive in _RULE:
            return _custom_call(step, rules)
        params = dict(step.params)
        if step.primitive is jit_p:
            del params["name"]
            params["jaxpr"] = form = _form(params["jaxpr"], rules)
            arrays.extend(form.arrays)
        return tuple((key, _parameter(value, rules)) for key, value in params.items())

    inputs = tuple((name(x), x.aval) for x in (*jaxpr.constvars, *jaxpr.invars))
    steps = tuple(
        (step.primitive, step.ctx, action(step), *map(name, (*step.invars, *step.outvars)))
        for step in jaxpr.eqns
    )
    operations = len(jaxpr.constvars), inputs, steps, tuple(map(name, jaxpr.outvars))
    return _Form(operations, hash(operations), tuple(arrays))


def _parameter(value: object, rules: tuple) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        # Arrays inside a loop or a rule cannot be replaced, so they count by value.
        form = _form(value, rules)
        return form, *map(_contents, form.arrays)
    if isinstance(value, tuple | list):
        return tuple(_parameter(x, rules) for x in value)
    return value if isinstance(value, Hashable) else object()


def _contents(array: object) -> Hashable:
    if isinstance(array, jax.core.Tracer):
        return object()
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    data = np.asarray(array).tobytes()
    return data if len(data) <= 64 else hashlib.blake2b(data).digest()


def _custom_call(step: JaxprEqn, rules: tuple) -> Hashable:
    """A rule is a new object in each trace, so it is known by the derivative that it gives."""
    rule = step.params[_RULE[step.primitive]]
    source = rule.debug_info.func_src_info
    call = source, step.params["num_consts"], _parameter(step.params["call_jaxpr"], rules)
    if call in rules:
        return call
    # This package's rules are slow to trace, and stay the same objects inside its own `jit`s.
    if _PACKAGE in source or len(rules) == _DEEPEST_RULE:
        return call, rule
    try:
        derivative = _derivative(step)
    except Exception:  # the caller may never need it
        return call, object()
    return call, _parameter(derivative, (*rules, call))


def _derivative(step: JaxprEqn) -> ClosedJaxpr:
    fixed = step.params["num_consts"]

    def differentiate(*inputs: Array) -> PyTree:
        moving = {
            i: x
            for i, x in enumerate(inputs)
            if i >= fixed and jnp.issubdtype(x.dtype, jnp.inexact)
        }

        def call(moved: dict) -> list:
            results = run_step(step, [moved.get(i, x) for i, x in enumerate(inputs)])
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

        # The barrier makes tangents variables of their own, which no rule can take for values.
        if step.primitive is custom_jvp_call_p:
            return jax.jvp(call, (moving,), (jax.lax.optimization_barrier(moving),))
        results, pull = jax.vjp(call, moving)
        return results, pull(jax.lax.optimization_barrier(results))

    return jax.make_jaxpr(differentiate)(*(x.aval for x in step.invars))

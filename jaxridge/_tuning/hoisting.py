"""Split a loss into the work that does not depend on λ, done once, and the rest.

Calls, loops and branches that mix the two kinds of work are first rewritten as pairs that do not.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters.ad import zeros_like_aval

from jaxridge._core.program import evaluate, run_step
from jaxridge._core.types import PyTree
from jaxridge._linalg.autodiff import jvp_of_perturbed

_COSTLY = frozenset(
    {"dot_general", "conv_general_dilated", "fft", "sort", "pure_callback", "ffi_call", "while"}
    | {"cholesky", "eig", "eigh", "lu", "qr", "geqrf", "geqp3", "schur", "svd", "triangular_solve"}
)
_CALLS = frozenset({"jit", "checkpoint", "remat", "remat2", "closed_call"})
# Over all its rounds, a loop may keep an array as large as its inputs, or this many numbers.
_LEAST_ROOM = 2**18
# It may keep this many times more of a costly result.
_ROOM_FOR_COSTLY = 8


class Parts(NamedTuple):
    """`prepare(fixed inputs)` gives the fixed outputs, and what `finish` needs of its work.

    `finish(saved, all inputs)` gives the outputs that vary.
    """

    prepare: Callable[[list], tuple[list, list]]
    finish: Callable[[list, list], list]
    saved: list  # the types
    worthwhile: bool


class _Scope(NamedTuple):
    # The most numbers in an array that is kept from each round of the enclosing loops.
    room: float = math.inf
    in_rule: bool = False


class _Varying(NamedTuple):
    """A value that depends on λ."""

    value: PyTree


def split(
    loss: Callable[..., PyTree], closure: list, lam: PyTree
) -> tuple[list, Callable[..., PyTree]]:
    """Do all of `loss(closure, lam)` that needs no λ. It is then `finish(prepared, lam)`."""
    leaves, structure = jax.tree.flatten(lam)
    count = len(closure)
    traced = jax.make_jaxpr(lambda *x: loss(x[:count], jax.tree.unflatten(structure, x[count:])))
    varies = [False] * count + [True] * len(leaves)
    parts = _Body(traced(*closure, *leaves), varies, _Scope()).parts([True])

    def finish(prepared: list, lam: PyTree) -> PyTree:
        return parts.finish(prepared[count:], prepared[:count] + jax.tree.leaves(lam))[0]

    return [*closure, *parts.prepare(closure)[1]], finish


def steps_within(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for step in jaxpr.eqns:
        yield step
        for inner in jaxprs_in_params(step.params):
            yield from steps_within(inner)


def _is_costly(step: JaxprEqn) -> bool:
    inner = (x for jaxpr in jaxprs_in_params(step.params) for x in steps_within(jaxpr))
    return step.primitive.name in _COSTLY or any(x.primitive.name in _COSTLY for x in inner)


def _size(atom: Any) -> int:
    return atom.aval.size


def _is_smooth(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def _variables(atoms: Sequence) -> list:
    return [x for x in atoms if not isinstance(x, Literal)]


def _unless(items: Sequence, flags: Sequence[bool]) -> list:
    return [x for x, flag in zip(items, flags, strict=True) if not flag]


def _merged(flags: Sequence[bool], unflagged: Sequence, flagged: Sequence) -> list:
    sources = iter(unflagged), iter(flagged)
    return [next(sources[flag]) for flag in flags]


def _unwrapped(values: Sequence) -> list:
    return [x.value if isinstance(x, _Varying) else x for x in values]


def _call(closed: Jaxpr | ClosedJaxpr, inputs: Sequence, scope: _Scope) -> list:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = [*getattr(closed, "consts", ()), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))
    return evaluate(jaxpr.eqns, known, jaxpr.outvars, partial(_run_apart, scope=scope))


class _Body:
    """A jaxpr, rewritten so that each of its steps is fixed or varies as a whole."""

    def __init__(self, closed: Jaxpr | ClosedJaxpr, varies: Sequence[bool], scope: _Scope) -> None:
        def rewritten(*inputs: PyTree) -> list:
            marked = [_Varying(x) if flag else x for x, flag in zip(inputs, varies, strict=True)]
            return _unwrapped(_call(closed, marked, scope))

        traced = jax.make_jaxpr(rewritten)(*closed.in_avals)
        self.jaxpr, self.room, self.inputs_vary = traced.jaxpr, scope.room, varies
        self.consts = dict(zip(self.jaxpr.constvars, traced.consts, strict=True))
        self.varying = set(compress(self.jaxpr.invars, varies))
        for step in self.jaxpr.eqns:
            if step.effects or not self.varying.isdisjoint(_variables(step.invars)):
                self.varying.update(step.outvars)
        self.varies = [not isinstance(x, Literal) and x in self.varying for x in self.jaxpr.outvars]

    def _steps_for(self, outputs: list, may_keep: bool) -> tuple[list, list]:
        """The steps that `outputs` need, and the fixed results that are kept in place of others."""
        needed, steps, kept = set(_variables(outputs)), [], []
        for step in reversed(self.jaxpr.eqns):
            used = [x for x in step.outvars if x in needed]
            if not (used or (may_keep and step.effects)):
                continue
            if may_keep and not step.effects and self.varying.isdisjoint(used):
                size = max(map(_size, used))
                if size <= self.room or (size <= _ROOM_FOR_COSTLY * self.room and _is_costly(step)):
                    kept += used
                    continue
            steps.append(step)
            needed.update(_variables(step.invars))
        return steps[::-1], kept

    def parts(self, late: Sequence[bool]) -> Parts:
        """`late` marks the outputs that `finish` gives, which include all that vary."""
        invars, outvars = self.jaxpr.invars, self.jaxpr.outvars
        first, last = _unless(outvars, late), list(compress(outvars, late))
        each, saved = self._steps_for(last, True)
        once = self._steps_for(first + saved, False)[0]

        def prepare(fixed: list) -> tuple[list, list]:
            known = self.consts | dict(zip(_unless(invars, self.inputs_vary), fixed, strict=True))
            results = evaluate(once, known, first + saved)
            return results[: len(first)], results[len(first) :]

        def finish(kept: list, inputs: list) -> list:
            known = self.consts | dict(zip([*saved, *invars], [*kept, *inputs], strict=True))
            return evaluate(each, known, last)

        return Parts(prepare, finish, [x.aval for x in saved], any(map(_is_costly, once)))


def _run_apart(step: JaxprEqn, inputs: list, scope: _Scope) -> list:
    varies, name = [isinstance(x, _Varying) for x in inputs], step.primitive.name
    values = _unwrapped(inputs)
    if not any(varies) and not step.effects:
        return run_step(step, values)
    if name in _CALLS and (not all(varies) or _is_costly(step)):
        return _call(step.params.get("jaxpr") or step.params["call_jaxpr"], inputs, scope)
    rewrite = _REWRITES.get(name)
    if rewrite and _is_costly(step) and (results := rewrite(step, values, varies, scope)):
        return results
    return [_Varying(x) for x in run_step(step, values)]


def _branch_apart(step: JaxprEqn, values: list, varies: list, scope: _Scope) -> list | None:
    """If λ picks the branch, every branch is prepared."""
    if step.params.get("branches_platforms"):
        return None
    (index, *inputs), (index_varies, *varies) = values, varies
    bodies = [_Body(branch, varies, scope) for branch in step.params["branches"]]
    late = [index_varies or any(flags) for flags in zip(*(x.varies for x in bodies), strict=True)]
    parts, fixed = [body.parts(late) for body in bodies], _unless(inputs, varies)
    if not any(part.worthwhile for part in parts):
        return None

    def prepare(chosen: Parts) -> tuple[list, list]:
        early, own = chosen.prepare(fixed)
        return early, [own if x is chosen else list(map(zeros_like_aval, x.saved)) for x in parts]

    if index_varies:
        early, saved = [], [part.prepare(fixed)[1] for part in parts]
    else:
        early, saved = lax.switch(index, [partial(prepare, part) for part in parts])
    branches = [partial(x.finish, own, inputs) for x, own in zip(parts, saved, strict=True)]
    return _merged(late, early, [_Varying(x) for x in lax.switch(index, branches)])


def _loop_apart(step: JaxprEqn, values: list, varies: list, scope: _Scope) -> list | None:
    """One loop stacks the fixed results of each round, and a second reads them."""
    params, length = step.params, step.params["length"]
    if "ft_in" in params:
        consts, carries = (len(group) for group in params["ft_in"].unpack()[:2])
    else:
        consts, carries = params["num_consts"], params["num_carry"]
    shared, state, rounds = (
        slice(consts),
        slice(consts, consts + carries),
        slice(consts + carries, None),
    )
    room: float = max(_LEAST_ROOM, *(_size(x) for x in step.invars))
    room = (room if scope.room == math.inf else scope.room) / max(length, 1)
    # A carry that is too large to keep from each round is left to the second loop.
    varies, moves = list(varies), [_size(x) > room for x in step.invars[state]]
    while True:
        varies[state] = [a or b for a, b in zip(varies[state], moves, strict=True)]
        body = _Body(params["jaxpr"], varies, scope._replace(room=room))
        moves = body.varies[:carries]
        if not any(_unless(moves, varies[state])):
            break
    late = varies[state] + body.varies[carries:]
    parts, moving = body.parts(late), sum(varies[state])
    if not parts.worthwhile:
        return None

    def fixed(span: slice) -> list:
        return _unless(values[span], varies[span])

    def prepare(carry: list, xs: list) -> tuple[list, tuple]:
        early, saved = parts.prepare(fixed(shared) + carry + xs)
        return early[: len(carry)], (early[len(carry) :], carry, saved)

    def finish(carry: list, read: tuple) -> tuple[list, list]:
        xs, fixed_carry, saved = read
        inputs = values[shared] + _merged(varies[state], fixed_carry, carry) + xs
        results = parts.finish(saved, inputs)
        return results[:moving], results[moving:]

    def loop(fn: Callable, carry: list, xs: PyTree) -> tuple[list, PyTree]:
        return lax.scan(jax.checkpoint(fn, prevent_cse=False), carry, xs, length, params["reverse"])

    end, (early, *kept) = loop(prepare, fixed(state), fixed(rounds))
    start = list(compress(values[state], varies[state]))
    results = loop(finish, start, (values[rounds], *kept))
    return _merged(late, end + early, [_Varying(x) for x in results[0] + results[1]])


def _custom_apart(step: JaxprEqn, values: list, varies: list, scope: _Scope) -> list | None:
    """The value and the rule's slope in λ are prepared. Other derivatives use the whole rule."""
    if any(varies[: step.params["num_consts"]]):
        return None
    everything = [True] * len(step.outvars)
    value = _Body(step.params["call_jaxpr"], varies, scope).parts(everything)
    moves = [flag and _is_smooth(x) for flag, x in zip(varies, step.invars, strict=True)]
    if not (value.worthwhile and all(map(_is_smooth, step.outvars))):
        return None

    def along_lam(inputs: list, tangents: list) -> tuple[list, list]:
        def call(moved: list) -> list:
            return run_step(step, _merged(moves, _unless(inputs, moves), moved))

        return jax.jvp(call, (list(compress(inputs, moves)),), (tangents,))

    fixed, slope, for_slope = _unless(values, varies), None, []
    if not scope.in_rule:  # a rule calls its own function, and so on without end
        moved = list(compress(values, moves))
        traced, inner = jax.make_jaxpr(along_lam)(values, moved), scope._replace(in_rule=True)
        slope = _Body(traced, varies + [True] * len(moved), inner).parts(2 * everything)
        for_slope = slope.prepare(fixed)[1]

    @jax.custom_jvp
    def call(inputs: list, saved: tuple[list, list]) -> list:
        return value.finish(saved[0], inputs)

    @partial(call.defjvp, symbolic_zeros=True)
    def _(primals: tuple, tangents: tuple) -> tuple[list, list]:
        (inputs, saved), tangents = primals, tangents[0]
        if slope is None or [not isinstance(x, SymbolicZero) for x in tangents] != moves:
            return jvp_of_perturbed(partial(run_step, step), (inputs,), (tangents,))
        results = slope.finish(saved[1], inputs + list(compress(tangents, moves)))
        return results[: len(everything)], results[len(everything) :]

    for_value = value.prepare(lax.stop_gradient(fixed))[1]
    return [_Varying(x) for x in call(values, (for_value, for_slope))]


_REWRITES = {"cond": _branch_apart, "scan": _loop_apart, "custom_jvp_call": _custom_apart}

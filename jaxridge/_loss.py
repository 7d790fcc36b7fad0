"""A user's loss as a traced program, which can be recognised again and split in two."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun, subjaxprs
from jax.extend.core.primitives import custom_vjp_call_p


@dataclass(frozen=True)
class Loss:
    """Equal losses do the same operations, whatever arrays they close over."""

    operations: Hashable
    jaxpr: Jaxpr = field(compare=False)

    def has_forward_mode(self) -> bool:
        def allows(jaxpr: Jaxpr) -> bool:
            own = all(step.primitive is not custom_vjp_call_p for step in jaxpr.eqns)
            return own and all(map(allows, subjaxprs(jaxpr)))

        return allows(self.jaxpr)

    def split(self) -> tuple[Callable[..., list], Callable[..., Array]]:
        """`prepare(*closure)` does all that does not depend on λ, such as factoring a design.

        The loss is then `finish(*prepared, *lam)`.
        """
        jaxpr, varying, once, each = self.jaxpr, set(self.jaxpr.invars), [], []
        for step in jaxpr.eqns:
            if step.effects or not varying.isdisjoint(_variables(step.invars)):
                varying.update(step.outvars)
                each.append(step)
            else:
                once.append(step)
        read = _variables([x for step in each for x in step.invars] + list(jaxpr.outvars))
        prepared = [x for x in dict.fromkeys(read) if x not in varying]

        def function(inputs: list, steps: list, outputs: list) -> Callable[..., list]:
            effects = {effect for step in steps for effect in step.effects}
            info = jaxpr.debug_info.with_unknown_names()
            return jaxpr_as_fun(ClosedJaxpr(Jaxpr([], inputs, outputs, steps, effects, info), []))

        finish = function([*prepared, *jaxpr.invars], each, jaxpr.outvars)
        return function(jaxpr.constvars, once, prepared), lambda *inputs: finish(*inputs)[0]


def trace_loss(loss: Callable[[Any], Any], lam: Any) -> tuple[Loss, list, Any]:
    """The program, the arrays that it closes over, and the shape of its result."""
    # A fresh function is always traced, so a loss that reads a changed global is not stale.
    traced, shape = jax.make_jaxpr(lambda lam: loss(lam), return_shape=True)(lam)
    jaxpr, numbers = traced.jaxpr, dict[Any, int]()

    def name(x: Any) -> Hashable:
        if isinstance(x, Literal):
            return x.aval, np.asarray(x.val).tobytes()
        return numbers.setdefault(x, len(numbers))

    inputs = tuple((name(x), x.aval) for x in (*jaxpr.constvars, *jaxpr.invars))
    steps = tuple(
        (step.primitive, *step.params.items(), *map(name, (*step.invars, *step.outvars)))
        for step in jaxpr.eqns
    )
    return Loss((inputs, steps, *map(name, jaxpr.outvars)), jaxpr), list(traced.consts), shape


def _variables(atoms: Any) -> list:
    return [x for x in atoms if not isinstance(x, Literal)]

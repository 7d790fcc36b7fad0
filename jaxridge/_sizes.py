"""A grid of (p, λ), one p at a time, through the functions of a single design.

This is far slower than the kernels. It serves for scores, for derivatives, and for what the
kernels do not cover: a Γ that is not diagonal, and noise that differs by row and by target.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._centring import Table
from jaxridge._errors import exact_errors
from jaxridge._factor import regress
from jaxridge._moments import Moments
from jaxridge._problem import Problem

# Training error, squared bias and variance, each (len(ps), len(lams), q).
Cells = tuple[Array, Array, Array]


class Draw(NamedTuple):
    problem: Problem
    mean: Table
    noise_var: Array
    test: Moments


def leading_columns(problem: Problem, p: int) -> Problem:
    X, tikhonov = jax.tree.map(lambda x: x[..., :p], (problem.X, problem.tikhonov))
    return replace(problem, X=X, tikhonov=tikhonov)


def for_each_size(
    fn: Callable[[Problem], Any], problem: Problem, ps: tuple[int, ...], widths: int = 1
) -> Any:
    """Stack `fn` of the first p columns over `ps`.

    Later columns are set to zero, up to one of a few `widths`, so that code is not compiled per p.
    """
    sizes, place = np.unique(ps, return_inverse=True)
    parts = []
    for group in np.array_split(sizes, min(widths, len(sizes))):
        narrow = leading_columns(problem, int(group[-1]))

        def one(p: Array, narrow: Problem = narrow) -> Any:
            kept = jnp.arange(narrow.shape[1], dtype=p.dtype)[None] < p
            X, gamma = jax.tree.map(lambda x: jnp.where(kept, x, 0), narrow.X), narrow.tikhonov
            if gamma is not None and gamma.ndim == 2:
                gamma = jnp.where(kept, gamma, 0)
            return fn(replace(narrow, X=X, tikhonov=gamma))

        parts.append(lax.map(jax.checkpoint(one, prevent_cse=False), group.astype(np.int32)))
    return jax.tree.map(lambda *x: jnp.concatenate(x)[place], *parts)


def one_size_at_a_time(draw: Draw, lams: Array, ps: tuple[int, ...]) -> Cells:
    def errors(problem: Problem) -> Cells:
        test = draw.test.leading(problem.shape[1])
        return exact_errors(regress(problem, draw.mean), lams[:, None, None], draw.noise_var, test)

    return for_each_size(errors, draw.problem, ps)

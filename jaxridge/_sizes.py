"""Visit the first p columns of a design, for each of several p."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._centring import Table
from jaxridge._factor import factored
from jaxridge._linalg import matmul, pad_to
from jaxridge._plan import Plan
from jaxridge._problem import Problem
from jaxridge._triangle import Factors, Triangle
from jaxridge._updates import by_updates


def leading_columns(problem: Problem, p: int) -> Problem:
    X, tikhonov = jax.tree.map(lambda x: x[..., :p], (problem.X, problem.tikhonov))
    return replace(problem, X=X, tikhonov=tikhonov)


def zeroed_from(problem: Problem, p: Array) -> Problem:
    """The first p columns, for a traced p."""
    kept = jnp.arange(problem.shape[1], dtype=p.dtype)[None] < p
    X, gamma = jax.tree.map(lambda x: jnp.where(kept, x, 0), problem.X), problem.tikhonov
    if gamma is not None and gamma.ndim == 2:
        gamma = jnp.where(kept, gamma, 0)
    return replace(problem, X=X, tikhonov=gamma)


def for_each_size(
    fn: Callable[[Problem, Array], Any], problem: Problem, ps: Sequence[int], widths: int = 1
) -> Any:
    """Stack `fn(first p columns, place of p)` over `ps`.

    Later columns are set to zero, up to one of a few `widths`, so that code is not compiled per p.
    """
    sizes = np.array(ps, np.int32)
    order, parts = np.argsort(sizes).astype(np.int32), []
    for places in np.array_split(order, min(widths, len(order))):
        narrow = leading_columns(problem, int(sizes[places[-1]]))

        def one(size: tuple[Array, Array], narrow: Problem = narrow) -> Any:
            return fn(zeroed_from(narrow, size[0]), size[1])

        parts.append(lax.map(jax.checkpoint(one, prevent_cse=False), (sizes[places], places)))
    return jax.tree.map(lambda *x: jnp.concatenate(x)[np.argsort(order)], *parts)


def _by_factoring(
    triangle: Triangle,
    F: Array,
    penalty: Problem,
    stages: tuple[tuple[int, ...], ...],
    visit: Callable[[Factors], Any],
) -> Any:
    """What `by_updates` gives, from one factorisation for each p, and for any `penalty`."""
    rank, P = triangle.X.shape
    found = []
    for ps in stages:
        m, rows = min(ps[-1], rank), Table(triangle.X[: ps[-1]])
        narrow = leading_columns(replace(penalty, X=rows, weights=None, intercept="none"), ps[-1])

        def one(p: Array, narrow: Problem = narrow, m: int = m) -> Any:
            design, width = factored(zeroed_from(narrow, p)), narrow.shape[1]
            maps, basis = design.maps(), design.basis
            parts: Sequence[Array] = basis.alive, basis.root_stiffness, maps.write, maps.right
            parts = tuple(
                jnp.where(jnp.broadcast_to(basis.alive > 0, x.shape), x, 0) for x in parts
            )
            if len(basis.alive) > m:
                parts = tuple(x[..., jnp.argsort(-basis.alive)[:m]] for x in parts)
            alive, roots, left, right = parts
            left, kept = pad_to(left, rank), jnp.arange(width, dtype=p.dtype)[:, None] < p
            along = matmul(left.T, triangle.y)
            unreached = ((triangle.y - matmul(left, along)) ** 2).sum(0)
            tested = matmul(F[: len(F) - P + width, :width], jnp.where(kept, right, 0))
            return visit(Factors(alive, roots, along, unreached, tested, left))

        found.append(lax.map(one, np.array(ps, np.int32)))
    return jax.tree.map(lambda *x: jnp.concatenate(x), *found)


def visit_factors(
    visit: Callable[[Factors], Any],
    triangle: Triangle,
    F: Array,
    penalty: Problem,
    plan: Plan,
    with_left: bool,
) -> tuple[Any, Array]:
    """Stack `visit(factors)` over the plan's `sizes`, and say whether to doubt it."""
    if plan.direct:
        return _by_factoring(triangle, F, penalty, plan.stages, visit), jnp.asarray(False)
    return by_updates(triangle, F, penalty.tikhonov, plan.stages, visit, with_left)

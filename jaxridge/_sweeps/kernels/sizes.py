"""Visit the first p columns of a design, for each of several p."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.types import PyTree
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows
from jaxridge._linalg.arrays import pad_to
from jaxridge._linalg.products import matmul
from jaxridge._solvers.choose import factored
from jaxridge._sweeps.kernels.plan import Plan
from jaxridge._sweeps.kernels.triangle import Factors, Triangle
from jaxridge._sweeps.kernels.updates import by_updates


def leading_columns(problem: Problem, p: int) -> Problem:
    return replace(
        problem, **jax.tree.map(lambda x: x[..., :p], dict(X=problem.X, penalty=problem.penalty))
    )


def zeroed_from(problem: Problem, p: Array) -> Problem:
    """The first p columns, for a traced p."""
    kept = jnp.arange(problem.shape[1], dtype=p.dtype)[None] < p
    X, penalty = jax.tree.map(lambda x: jnp.where(kept, x, 0), (problem.X, problem.penalty))
    return replace(problem, X=X, penalty=problem.penalty if penalty.is_diagonal else penalty)


def for_each_size(
    fn: Callable[[Problem, Array], PyTree], problem: Problem, ps: Sequence[int], widths: int = 1
) -> PyTree:
    """Stack `fn(first p columns, place of p)` over `ps`.

    Later columns are set to zero, up to one of a few `widths`, so that code is not compiled per p.
    """
    sizes = np.array(ps, np.int32)
    order, parts = np.argsort(sizes).astype(np.int32), []
    for places in np.array_split(order, min(widths, len(order))):
        narrow = leading_columns(problem, int(sizes[places[-1]]))

        def one(size: tuple[Array, Array], narrow: Problem = narrow) -> PyTree:
            return fn(zeroed_from(narrow, size[0]), size[1])

        parts.append(lax.map(jax.checkpoint(one, prevent_cse=False), (sizes[places], places)))
    return jax.tree.map(lambda *x: jnp.concatenate(x)[np.argsort(order)], *parts)


def factors_of(problem: Problem, triangle: Triangle, kept: Array) -> tuple[Factors, Array]:
    """For leading rows of the triangle, but without `tested`; and V/S in the `kept` columns."""
    design, m = factored(problem), min(problem.shape)
    maps, basis = design.maps(), design.basis
    parts = [
        jnp.where(jnp.broadcast_to(basis.alive > 0, x.shape), x, 0)
        for x in (basis.alive, basis.inverse_values, maps.left, maps.right)
    ]
    if len(basis.alive) > m:
        parts = [x[..., jnp.argsort(-basis.alive)[:m]] for x in parts]
    alive, inverse, left, right = parts
    left = pad_to(left, len(triangle.y))
    along = matmul(left.T, triangle.y)
    unreached = ((triangle.y - matmul(left, along)) ** 2).sum(0)
    return Factors(alive, inverse, along, unreached, right, left), jnp.where(
        kept[:, None], right, 0
    )


def _by_factoring(
    triangle: Triangle,
    F: Array,
    problem: Problem,
    stages: tuple[tuple[int, ...], ...],
    visit: Callable[[Factors, Array], PyTree],
) -> PyTree:
    """What `by_updates` gives, from one factorisation for each p, and for any penalty."""
    P, found = triangle.X.shape[1], []
    for ps in stages:
        rows = Rows(triangle.X[: ps[-1]])
        narrow = leading_columns(replace(problem, X=rows, weights=None, intercept="none"), ps[-1])

        def one(p: Array, narrow: Problem = narrow, width: int = ps[-1]) -> PyTree:
            kept = jnp.arange(width, dtype=p.dtype) < p
            factors, right = factors_of(zeroed_from(narrow, p), triangle, kept)
            tested = matmul(F[: len(F) - P + width, :width], right)
            return visit(factors._replace(tested=tested), p)

        found.append(lax.map(one, np.array(ps, np.int32)))
    return jax.tree.map(lambda *x: jnp.concatenate(x), *found)


def visit_factors(
    visit: Callable[[Factors, Array], PyTree],
    triangle: Triangle,
    F: Array,
    problem: Problem,
    plan: Plan,
    with_left: bool,
) -> tuple[PyTree, Array]:
    """Stack `visit(factors, p)` over the plan's `sizes`, and say whether to doubt it."""
    if plan.direct:
        return _by_factoring(triangle, F, problem, plan.stages, visit), jnp.asarray(False)
    return by_updates(triangle, F, problem.penalty.gamma, plan.stages, visit, with_left)

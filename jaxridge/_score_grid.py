"""Leave-one-out and GCV over a grid of (p, λ), to choose a model size from data alone."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge._arguments import FIT, read_lam, read_ps
from jaxridge._basis import Basis
from jaxridge._branching import fall_back
from jaxridge._centring import Table
from jaxridge._checks import checked, is_eager, poison, require_axes
from jaxridge._design import Design
from jaxridge._factor import read_regression
from jaxridge._host import on_cpu
from jaxridge._linalg import matmul, pad_to, weigh
from jaxridge._plan import Plan, make_plan
from jaxridge._problem import Problem
from jaxridge._scores import NOTHING_LEFT, Score, gcv_score, loo_score
from jaxridge._sizes import for_each_size, leading_columns, visit_factors
from jaxridge._slopes import Dials, Extend, Routes
from jaxridge._svd import rounding_of_qr
from jaxridge._triangle import Factors, Triangle, rotate

# Past this many multiply-adds, narrower copies of the design save more than they take to compile.
_WORK_FOR_SEVERAL_WIDTHS = 5e9
# Nor do the updates, unless factoring each p would take this many nanoseconds.
_WORTH_UPDATING = 1e7


def loo_grid(
    X: Any,
    y: Any,
    lams: Any,
    *,
    ps: Any,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """`loo` of the first p columns of `X`, `(n, P)`: `(len(ps), len(lams)) + y.shape[1:]`.

    >>> ridge.loo_grid(X, y, [0.01, 1.0], ps=[1, 3, 5]).shape
    (3, 2)
    """
    return _evaluate(loo_score, X, y, lams, ps, intercept, weights, tikhonov)


def gcv_grid(
    X: Any,
    y: Any,
    lams: Any,
    *,
    ps: Any,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """`gcv` of the first p columns of `X`, `(n, P)`: `(len(ps), len(lams)) + y.shape[1:]`.

    >>> ridge.gcv_grid(X, y, [0.01, 1.0], ps=[1, 3, 5]).shape
    (3, 2)
    """
    return _evaluate(gcv_score, X, y, lams, ps, intercept, weights, tikhonov)


def _evaluate(
    score: Score, X: Any, y: Any, lams: Any, ps: Any, intercept: str, weights: Any, tikhonov: Any
) -> Array:
    if isinstance(X, Design):
        raise ValueError("X is factored, but each p needs factors of its own: pass the array")
    problem, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    lams = read_lam(lams, targets.values.dtype)
    require_axes("lams", lams.shape, "number of λ,")
    inputs = dict(X=problem, y=targets, lam=lams, score=score, ps=read_ps(ps, problem.shape[1]))
    # An eager call compiles the fallbacks only when it meets one.
    if is_eager((problem, targets, lams)):
        scores = _attempt(**inputs, careful=False)
        if np.isfinite(scores).all():
            return scores
    return _defined(**inputs, careful=True)


def _score_grid(
    X: Problem, y: Table, lam: Array, score: Any, ps: tuple[int, ...], careful: bool
) -> Array:
    """Unless `careful`, NaN where a fallback would be needed."""
    score = partial(loo_score, careful=careful) if score is loo_score else score
    X, general = leading_columns(X, max(ps)), partial(_from_designs, score, ps)
    rank, nested = max(X.shape[0] - X.centres, 1), X.tikhonov is None or X.tikhonov.ndim < 2
    plan = make_plan(1, rank, ps, 0, y.as_matrix().shape[1], nested, on_cpu()).in_one_stage()
    dials = dict(lam=lam[None, :, None])
    if plan.direct or plan.repair().cost() < _WORTH_UPDATING:
        scores = general(lambda formula: formula, (X, y), dials)
    else:
        scores = Routes(partial(_from_updates, score, plan, careful), general).cells((X, y), dials)
    return scores.reshape(len(ps), len(lam), *y.values.shape[1:])


_attempt = checked("score", "ps", "careful")(_score_grid)
_defined = checked("score", "ps", "careful", undefined=NOTHING_LEFT)(_score_grid)


def _from_designs(
    score: Score, ps: tuple[int, ...], extend: Extend, data: tuple[Problem, Table], dials: Dials
) -> Any:
    X, y = data

    def size(narrow: Problem, _: Array) -> Any:
        return extend(lambda dials: score(narrow, y, dials["lam"].reshape(-1, 1, 1)))(dials)

    widths = 3 if len(ps) * X.shape[0] * max(ps) ** 2 > _WORK_FOR_SEVERAL_WIDTHS else 1
    return for_each_size(size, X, ps, widths)


def _from_updates(
    score: Score,
    plan: Plan,
    careful: bool,
    extend: Extend,
    data: tuple[Problem, Table],
    dials: Dials,
) -> Any:
    X, y = data
    triangle, rows = rotate(X, y, with_rotation=True), Table(*X.centred(), X.X)

    def visit(factors: Factors) -> Any:
        design = Design(replace(X, X=rows), _basis(factors, triangle, X), X.total_weight())
        return extend(lambda dials: score(design, y, dials["lam"].reshape(-1, 1, 1)))(dials)

    identity = jnp.eye(plan.columns, dtype=X.dtype)
    found, doubtful = visit_factors(visit, triangle, identity, X, plan, with_left=True)
    found = jax.tree.map(plan.in_order, found)
    if not careful:
        return poison(found, ~doubtful)
    redone = partial(_from_designs, score, plan.ps, extend, data, dials)
    return fall_back(doubtful, redone, lambda: found)


def _basis(factors: Factors, triangle: Triangle, X: Problem) -> Basis:
    """It leaves out the null directions, which only derivatives in the data need."""
    assert triangle.rotation is not None and factors.left is not None
    unit, zero = X.total_weight() ** -0.5, jnp.zeros((), X.dtype)
    unweigh = None if X.weights is None else jnp.where(X.weights > 0, X.weights**-0.5, 0)
    return Basis(
        unit * pad_to(factors.tested, X.shape[1])[: X.shape[1]],
        weigh(unweigh, matmul(triangle.rotation, factors.left)),
        None,
        factors.alive,
        unit * factors.root_stiffness,
        zero + rounding_of_qr(X.X.values),
        zero,
        zero,
    )

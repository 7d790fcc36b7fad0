"""Leave-one-out and GCV over a grid of (p, λ), to choose a model size from data alone."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxridge._core.checks import require_axes
from jaxridge._core.fallbacks import fall_back_lazily
from jaxridge._core.host import on_cpu
from jaxridge._core.types import ArrayLike, PyTree
from jaxridge._data.arguments import FIT, read_lam, read_ps
from jaxridge._data.checked import checked
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows
from jaxridge._linalg.arrays import epsilon, pad_to, weigh
from jaxridge._linalg.products import matmul
from jaxridge._linalg.svd import rounding_of_qr
from jaxridge._risk.scores import NOTHING_LEFT, Score, gcv_score, loo_score
from jaxridge._solvers.basis import Basis
from jaxridge._solvers.design import Design
from jaxridge._solvers.factor import DesignLike, read_regression, require_columns
from jaxridge._solvers.primal import PrimalDesign
from jaxridge._sweeps.kernels.plan import Plan, plan_columns
from jaxridge._sweeps.kernels.sizes import for_each_size, leading_columns, visit_factors
from jaxridge._sweeps.kernels.triangle import Factors, Triangle, rotate
from jaxridge._sweeps.slopes import Dials, Extend, Routes

# Past this many multiply-adds, narrower copies of the design save more than they take to compile.
_WORK_FOR_SEVERAL_WIDTHS = 5e9
# Nor do the updates, unless factoring each p would take this many nanoseconds.
_WORTH_UPDATING = 1e7


def loo_grid(
    X: DesignLike,
    y: ArrayLike,
    lams: ArrayLike,
    *,
    ps: ArrayLike,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """`loo` of the first p columns of `X`, `(n, P)`: `(len(ps), len(lams)) + y.shape[1:]`.

    Args:
        X: `(n, P)`.

    >>> ridge.loo_grid(X, y, [0.01, 1.0], ps=[1, 3, 5])
    Array([[6.708, 6.355],
           [2.821, 3.444],
           [0.010, 1.667]], dtype=float32)
    """
    return _evaluate(loo_score, X, y, lams, ps, intercept, weights, tikhonov)


def gcv_grid(
    X: DesignLike,
    y: ArrayLike,
    lams: ArrayLike,
    *,
    ps: ArrayLike,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """`gcv` of the first p columns of `X`, `(n, P)`: `(len(ps), len(lams)) + y.shape[1:]`.

    Args:
        X: `(n, P)`.

    >>> ridge.gcv_grid(X, y, [0.01, 1.0], ps=[1, 3, 5])
    Array([[6.891, 6.404],
           [2.912, 3.308],
           [0.010, 1.489]], dtype=float32)
    """
    return _evaluate(gcv_score, X, y, lams, ps, intercept, weights, tikhonov)


def _evaluate(
    score: Score,
    X: DesignLike,
    y: ArrayLike,
    lams: ArrayLike,
    ps: ArrayLike,
    intercept: str,
    weights: ArrayLike | None,
    tikhonov: ArrayLike | None,
) -> Array:
    if isinstance(X, Design):
        raise ValueError("X is factored, but each p needs factors of its own: pass the array")
    problem, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    lams = read_lam(lams, targets.values.dtype)
    require_axes("lams", lams.shape, "number of λ,")
    require_columns(problem, "a grid over p")
    return _score_grid(
        X=problem, y=targets, lam=lams, score=score, ps=read_ps(ps, problem.shape[1])
    )


@checked("score", "ps", undefined=NOTHING_LEFT)
def _score_grid(X: Problem, y: Rows, lam: Array, score: Score, ps: tuple[int, ...]) -> Array:
    X, general = leading_columns(X, max(ps)), partial(_from_designs, score, ps)
    rank, nested = max(X.shape[0] - X.centres, 1), X.penalty.is_diagonal
    plan = plan_columns(1, rank, ps, 0, y.as_matrix().shape[1], nested, on_cpu()).in_one_stage()
    dials = dict(lam=lam[None, :, None])
    if plan.direct or plan.repair().cost() < _WORTH_UPDATING:
        scores = general(lambda formula: formula, (X, y), dials)
    else:
        scores = Routes(partial(_from_updates, score, plan), general).cells((X, y), dials)
    return scores.reshape(len(ps), len(lam), *y.values.shape[1:])


def _from_designs(
    score: Score, ps: tuple[int, ...], extend: Extend, data: tuple[Problem, Rows], dials: Dials
) -> PyTree:
    X, y = data

    def size(narrow: Problem, _: Array) -> PyTree:
        return extend(lambda dials: score(narrow, y, dials["lam"].reshape(-1, 1, 1)))(dials)

    widths = 3 if len(ps) * X.shape[0] * max(ps) ** 2 > _WORK_FOR_SEVERAL_WIDTHS else 1
    return for_each_size(size, X, ps, widths)


def _from_updates(
    score: Score,
    plan: Plan,
    extend: Extend,
    data: tuple[Problem, Rows],
    dials: Dials,
) -> PyTree:
    X, y = data
    triangle, rows = rotate(X, y, with_rotation=True), Rows(*X.centred(), X.X)

    def visit(factors: Factors, _: Array) -> PyTree:
        total = X.total_weight()
        design = PrimalDesign(replace(X, X=rows), _basis(factors, triangle, X), total, 0 * total)
        return extend(lambda dials: score(design, y, dials["lam"].reshape(-1, 1, 1)))(dials)

    identity = jnp.eye(plan.columns, dtype=X.dtype)
    found, doubtful = visit_factors(visit, triangle, identity, X, plan, with_left=True)
    found = jax.tree.map(plan.in_order, found)
    redone = partial(_from_designs, score, plan.ps, extend, data, dials)
    return fall_back_lazily(doubtful, redone, lambda: found)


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
        unit * factors.inverse_values,
        zero + rounding_of_qr(X.shape, epsilon(zero)),
        zero,
        zero,
    )

"""Choose λ by cross-validation and fit with it, sharing the work between the two."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxridge._arguments import flat_grid
from jaxridge._centring import Rows, Table, median_of_few
from jaxridge._factor import factor
from jaxridge._fit import fit
from jaxridge._fitted import Fit
from jaxridge._folds import Folds, pooled_error
from jaxridge._pooling import pool
from jaxridge._problem import Problem
from jaxridge._root import triangulate
from jaxridge._scores import loo
from jaxridge._splits import FoldPlan
from jaxridge._stream import Stream
from jaxridge._tune import tune

# Both take `(lam, per_target=)`.
_ScoreAndFit = tuple[Callable[..., Array], Callable[..., Fit]]


def _narrowed(problem: Problem) -> Problem:
    """n frozen columns with the inner products of a wide design's rows, so with its scores."""
    rows = problem.X.values
    # Each fit centres its own rows, so any origin serves. An outlier would drag the mean away.
    columns = (rows - median_of_few(rows, problem.weights)[None] if problem.centres else rows).T
    triangle = triangulate(Stream(Rows(columns), Rows(columns[:, :0]), None))[0]
    return replace(problem, X=Table(triangle.T))


def _by_folds(problem: Problem, y: Array, plan: FoldPlan, reused: bool) -> _ScoreAndFit:
    (n, p), total = problem.shape, problem.total_weight()
    folds = Folds(_narrowed(problem) if p > 2 * n else problem, Table(y), plan, total)
    over_splits = folds.stored() if reused else folds.map

    def score(lam: Array, per_target: bool = False) -> Array:
        flat, grid = flat_grid(lam, per_target)
        return pooled_error(over_splits, flat).reshape(grid + y.shape[1:])

    if folds.groups is None:
        X, intercept, weights = problem.X.values, problem.intercept, problem.weights
        return score, partial(fit, X, y, intercept=intercept, weights=weights)
    moments = replace(pool(folds.groups), noise_var=jnp.zeros(y.shape[1:], y.dtype))
    return score, partial(moments.fit, intercept=problem.intercept)


@partial(jax.jit, static_argnames=("intercept", "per_target"))
def select(
    X: Array,
    y: Array,
    lams: Array | None,
    plan: FoldPlan | None,
    intercept: str,
    weights: Array | None,
    per_target: bool,
) -> tuple[Array, Array, Fit]:
    """The best λ, or its place in `lams`, its score, and the fit."""
    if plan is None or plan.leaves_one_out:
        design = factor(X, intercept=intercept, weights=weights)
        methods: _ScoreAndFit = partial(loo, design, y), partial(fit, design, y)
    else:
        methods = _by_folds(
            Problem(Table(X), weights, None, intercept, True), y, plan, lams is None
        )
    score, refit = methods

    def pooled(scores: Array) -> Array:
        return scores if per_target or y.ndim == 1 else scores.mean(-1)

    if lams is None:
        start = jnp.ones(y.shape[1:] if per_target else (), X.dtype)
        best = tune(lambda lam: pooled(score(lam, per_target=per_target)), start)
        return best.lam, best.loss, refit(best.lam, per_target=per_target)
    scores = jnp.nan_to_num(pooled(score(lams)), nan=jnp.inf, posinf=jnp.inf)
    place = jnp.argmin(scores, axis=0)
    return place, scores.min(0), refit(lams[place], per_target=per_target)

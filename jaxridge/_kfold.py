"""Cross-validation over blocks, labelled folds or explicit splits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge._arguments import FIT, flat_grid, read_lam
from jaxridge._centring import Table
from jaxridge._checks import checked, is_traced
from jaxridge._design import Design
from jaxridge._factor import read_regression, searching
from jaxridge._fit import suits_direct_solve
from jaxridge._folds import Folds, pooled_error
from jaxridge._problem import Problem
from jaxridge._refits import Refit, over_refits
from jaxridge._root import half_unit
from jaxridge._scores import loo, loo_predict
from jaxridge._splits import FoldPlan, read_folds

NO_WEIGHT = "some split in folds has no weight to train on, or no split has weight to test on"


def kfold(
    X: Any,
    y: Any,
    lam: Any,
    *,
    folds: Any = 5,
    per_target: bool = False,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """The held-out mean squared error, pooled over rows: `lam.shape + y.shape[1:]`.

    `folds` is a number of contiguous blocks, one label per row, or a sequence of
    `(train, test)` index arrays or masks, such as `forward_splits` makes; it cannot be traced.
    The penalty nλ stays that of the full data, and the intercept is refitted.

    >>> ridge.kfold(X, y, jnp.array([0.01, 1.0]), folds=4).shape
    (2,)
    """
    options: Any = dict(
        per_target=per_target, intercept=intercept, weights=weights, tikhonov=tikhonov
    )
    inputs = _read(X, y, lam, folds, **options)
    if _is_loo(inputs):
        return loo(X, y, lam, **options)
    return _kfold(**inputs, reused=searching.value and is_traced(lam))


def kfold_predict(
    X: Any,
    y: Any,
    lam: Any,
    *,
    folds: Any = 5,
    per_target: bool = False,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """Each row's prediction by the fit that held it out: `lam.shape + y.shape`.

    Arguments are those of `kfold`. A row that no split tests is NaN; none may be tested twice.

    >>> ridge.kfold_predict(X, y, 0.1).shape
    (20,)
    """
    options: Any = dict(
        per_target=per_target, intercept=intercept, weights=weights, tikhonov=tikhonov
    )
    inputs = _read(X, y, lam, folds, **options)
    tested = inputs["plan"].test[inputs["plan"].test >= 0]
    if len(np.unique(tested)) < len(tested):
        raise ValueError("folds test some row more than once, so it has no single prediction")
    return loo_predict(X, y, lam, **options) if _is_loo(inputs) else _kfold_predict(**inputs)


def _read(
    X: Any,
    y: Any,
    lam: Any,
    folds: Any,
    per_target: bool,
    intercept: str,
    weights: Any,
    tikhonov: Any,
) -> dict[str, Any]:
    source, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    lam = read_lam(lam, targets.values.dtype, targets.values.shape[1:] if per_target else None)
    return dict(
        X=source,
        y=targets,
        lam=lam,
        per_target=bool(per_target),
        plan=read_folds(
            folds, source.shape[0], source.shape[1], suits_direct_solve(source.shape, lam)
        ),
    )


def _is_loo(inputs: dict[str, Any]) -> bool:
    """Whether `loo` gives the same from one factorisation. It refuses some unpenalised columns."""
    X = inputs["X"]
    problem = X.problem if isinstance(X, Design) else X
    return inputs["plan"].leaves_one_out and problem.all_penalised


def _unfactored(X: Problem | Design, y: Table) -> tuple[Problem, Table, Array, Array]:
    """The problem, its targets as columns in a safe unit `(q,)`, that unit, and the n of nλ."""
    problem, total = (X.problem, X.total) if isinstance(X, Design) else (X, X.total_weight())
    y = Table(y.values, y.origin).as_matrix()
    unit = half_unit(y.values)
    return problem, jax.tree.map(lambda rows: rows / unit[None], y), unit, total


@checked("per_target", "reused", undefined=NO_WEIGHT)
def _kfold(
    X: Problem | Design, y: Table, lam: Array, per_target: bool, plan: FoldPlan, reused: bool
) -> Array:
    """If `reused`, all splits are factored first, in steps that do not depend on λ."""
    (problem, columns, unit, total), (flat, grid) = _unfactored(X, y), flat_grid(lam, per_target)
    if plan.blocks is None and suits_direct_solve(X.shape, lam) and not reused:
        sums, weights = over_refits(problem, columns, plan, flat, total, Refit.squared_error)
        score = (sums.sum(0) / weights.sum())[None]
    else:
        folds = Folds(problem, columns, plan, total)
        score = pooled_error(folds.stored() if reused else folds.map, flat)
    return (score * unit[None] ** 2).reshape(grid + y.values.shape[1:])


@checked("per_target")
def _kfold_predict(
    X: Problem | Design, y: Table, lam: Array, per_target: bool, plan: FoldPlan
) -> Array:
    (problem, columns, unit, total), (flat, grid) = _unfactored(X, y), flat_grid(lam, per_target)
    if plan.blocks is None and suits_direct_solve(X.shape, lam):
        held_out = over_refits(problem, columns, plan, flat, total, Refit.predict)[:, :, None]
    else:
        held_out = Folds(problem, columns, plan, total).predictions(flat)
    n = len(y.values)
    untested = jnp.full((n, *held_out.shape[2:]), jnp.nan, lam.dtype)
    predictions = untested.at[jnp.where(plan.test < 0, n, plan.test)].set(held_out, mode="drop")
    return (predictions * unit[None, None]).swapaxes(0, 1).reshape(grid + y.values.shape)

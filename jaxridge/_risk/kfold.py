"""Cross-validation over blocks, labelled folds or explicit splits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge._core.checks import is_traced
from jaxridge._core.types import ArrayLike, Inputs
from jaxridge._data.arguments import FIT, flat_grid, read_lam
from jaxridge._data.checked import checked
from jaxridge._data.problem import Problem
from jaxridge._data.root import half_unit
from jaxridge._data.rows import Rows
from jaxridge._data.splits import FoldPlan, FoldsLike, read_folds
from jaxridge._risk.folds import Folds, grid_errors, pooled_error
from jaxridge._risk.refits import Refit, over_refits
from jaxridge._risk.scores import loo, loo_predict
from jaxridge._solvers.choose import is_one_fit, searching
from jaxridge._solvers.design import Design
from jaxridge._solvers.factor import DesignLike, problem_of, read_regression, uncentred

NO_WEIGHT = "some split in folds has no weight to train on, or no split has weight to test on"


def kfold(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    folds: FoldsLike = 5,
    per_target: bool = False,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """The held-out mean squared error, pooled over rows: `lam.shape + y.shape[1:]`.

    `forward_splits` makes `folds` for a time series. They cannot be traced.
    The penalty nλ stays that of the full data, and the intercept is refitted.

    >>> ridge.kfold(X, y, jnp.array([0.01, 1.0]), folds=4)
    Array([0.011, 1.837], dtype=float32)
    """
    options: Inputs = dict(
        per_target=per_target, intercept=intercept, weights=weights, tikhonov=tikhonov
    )
    inputs = _read(X, y, lam, folds, **options)
    if _is_loo(inputs):
        return loo(X, y, lam, **options)
    return _kfold(**inputs, reused=bool(searching.value) and is_traced(lam))


def kfold_predict(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    folds: FoldsLike = 5,
    per_target: bool = False,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Array:
    """Each row's prediction by the fit that held it out: `lam.shape + y.shape`.

    Arguments are those of `kfold`. A row that no split tests is NaN; none may be tested twice.

    >>> ridge.kfold_predict(X, y, 0.1)[:3]
    Array([ 0.146,  0.600, -3.685], dtype=float32)
    """
    options: Inputs = dict(
        per_target=per_target, intercept=intercept, weights=weights, tikhonov=tikhonov
    )
    inputs = _read(X, y, lam, folds, **options)
    tested = inputs["plan"].test[inputs["plan"].test >= 0]
    if len(np.unique(tested)) < len(tested):
        raise ValueError("folds test some row more than once, so it has no single prediction")
    return loo_predict(X, y, lam, **options) if _is_loo(inputs) else _kfold_predict(**inputs)[1]


def _read(
    X: DesignLike,
    y: ArrayLike,
    lam: ArrayLike,
    folds: FoldsLike,
    per_target: bool,
    intercept: str,
    weights: ArrayLike | None,
    tikhonov: ArrayLike | None,
) -> Inputs:
    source, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    lam = read_lam(lam, targets.values.dtype, targets.values.shape[1:] if per_target else None)
    return dict(
        X=source,
        y=targets,
        lam=lam,
        per_target=bool(per_target),
        plan=read_folds(folds, source.shape[0], source.shape[1], _refits(source, lam)),
    )


def _is_loo(inputs: Inputs) -> bool:
    """Whether `loo` gives the same from one factorisation. It refuses some unpenalised columns."""
    return inputs["plan"].leaves_one_out and bool(problem_of(inputs["X"]).penalty.divides)


def _refits(X: Problem | Design, lam: Array) -> bool:
    """Whether a Cholesky factor for each split serves."""
    return is_one_fit(problem_of(X), lam) and not problem_of(X).is_kernel


def _unfactored(X: Problem | Design, y: Rows) -> tuple[Problem, Rows, Array, Array]:
    """The problem, its targets as columns in a safe unit `(q,)`, that unit, and the n of nλ."""
    problem, total = uncentred(X), X.total if isinstance(X, Design) else X.total_weight()
    y = Rows(y.values, y.origin).as_matrix()
    unit = half_unit(y.values)
    return problem, jax.tree.map(lambda rows: rows / unit[None], y), unit, total


@checked("per_target", "reused", undefined=NO_WEIGHT)
def _kfold(
    X: Problem | Design, y: Rows, lam: Array, per_target: bool, plan: FoldPlan, reused: bool
) -> Array:
    """If `reused`, all splits are factored first, in steps that do not depend on λ."""
    (problem, columns, unit, total), (flat, grid) = _unfactored(X, y), flat_grid(lam, per_target)
    if plan.blocks is None and _refits(X, lam) and not reused:
        sums, weights = over_refits(problem, columns, plan, flat, total, Refit.squared_error)
        score = (sums.sum(0) / weights.sum())[None]
    elif reused:
        score = pooled_error(Folds(problem, columns, plan, total).stored(), flat)
    else:
        score = grid_errors(problem, columns, plan, flat, total)
    return (score * unit[None] ** 2).reshape(grid + y.values.shape[1:])


@checked("per_target")
def _kfold_predict(
    X: Problem | Design, y: Rows, lam: Array, per_target: bool, plan: FoldPlan
) -> tuple[Array, Array]:
    """First the sum over the tested rows, in which alone a NaN asks for a fallback."""
    (problem, columns, unit, total), (flat, grid) = _unfactored(X, y), flat_grid(lam, per_target)
    if plan.blocks is None and _refits(X, lam):
        held_out = over_refits(problem, columns, plan, flat, total, Refit.predict)[:, :, None]
    else:
        held_out = Folds(problem, columns, plan, total).predictions(flat)
    n = len(y.values)
    untested = jnp.full((n, *held_out.shape[2:]), jnp.nan, lam.dtype)
    predictions = untested.at[jnp.where(plan.test < 0, n, plan.test)].set(held_out, mode="drop")
    tested = jnp.where((plan.test < 0)[..., None, None], 0, held_out).sum()
    return tested, (predictions * unit[None, None]).swapaxes(0, 1).reshape(grid + y.values.shape)

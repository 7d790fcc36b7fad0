"""Cross-validation over blocks, labelled folds or explicit splits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._centring import Table
from jaxridge._checks import checked
from jaxridge._chunks import map_penalties
from jaxridge._design import Design, factored, read_regression
from jaxridge._fit import fit
from jaxridge._fitted import Fit
from jaxridge._linalg import einsum, matmul
from jaxridge._moments import Moments, moments_of, pool, training_design
from jaxridge._problem import FIT, Problem, flat_grid, read_lam
from jaxridge._root import Root, triangulate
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
    return _kfold(**_read(X, y, lam, folds, per_target, intercept, weights, tikhonov))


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
    inputs = _read(X, y, lam, folds, per_target, intercept, weights, tikhonov)
    tested = inputs["plan"].test[inputs["plan"].test >= 0]
    if len(np.unique(tested)) < len(tested):
        raise ValueError("folds test some row more than once, so it has no single prediction")
    return _kfold_predict(**inputs)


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
        plan=read_folds(folds, *source.shape),
    )


class _Trained(NamedTuple):
    """One split's fit, for any λ."""

    design: Design
    along: Array
    centre_x: Array
    centre_y: Array
    # Turns λ into this design's a, holding the full data's penalty fixed.
    scale: Array

    def solve(self, lam: Array) -> Array:
        return self.design.inverse(self.design.maps(), self.scale * lam).solve(self.along)


class _HeldOut(NamedTuple):
    """A split's test rows in the basis of its fit, weighted to sum rather than average."""

    trained: _Trained
    test: Root
    factor: Array
    weight: Array

    def squared_error(self, lam: Array) -> Array:
        def chunk(lam: Array) -> Array:
            return self.test.squared_error(self.trained.solve(lam))

        return self.factor * map_penalties(chunk, lam, self.test.y.size + self.trained.along.size)


class _Folds:
    """The data of a cross-validation. A `lam`, if given, is the only one that it will serve."""

    def __init__(self, X: Problem | Design, y: Table, plan: FoldPlan, lam: Array | None) -> None:
        self.problem = X.problem if isinstance(X, Design) else X
        self.total = X.total if isinstance(X, Design) else X.total_weight()
        self.y, self.plan, self.lam = y.as_matrix(), plan, lam
        self.groups = None
        if plan.groups is not None:
            self.groups = lax.map(
                lambda rows: moments_of(*self.take(rows), 0 * self.total), plan.groups
            )

    def take(self, rows: Array) -> tuple[Table, Table, Array]:
        x, y = (table._replace(values=table.values[rows]) for table in (self.problem.X, self.y))
        weights = (rows >= 0).astype(self.total.dtype)
        return (
            x,
            y,
            weights if self.problem.weights is None else weights * self.problem.weights[rows],
        )

    def train(self, rows: Array) -> _Trained:
        problem = self.problem
        if self.groups is None:
            x, y, weights = self.take(rows)
            ratio = self.total / weights.sum()
            plain = problem.weights is None and self.plan.equal_trains
            design = factored(
                replace(problem, X=x, weights=None if plain else weights),
                None if self.lam is None else ratio * self.lam,
            )
            columns, centre_y = design.centred_targets(y)
            parts = design, matmul(design.maps().read.T, columns), design.centre, centre_y
        else:
            moments = pool(
                replace(self.groups, count=self.groups.count * rows.astype(self.total.dtype))
            )
            ratio = self.total / moments.count
            options = problem.intercept, problem.tikhonov, problem.all_penalised
            parts = training_design(
                moments, *options, None if self.lam is None else ratio * self.lam
            )
        design, along, centre_x, centre_y = parts
        kept = int(problem.intercept == "fit")
        # A split without weight has an infinite ratio, and gives NaN.
        return _Trained(
            design, along, kept * centre_x, kept * centre_y, (ratio + 0 * ratio) * design.total
        )

    def hold_out(self, train: Array, test: Array | Moments) -> _HeldOut:
        trained = self.train(train)
        if isinstance(test, Moments):
            root, factor, weight = (
                test.about(trained.centre_x, trained.centre_y),
                test.count,
                test.count,
            )
        else:
            x, y, weights = self.take(test)
            targets = y.relative_to(trained.centre_y)
            root = Root(
                x.relative_to(trained.centre_x), targets, jnp.zeros_like(targets[0]), weights
            )
            factor, weight = jnp.ones_like(self.total), weights.sum()
        return _HeldOut(trained, root.in_basis(trained.design.maps().right), factor, weight)

    def map(self, fn: Callable[[_HeldOut], Any]) -> Any:
        splits = self.plan.train, self.groups if self.plan.groups_are_tests else self.plan.test
        return lax.map(
            jax.checkpoint(lambda split: fn(self.hold_out(*split)), prevent_cse=False), splits
        )


def _pooled(over_splits: Callable, lam: Array, per_target: bool, targets: tuple[int, ...]) -> Array:
    flat, grid = flat_grid(lam, per_target)
    sums, weights = over_splits(lambda split: (split.squared_error(flat), split.weight))
    return (sums.sum(0) / weights.sum()).reshape(grid + targets)


@checked("per_target", undefined=NO_WEIGHT)
def _kfold(X: Problem | Design, y: Table, lam: Array, per_target: bool, plan: FoldPlan) -> Array:
    return _pooled(_Folds(X, y, plan, lam).map, lam, per_target, y.values.shape[1:])


@checked("per_target")
def _kfold_predict(
    X: Problem | Design, y: Table, lam: Array, per_target: bool, plan: FoldPlan
) -> Array:
    (flat, grid), n = flat_grid(lam, per_target), len(y.values)

    def predict(split: _HeldOut) -> Array:
        varying = einsum("mk,lkq->mlq", split.test.x, split.trained.solve(flat))
        return varying + split.trained.centre_y.sum(0)[None, None]

    held_out = lax.collapse(
        _Folds(X, y, replace(plan, groups_are_tests=False), lam).map(predict), 0, 2
    )
    rows = jnp.where(plan.test < 0, n, plan.test).ravel()
    predictions = (
        jnp.full((n, *held_out.shape[1:]), jnp.nan, lam.dtype).at[rows].set(held_out, mode="drop")
    )
    return predictions.swapaxes(0, 1).reshape(grid + y.values.shape)


def _narrowed(problem: Problem) -> Problem:
    """n frozen columns with the inner products of a wide design's rows, so with its scores."""
    rows = problem.centred()[0]
    # A constant column, which each fit centres away, keeps the centred rows independent.
    lift = jnp.full_like(rows[:, :1], int(problem.centres) * jnp.sqrt((rows**2).sum()) / len(rows))
    columns = jnp.concatenate([rows, lift], 1).T
    return replace(problem, X=Table(triangulate(columns, columns[:, :0])[0].T))


def fold_scorer(
    X: Array, y: Array, plan: FoldPlan, intercept: str, weights: Array | None, reused: bool
) -> tuple[Callable[..., Array], Callable[..., Fit]]:
    """`kfold` and `fit` as functions of `(lam, per_target=)` that share their work.

    If the score will be `reused`, every split's factors are kept.
    """
    problem = Problem(Table(X), weights, None, intercept, True)
    folds = _Folds(_narrowed(problem) if X.shape[1] > 2 * len(X) else problem, Table(y), plan, None)
    over_splits: Callable = (
        partial(lax.map, xs=folds.map(lambda split: split)) if reused else folds.map
    )

    def score(lam: Array, per_target: bool = False) -> Array:
        return _pooled(over_splits, lam, per_target, y.shape[1:])

    if folds.groups is None:
        return score, partial(fit, X, y, intercept=intercept, weights=weights)
    moments = replace(pool(folds.groups), noise_var=jnp.zeros(y.shape[1:], y.dtype))
    return score, partial(moments.fit, intercept=intercept)

"""Cross-validation over blocks, labelled folds or explicit splits."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._centring import Table
from jaxridge._checks import checked, is_traced, require_count
from jaxridge._chunks import map_penalties
from jaxridge._design import Design, factored, read_regression
from jaxridge._linalg import einsum, matmul
from jaxridge._moments import moments_of, pool, training_design
from jaxridge._problem import FIT, Problem, flat_grid, read_lam
from jaxridge._root import Root

Split = tuple[np.ndarray, np.ndarray]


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
    inputs, splits = _read(X, y, lam, folds, per_target, intercept, weights, tikhonov)
    return _kfold(**inputs, plan=_plan(splits, *inputs["X"].shape))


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
    inputs, splits = _read(X, y, lam, folds, per_target, intercept, weights, tikhonov)
    tested = np.concatenate([test for _, test in splits])
    if len(np.unique(tested)) < len(tested):
        raise ValueError("folds test some row more than once, so it has no single prediction")
    return _kfold_predict(**inputs, plan=_plan(splits, *inputs["X"].shape))


def forward_splits(n: int, folds: int = 5, *, gap: int = 0) -> list[Split]:
    """Splits for a time series: each block is tested on a fit to the rows before it.

    The last `folds` blocks of `n // (folds + 1)` rows are tested, and the `gap` rows just before
    a block are left out of its fit.

    >>> ridge.forward_splits(9, 2, gap=1)
    [(array([0, 1]), array([3, 4, 5])), (array([0, 1, 2, 3, 4]), array([6, 7, 8]))]
    """
    n, folds, gap = require_count("n", n), require_count("folds", folds), require_count("gap", gap, 0)
    size = n // (folds + 1)
    if size == 0 or n - folds * size <= gap:
        raise ValueError(f"{n} rows are too few for {folds} forward folds with a gap of {gap}")
    starts = range(n - folds * size, n, size)
    return [(np.arange(start - gap), np.arange(start, start + size)) for start in starts]


def _read(
    X: Any, y: Any, lam: Any, folds: Any, per_target: bool, intercept: str, weights: Any, tikhonov: Any
) -> tuple[dict[str, Any], list[Split]]:
    source, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    lam = read_lam(lam, targets.values.dtype, targets.values.shape[1:] if per_target else None)
    inputs = dict(X=source, y=targets, lam=lam, per_target=bool(per_target))
    return inputs, _read_splits(folds, source.shape[0])


def _read_splits(folds: Any, n: int) -> list[Split]:
    if is_traced(folds):
        raise ValueError("folds must be concrete, since they fix shapes: close over them under jit")
    if not np.iterable(folds):
        count = require_count("folds", folds, 2)
        if count > n:
            raise ValueError(f"folds is {count}, but X has only {n} rows")
        folds = np.repeat(np.arange(count), n // count + (np.arange(count) < n % count))
    elif not hasattr(folds, "shape"):
        folds = list(folds)
    if len(folds) and np.iterable(first := next(iter(folds))) and not isinstance(first, str):
        return [_read_split(split, n) for split in folds]
    labels = np.asarray(folds)
    if labels.shape != (n,):
        raise ValueError(f"folds has shape {labels.shape}, but X has {n} rows, so labels must be ({n},)")
    if (labels != labels).any():
        raise ValueError("folds holds NaN, which labels no fold")
    distinct = np.unique(labels)
    if len(distinct) < 2:
        raise ValueError("folds has a single label, which leaves nothing to train on")
    return [(np.flatnonzero(labels != label), np.flatnonzero(labels == label)) for label in distinct]


def _read_split(split: Any, n: int) -> Split:
    if len(split) != 2:
        raise ValueError(f"each split in folds must be a pair (train, test), not {len(split)} items")
    sides = []
    for side in map(np.asarray, split):
        if side.dtype == bool and side.shape == (n,):
            side = np.flatnonzero(side)
        if side.size == 0:
            raise ValueError("a split in folds has an empty train or test set")
        if side.ndim != 1 or side.dtype.kind not in "iu" or side.min() < 0 or side.max() >= n:
            raise ValueError(f"splits in folds must hold row numbers from 0 to {n - 1}, or masks ({n},)")
        sides.append(side)
    return sides[0], sides[1]


class _Plan(NamedTuple):
    """Row numbers, padded with −1 to one length."""

    test: Array  # (splits, rows)
    # (splits, rows) to fit on; or, with `groups`, (splits, groups) of how often each is used.
    train: Array
    # (groups, rows) that every split treats alike, so each is reduced to its moments once.
    groups: Array | None
    # Whether the groups are the test sets.
    groups_are_tests: tuple[()] | None = None


def _padded(indices: list[np.ndarray]) -> Any:
    table = np.full((len(indices), max(map(len, indices))), -1, np.int32)
    for row, values in zip(table, indices, strict=True):
        row[: len(values)] = values
    return table


def _plan(splits: list[Split], n: int, p: int) -> _Plan:
    test = _padded([test for _, test in splits])
    if n >= 2 * p * len(splits):
        uses = np.stack([np.bincount(train, minlength=n) for train, _ in splits]).astype(np.int32)
        group_of_row = np.zeros(n, np.int64)
        for use in uses:
            group_of_row = np.unique(group_of_row * (use.max() + 1) + use, return_inverse=True)[1]
        count = group_of_row.max() + 1
        if n >= 2 * p * count and count * np.bincount(group_of_row).max() <= 3 * n:
            first_rows = np.sort(np.unique(group_of_row, return_index=True)[1])
            groups = _padded([np.flatnonzero(group_of_row == group_of_row[i]) for i in first_rows])
            return _Plan(test, uses[:, first_rows], groups, () if np.array_equal(groups, test) else None)  # type: ignore[arg-type]
    return _Plan(test, _padded([train for train, _ in splits]), None)


class _Fold(NamedTuple):
    design: Design
    along: Array
    centre_x: Array
    centre_y: Array
    a: Array


def _over_folds(X: Problem | Design, y: Table, lam: Array, plan: _Plan, use: Any) -> Any:
    """Stack `use(fold, test, take)` over the splits; `take` gathers rows and their weights."""
    problem = X.problem if isinstance(X, Design) else X
    total = X.total if isinstance(X, Design) else problem.total_weight()
    y, options = y.as_matrix(), (problem.tikhonov, problem.all_penalised)

    def take(index: Array) -> tuple[Table, Table, Array]:
        weights = (index >= 0).astype(lam.dtype)
        rows = (table._replace(values=table.values[index]) for table in (problem.X, y))
        return *rows, weights if problem.weights is None else weights * problem.weights[index]  # type: ignore[return-value]

    groups = None
    if plan.groups is not None:
        groups = lax.map(lambda index: moments_of(*take(index), jnp.zeros_like(lam[0, 0, 0])), plan.groups)

    def train(rows: Array) -> _Fold:
        if groups is not None:
            moments = pool(replace(groups, count=groups.count * rows.astype(lam.dtype)))
            own_lam = total * lam / moments.count
            return _Fold(*training_design(moments, problem.intercept, *options, own_lam), own_lam)
        x, targets, weights = take(rows)
        design = factored(replace(problem, X=x, weights=weights), total * lam / weights.sum())
        columns, centre_y = design.centred_targets(targets)
        a = total * lam * (design.total / design.total)  # NaN if the split has no weight
        return _Fold(design, matmul(design.maps().read.T, columns), design.centre, centre_y, a)

    @jax.checkpoint
    def one(split: tuple[Array, Array, Any]) -> Any:
        fold = train(split[0])
        if problem.intercept != "fit":
            fold = fold._replace(centre_x=0 * fold.centre_x, centre_y=0 * fold.centre_y)
        return use(fold, take(split[1]), split[2])

    return lax.map(one, (plan.train, plan.test, None if plan.groups_are_tests is None else groups))


NO_WEIGHT = "some split in folds has no weight to train on, or no split has weight to test on"


@checked("per_target", undefined=NO_WEIGHT)
def _kfold(X: Problem | Design, y: Table, lam: Array, per_target: bool, plan: _Plan) -> Array:
    flat, grid = flat_grid(lam, per_target)

    def score(fold: _Fold, rows: tuple[Table, Table, Array], moments: Any) -> tuple[Array, Array]:
        if moments is None:
            x, targets = rows[0].relative_to(fold.centre_x), rows[1].relative_to(fold.centre_y)
            test, count, scale = Root(x, targets, jnp.zeros_like(targets[0]), rows[2]), rows[2].sum(), 1
        else:
            test, count, scale = moments.about(fold.centre_x, fold.centre_y), moments.count, moments.count
        maps = fold.design.maps()
        test = test.in_basis(maps.right)

        def chunk(a: Array) -> Array:
            return test.squared_error(fold.design.inverse(maps, a).solve(fold.along))

        return scale * map_penalties(chunk, fold.a, test.y.size + fold.along.size), count

    sums, counts = _over_folds(X, y, flat, plan, score)
    return (sums.sum(0) / counts.sum()).reshape(grid + y.values.shape[1:])


@checked("per_target")
def _kfold_predict(X: Problem | Design, y: Table, lam: Array, per_target: bool, plan: _Plan) -> Array:
    flat, grid = flat_grid(lam, per_target)

    def predict(fold: _Fold, rows: tuple[Table, Table, Array], _: Any) -> Array:
        maps = fold.design.maps()
        x = matmul(rows[0].relative_to(fold.centre_x), maps.right)
        varying = einsum("mk,lkq->mlq", x, fold.design.inverse(maps, fold.a).solve(fold.along))
        return varying + fold.centre_y.sum(0)[None, None]

    held_out = lax.collapse(_over_folds(X, y, flat, plan, predict), 0, 2)
    n = len(y.values)
    rows = jnp.where(plan.test < 0, n, plan.test).ravel()
    predictions = jnp.full((n, *held_out.shape[1:]), jnp.nan, lam.dtype).at[rows].set(held_out, mode="drop")
    return predictions.swapaxes(0, 1).reshape(grid + y.values.shape)

"""Read the folds of a cross-validation, on the host, into index tables of fixed shape."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from jax import Array

from jaxridge._checks import is_traced, require_count
from jaxridge._results import pytree, static_field

Split = tuple[np.ndarray, np.ndarray]


@pytree
class FoldPlan:
    """Row numbers, padded with −1 to one length."""

    test: Array  # (splits, rows)
    # (splits, rows) to fit on; or, with `groups`, (splits, groups) of how often each is used.
    train: Array
    # (groups, rows) that every split treats alike, so each is reduced to its moments once.
    groups: Array | None = None
    groups_are_tests: bool = static_field(default=False)
    # Whether `train` lists rows and needs no padding.
    equal_trains: bool = static_field(default=False)


def forward_splits(n: int, folds: int = 5, *, gap: int = 0) -> list[Split]:
    """Splits for a time series: each block is tested on a fit to the rows before it.

    The last `folds` blocks of `n // (folds + 1)` rows are tested, and the `gap` rows just before
    a block are left out of its fit.

    >>> ridge.forward_splits(9, 2, gap=1)
    [(array([0, 1]), array([3, 4, 5])), (array([0, 1, 2, 3, 4]), array([6, 7, 8]))]
    """
    n, folds = require_count("n", n), require_count("folds", folds)
    gap = require_count("gap", gap, 0)
    size = n // (folds + 1)
    if size == 0 or n - folds * size <= gap:
        raise ValueError(f"{n} rows are too few for {folds} forward folds with a gap of {gap}")
    starts = range(n - folds * size, n, size)
    return [(np.arange(start - gap), np.arange(start, start + size)) for start in starts]


def read_folds(folds: Any, n: int, p: int) -> FoldPlan:
    return (_plan_of_count if type(folds) is int else _plan)(folds, n, p)


def _plan(folds: Any, n: int, p: int) -> FoldPlan:
    splits = _read_splits(folds, n)
    test = _padded([test for _, test in splits])
    if n >= p * len(splits):
        uses: Any = np.array([np.bincount(train, minlength=n) for train, _ in splits], np.int32)
        group_of_row = np.zeros(n, np.int64)
        for use in uses:
            group_of_row = np.unique(group_of_row * (use.max() + 1) + use, return_inverse=True)[1]
        count = group_of_row.max() + 1
        if n >= p * count and count * np.bincount(group_of_row).max() <= 8 * n:
            first_rows = np.sort(np.unique(group_of_row, return_index=True)[1])
            groups = _padded([np.flatnonzero(group_of_row == group_of_row[i]) for i in first_rows])
            return FoldPlan(test, uses[:, first_rows], groups, np.array_equal(groups, test))
    train = _padded([train for train, _ in splits])
    return FoldPlan(test, train, equal_trains=bool((train >= 0).all()))


_plan_of_count = lru_cache(maxsize=4)(_plan)


def _padded(indices: list[np.ndarray]) -> Any:
    table = np.full((len(indices), max(map(len, indices))), -1, np.int32)
    for row, values in zip(table, indices, strict=True):
        row[: len(values)] = values
    return table


def _read_splits(folds: Any, n: int) -> list[Split]:
    folds = list(folds) if isinstance(folds, Iterator) else folds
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
        raise ValueError(
            f"folds has shape {labels.shape}, but X has {n} rows, so labels must be ({n},)"
        )
    if (labels != labels).any():
        raise ValueError("folds holds NaN, which labels no fold")
    distinct = np.unique(labels)
    if len(distinct) < 2:
        raise ValueError("folds has a single label, which leaves nothing to train on")
    return [
        (np.flatnonzero(labels != label), np.flatnonzero(labels == label)) for label in distinct
    ]


def _read_split(split: Any, n: int) -> Split:
    if len(split) != 2:
        raise ValueError(
            f"each split in folds must be a pair (train, test), not {len(split)} items"
        )
    sides = []
    for side in map(np.asarray, split):
        if side.dtype == bool and side.shape == (n,):
            side = np.flatnonzero(side)
        if side.size == 0:
            raise ValueError("a split in folds has an empty train or test set")
        if side.ndim != 1 or side.dtype.kind not in "iu" or side.min() < 0 or side.max() >= n:
            raise ValueError(
                f"splits in folds must hold row numbers from 0 to {n - 1}, or masks ({n},)"
            )
        sides.append(side)
    return sides[0], sides[1]

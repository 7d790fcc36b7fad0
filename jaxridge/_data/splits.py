"""Read the folds of a cross-validation, on the host, into index tables of fixed shape."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxridge._core.checks import is_traced, require_count
from jaxridge._core.pytrees import pytree, static_field
from jaxridge._core.types import ArrayLike

Split = tuple[np.ndarray, np.ndarray]
# A number of blocks, a label for each row, or pairs of training and test rows.
type FoldsLike = int | ArrayLike | Iterable[Sequence[ArrayLike]]

# Up to this many folds, work that grows with the square of their number does not show.
_FEW_FOLDS = 64
# A fit to this many rows per column costs about as much as one to merged moments.
_ROWS_PER_COLUMN = 16
# How many times its rows a table may hold, with its padding.
_MOST_PADDING = 8
# Multiply-adds from which merging moments earns its compilation: for a grid, and at a single λ.
_LEAST_WORK = 1e9, 2e7


@pytree
class FoldPlan:
    """Row numbers, padded with −1 to one length."""

    test: Array  # (splits, rows)
    # (splits, rows) to fit on; or, with `groups`, (splits, groups) of how often each is used;
    # or, with `blocks`, (splits, 2): the start and stop of the places in them that are left out.
    train: Array
    # (groups, rows) that every split treats alike, so each is reduced to its moments once.
    groups: Array | None = None
    # (blocks, rows): all rows, fold after fold, when the folds are many.
    blocks: Array | None = None
    groups_are_tests: bool = static_field(default=False)
    # Whether `train` lists rows and needs no padding.
    equal_trains: bool = static_field(default=False)
    # Whether there are many folds, and each row is one of them.
    leaves_one_out: bool = static_field(default=False)


class _Partition(NamedTuple):
    """Folds that share no row, each tested on a fit to all other rows."""

    order: np.ndarray  # the rows, fold after fold, and then any that are never tested
    sizes: np.ndarray

    def tests(self) -> list[np.ndarray]:
        return np.split(self.order, self.sizes.cumsum())[:-1]


def forward_splits(n: int, folds: int = 5, *, gap: int = 0) -> list[Split]:
    """Splits for a time series: each block is tested on a fit to the rows before it.

    The last `folds` blocks of `n // (folds + 1)` rows are tested, and the `gap` rows just before
    a block are left out of its fit.

    Args:
        n: The number of rows.
        folds: The number of splits.
        gap: How many rows to skip between training and testing.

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


def read_folds(folds: FoldsLike, n: int, p: int, one_lam: bool = False) -> FoldPlan:
    """With `one_lam` the plan is for `refits` if that is quicker, and then has no `blocks`."""
    if type(folds) is int:
        return _plan_of_count(folds, n, p, one_lam)
    return _plan(folds, n, p, one_lam)


def _plan(folds: FoldsLike, n: int, p: int, one_lam: bool) -> FoldPlan:
    read = _read_splits(folds, n)
    if not isinstance(read, _Partition):
        return _plan_of_splits(read, n, p, one_lam)
    count, most = len(read.sizes), max(_FEW_FOLDS, one_lam * _ROWS_PER_COLUMN * p)
    even = count * read.sizes.max() <= _MOST_PADDING * n
    if count <= most and _worth_grouping(n, p, count, one_lam) and even and read.sizes.sum() == n:
        test = _padded(read.tests())
        uses: Any = 1 - np.eye(count, dtype=np.int32)
        plan = FoldPlan(test, uses, test, groups_are_tests=True)
    elif n <= _ROWS_PER_COLUMN * p or (count <= _FEW_FOLDS and even):
        plan = _plan_of_splits([(_others(test, n), test) for test in read.tests()], n, p, one_lam)
    else:
        plan = _plan_of_blocks(read, n, p)
    return replace(plan, leaves_one_out=count == n > _FEW_FOLDS)


def _worth_grouping(n: int, p: int, splits: int, one_lam: bool) -> bool:
    return n >= p * splits and (
        splits > _FEW_FOLDS or splits * n * p * (p + 16) > _LEAST_WORK[one_lam]
    )


def _plan_of_splits(splits: list[Split], n: int, p: int, one_lam: bool) -> FoldPlan:
    test = _padded([test for _, test in splits])
    if _worth_grouping(n, p, len(splits), one_lam):
        group_of_row = np.zeros(n, np.int64)
        for train, _ in splits:
            use = np.bincount(train, minlength=n)
            group_of_row = np.unique(group_of_row * (use.max() + 1) + use, return_inverse=True)[1]
        count = group_of_row.max() + 1
        if n >= p * count and count * np.bincount(group_of_row).max() <= _MOST_PADDING * n:
            first_rows = np.sort(np.unique(group_of_row, return_index=True)[1])
            groups = _padded([np.flatnonzero(group_of_row == group_of_row[i]) for i in first_rows])
            uses: Any = np.array(
                [np.bincount(train, minlength=n)[first_rows] for train, _ in splits], np.int32
            )
            return FoldPlan(test, uses, groups, groups_are_tests=np.array_equal(groups, test))
    train = _padded([train for train, _ in splits])
    return FoldPlan(test, train, equal_trains=bool((train >= 0).all()))


def _plan_of_blocks(partition: _Partition, n: int, p: int) -> FoldPlan:
    """Tables of about n entries. A large fold is tested in pieces, each a split of its own."""
    order, sizes = partition.order.astype(np.int32), partition.sizes
    width, stops = -(-sizes.sum() // len(sizes)), sizes.cumsum()
    pieces = -(-sizes // width)
    bounds: Any = np.repeat(np.stack([stops - sizes, stops], 1), pieces, 0).astype(np.int32)
    piece = np.arange(len(bounds)) - np.repeat(pieces.cumsum() - pieces, pieces)
    places = (bounds[:, 0] + piece * width)[:, None] + np.arange(width)
    test: Any = np.where(places < bounds[:, 1:], order.take(places, mode="clip"), np.int32(-1))
    # Rounding adds up along the blocks, and each split reads two of them.
    size = max(p, width, math.isqrt(n) // 2)
    blocks: Any = np.pad(order, (0, -n % size), constant_values=-1).reshape(-1, size)
    return FoldPlan(test, bounds, blocks=blocks)


_plan_of_count = lru_cache(maxsize=4)(_plan)


def _padded(indices: list[np.ndarray]) -> Any:
    table = np.full((len(indices), max(map(len, indices))), -1, np.int32)
    for row, values in zip(table, indices, strict=True):
        row[: len(values)] = values
    return table


def _others(rows: np.ndarray, n: int) -> np.ndarray:
    return np.flatnonzero(np.bincount(rows, minlength=n) == 0)


def _read_splits(folds: FoldsLike, n: int) -> list[Split] | _Partition:
    if not np.iterable(folds):
        _require_concrete(folds)
        count = require_count("folds", folds, 2)
        if count > n:
            raise ValueError(f"folds is {count}, but X has only {n} rows")
        return _Partition(np.arange(n), n // count + (np.arange(count) < n % count))
    if not isinstance(folds, Iterator):
        _require_concrete(folds)
    items: Iterator = iter(folds)
    first = next(items, None)
    if np.iterable(first) and not isinstance(first, str):
        return _read_pairs(chain([first], items), n)
    labels = np.asarray(folds if hasattr(folds, "shape") else [first, *items])
    if labels.shape != (n,) or first is None:
        shape = (0,) if first is None else labels.shape
        raise ValueError(f"folds has shape {shape}, but X has {n} rows, so labels must be ({n},)")
    if (labels != labels).any():
        raise ValueError("folds holds NaN, which labels no fold")
    _, fold_of_row, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise ValueError("folds has a single label, which leaves nothing to train on")
    return _Partition(np.argsort(fold_of_row, kind="stable"), sizes)


def _require_concrete(folds: FoldsLike) -> None:
    if is_traced(folds):
        raise ValueError("folds must be concrete, since they fix shapes: close over them under jit")


def _read_pairs(pairs: Iterable, n: int) -> list[Split] | _Partition:
    """One at a time, so that a generator's train sets are not kept if they only say "the rest"."""
    trains, tests = [], []
    for pair in pairs:
        train, test = _read_split(pair, n)
        is_rest = (np.bincount(np.concatenate([train, test]), minlength=n) == 1).all()
        trains.append(None if is_rest else train)
        tests.append(test.copy())  # a view would keep its whole array
    tested = np.concatenate(tests)
    if all(train is None for train in trains) and np.bincount(tested).max() == 1:
        order = np.concatenate([tested, _others(tested, n)])
        return _Partition(order, np.array([len(test) for test in tests]))
    return [
        (_others(test, n) if train is None else train, test)
        for train, test in zip(trains, tests, strict=True)
    ]


def _read_split(split: Sequence, n: int) -> Split:
    _require_concrete(split)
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
        sides.append(side.astype(np.intp, copy=False))
    return sides[0], sides[1]

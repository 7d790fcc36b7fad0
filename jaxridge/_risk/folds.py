"""Cross-validation over a grid of λ: one spectral basis for each split."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import tied_to
from jaxridge._core.checks import poison
from jaxridge._core.types import PyTree
from jaxridge._data.pooling import merge_pair, stacked
from jaxridge._data.problem import Problem
from jaxridge._data.root import Root
from jaxridge._data.rows import Rows
from jaxridge._data.splits import FoldPlan
from jaxridge._data.subsets import rows_to_predict, subset
from jaxridge._estimates.moments import Moments, moments_of
from jaxridge._estimates.population import training_design
from jaxridge._linalg.chunks import map_penalties
from jaxridge._linalg.products import einsum, matmul
from jaxridge._risk.tridiagonal import suits_tridiagonal, tridiagonal_errors
from jaxridge._solvers.choose import regress
from jaxridge._solvers.design import Design

# Beyond this, the parts' rows take too much room to keep for each split.
_MOST_PARTS_STACKED = 10


class HeldOut(NamedTuple):
    """One split's fit for any λ, and its test rows in the basis of that fit."""

    design: Design
    along: Array
    centre_x: Array
    centre_y: Array
    # Turns λ into this design's a. NaN for a split without weight.
    total: Array
    test: Root
    factor: Array  # turns the errors of `test` into a sum
    weight: Array

    def _solve(self, lam: Array) -> Array:
        design, a = self.design.at(lam, self.total)
        return design.pencil(design.maps(), a).solve(self.along)

    def squared_error(self, lam: Array) -> Array:
        """`(L, q)`, summed over the test rows."""
        numbers = self.test.y.size + self.along.size
        errors = map_penalties(lambda lam: self.test.squared_error(self._solve(lam)), lam, numbers)
        return self.factor * errors

    def predict(self, lam: Array, x: Rows) -> Array:
        """`(rows, L, q)`."""
        along = self.design.seen(matmul(x.relative_to(self.centre_x), self.design.maps().right))
        varying = einsum("mk,lkq->mlq", along, self._solve(lam))
        return (varying + self.centre_y[1][None, None]) + self.centre_y[0][None, None]


def _running_moments(blocks: Moments) -> Moments:
    """`(2, blocks)`: the moments of all blocks before each one, and of all those after it."""
    count = len(blocks.count)
    nothing = tied_to(blocks, jax.tree.map(lambda x: jnp.zeros_like(x[0]), blocks))

    def step(seen: Moments, i: Array) -> tuple[Moments, Moments]:
        return merge_pair(seen, jax.tree.map(lambda x: x[i], blocks)), seen

    orders = jnp.stack([jnp.arange(count), jnp.arange(count)[::-1]])
    running = lax.map(lambda order: lax.scan(step, nothing, order)[1], orders)
    return jax.tree.map(lambda x: jnp.stack([x[0], x[1, ::-1]]), running)


class Folds:
    """The data of a cross-validation, with each group or block of rows reduced to its moments.

    A split's moments are always merged from parts. Subtracting a fold from the whole would cancel.
    """

    def __init__(self, problem: Problem, y: Rows, plan: FoldPlan, total: Array) -> None:
        """`total` is the n of the penalty nλ that all splits share."""
        self.problem, self.y, self.plan, self.total = problem, y.as_matrix(), plan, total
        self.groups = None if plan.groups is None else lax.map(self._moments, plan.groups)
        if plan.blocks is not None:
            self.running = _running_moments(lax.map(self._moments, plan.blocks))

    def _moments(self, rows: Array) -> Moments:
        part, y = subset(self.problem, self.y, rows, rows)
        return moments_of(part.X, y, part.weights, jnp.zeros((), part.dtype))

    def _parts(self, train: Array) -> Moments:
        """The batch of moments that a split is fitted to."""
        if self.groups is not None:
            return replace(self.groups, count=self.groups.count * train.astype(self.problem.dtype))
        blocks, (start, stop) = jnp.asarray(self.plan.blocks), train
        size = blocks.shape[1]
        first, last, places = start // size, (stop - 1) // size, jnp.arange(size, dtype=train.dtype)
        before = jnp.where(first * size + places < start, blocks[first], -1)
        after = jnp.where(last * size + places >= stop, blocks[last], -1)
        near = self._moments(jnp.concatenate([before, after]))
        return jax.tree.map(
            lambda far, near: jnp.stack([far[0, first], near, far[1, last]]), self.running, near
        )

    def _hold_out(self, train: Array, test: Array | Moments) -> HeldOut:
        problem = self.problem
        if self.groups is None and self.plan.blocks is None:
            regression = regress(*subset(problem, self.y, train, train, not self.plan.equal_trains))
            design, along = regression.design, regression.along()
            centres = [design.centre, regression.centre_y]
            scale = poison(jnp.ones_like(design.total), design.total > 0)
        else:
            parts = self._parts(train)
            moments = stacked(parts, reduces=len(parts.count) > _MOST_PARTS_STACKED)
            design, along, *centres = training_design(moments, problem.intercept, problem.penalty)
            scale = poison(design.total / moments.count, moments.count > 0)
        centre_x, centre_y = (int(problem.intercept == "fit") * centre for centre in centres)
        if isinstance(test, Moments):
            root, factor, weight = test.about(centre_x, centre_y), test.count, test.count
        else:
            part, y = subset(problem, self.y, test, train)
            x, targets = part.X.relative_to(centre_x), y.relative_to(centre_y)
            root = Root(x, targets, jnp.zeros_like(targets[0]), part.weights)
            factor, weight = jnp.ones_like(scale), part.total_weight()
        root = root.in_basis(design.maps().right)
        root = root._replace(x=design.seen(root.x))
        total = scale * self.total
        return HeldOut(design.slimmed(), along, centre_x, centre_y, total, root, factor, weight)

    def map(self, fn: Callable[[HeldOut], PyTree]) -> PyTree:
        """Stack `fn` over the splits, holding one at a time."""
        splits = self.plan.train, self.groups if self.plan.groups_are_tests else self.plan.test
        one = jax.checkpoint(lambda split: fn(self._hold_out(*split)), prevent_cse=False)
        return lax.map(one, splits)

    def predictions(self, lam: Array) -> Array:
        """`(splits, rows, L, q)`."""

        def one(split: tuple[Array, Array]) -> Array:
            x, finite = rows_to_predict(self.problem, split[1], split[0])
            return jnp.where(finite[:, None, None], self._hold_out(*split).predict(lam, x), jnp.nan)

        return lax.map(jax.checkpoint(one, prevent_cse=False), (self.plan.train, self.plan.test))

    def stored(self) -> Callable[[Callable[[HeldOut], PyTree]], PyTree]:
        """`map`, with every split factored once and kept."""
        return partial(lax.map, xs=self.map(lambda split: split))


def pooled_error(over_splits: Callable[[Callable[[HeldOut], PyTree]], PyTree], lam: Array) -> Array:
    """The mean squared error `(L, q)` over all test rows."""
    sums, weights = over_splits(lambda split: (split.squared_error(lam), split.weight))
    return sums.sum(0) / weights.sum()


def grid_errors(problem: Problem, y: Rows, plan: FoldPlan, lam: Array, total: Array) -> Array:
    """`pooled_error` for a single use."""

    def general(problem: Problem, y: Rows, plan: FoldPlan, lam: Array, total: Array) -> Array:
        return pooled_error(Folds(problem, y, plan, total).map, lam)

    if suits_tridiagonal(problem, y, plan, lam):
        return tridiagonal_errors(problem, y, plan, lam, total, general)
    return general(problem, y, plan, lam, total)

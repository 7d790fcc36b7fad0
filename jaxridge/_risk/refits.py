"""Cross-validation at a single λ: one Cholesky factor for each split."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.checks import poison
from jaxridge._core.types import PyTree
from jaxridge._data.problem import Problem
from jaxridge._data.rows import LazyRows, Rows, pooled_centre
from jaxridge._data.splits import FoldPlan
from jaxridge._data.stream import CrossProducts, Stream
from jaxridge._data.subsets import rows_to_predict, subset
from jaxridge._linalg.arrays import weigh
from jaxridge._linalg.autodiff import graft
from jaxridge._linalg.products import matmul
from jaxridge._solvers.choose import solve_once


class _Groups(NamedTuple):
    """For each group of rows, frozen and about its own mean."""

    weight: Array
    shifts: PyTree
    products: CrossProducts

    @classmethod
    def of(cls, problem: Problem, y: Rows, groups: Array) -> "_Groups":
        def one(rows: Array) -> _Groups:
            part, targets = subset(problem, y, rows, rows)
            stream = part.stream(targets)[0]
            shifts = stream.x.shift, stream.y.shift
            return cls(part.total_weight(), shifts, stream.cross_products())

        problem, y = lax.stop_gradient((problem, y))
        return lax.map(one, groups)

    def join(self, uses: Array, stream: Stream, centres: bool) -> tuple[Stream, CrossProducts]:
        """The products of a split's `stream`, which gets its mean without reading its rows."""
        xx, xy, yy = (
            matmul(uses, x.reshape(len(x), -1)).reshape(x.shape[1:]) for x in self.products
        )
        if not centres:
            return stream, CrossProducts(xx, xy, yy)
        weight = uses * self.weight
        (shift_x, gaps_x), (shift_y, gaps_y) = (
            pooled_centre(shifts, weight / weight.sum()) for shifts in self.shifts
        )
        pulls = weigh(weight, gaps_x).T
        between = matmul(pulls, gaps_x), matmul(pulls, gaps_y), matmul(weight, gaps_y**2)
        assert stream.x.shift is not None and stream.y.shift is not None
        x = stream.x._replace(shift=graft(shift_x, stream.x.shift))
        y = stream.y._replace(shift=graft(shift_y, stream.y.shift))
        return Stream(x, y, stream.weights), CrossProducts(*map(jnp.add, (xx, xy, yy), between))


class Refit(NamedTuple):
    """One split's fit, and its test rows. The shifts are those that centre its training rows."""

    problem: Problem
    y: Rows
    train: Array
    rows: Array
    coef: Array
    shifts: PyTree

    def _varying(self, x: Rows) -> Array:
        rows = x.absolute() if self.shifts is None else LazyRows(x.values, self.shifts[0]).whole()
        return matmul(rows, self.coef)

    def squared_error(self) -> tuple[Array, Array]:
        """The weighted sum `(q,)`, and the sum of the weights."""
        test, y = subset(self.problem, self.y, self.rows, self.train)
        wanted = y.absolute() if self.shifts is None else LazyRows(y.values, self.shifts[1]).whole()
        return weigh(test.weights, (wanted - self._varying(test.X)) ** 2).sum(
            0
        ), test.total_weight()

    def predict(self) -> Array:
        x, finite = rows_to_predict(self.problem, self.rows, self.train)
        predicted = self._varying(x)
        if self.shifts is not None:
            predicted = Rows(predicted + self.shifts[1].sum(0)[None], self.y.origin).absolute()
        return jnp.where(finite[:, None], predicted, jnp.nan)


def over_refits(
    problem: Problem,
    y: Rows,
    plan: FoldPlan,
    lam: Array,
    total: Array,
    fn: Callable[[Refit], PyTree],
) -> PyTree:
    """Stack `fn` over the splits, for columns `y` and the penalty `total`·λ."""
    if plan.groups is not None:
        groups = _Groups.of(problem, y, plan.groups)
        labels = jnp.arange(len(plan.groups), dtype=jnp.int32)[:, None]
        places = jnp.where(plan.groups < 0, len(y.values), plan.groups)
        group_of_row = jnp.zeros(len(y.values), jnp.int32).at[places].set(labels, mode="drop")

    def one(split: tuple[Array, Array]) -> PyTree:
        if plan.groups is None:
            train, targets = subset(problem, y, split[0], split[0], not plan.equal_trains)
            stream, products = train.stream(targets)[0], None
        else:
            uses = split[0].astype(lam.dtype)
            train, targets = replace(problem, weights=weigh(problem.weights, uses[group_of_row])), y
            stream, products = groups.join(uses, train.stream(y)[0], problem.centres)
        # A split without weight gives NaN.
        penalty = poison(lam, train.total_weight() > 0)
        coef = solve_once(train, targets, stream, penalty, total, products)[0][0]
        shifts = (stream.x.shift, stream.y.shift) if problem.intercept == "fit" else None
        return fn(Refit(problem, y, *split, coef, shifts))

    return lax.map(jax.checkpoint(one, prevent_cse=False), (plan.train, plan.test))

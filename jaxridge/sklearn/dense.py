"""Fit and select on dense rows or on a kernel matrix, NumPy in and out."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.utils import assert_all_finite

from jaxridge._core.checks import FLOAT32, poison
from jaxridge._core.fallbacks import DEEPEST, compiles
from jaxridge._core.host import aligned
from jaxridge._data.arguments import flat_grid
from jaxridge._data.checked import checked
from jaxridge._data.kernel import require_kernel
from jaxridge._data.penalty import Penalty
from jaxridge._data.pooling import pool
from jaxridge._data.problem import Problem
from jaxridge._data.root import triangulate
from jaxridge._data.rows import LazyRows, Rows, median_of_few, to_rows
from jaxridge._data.splits import FoldPlan, Split, read_folds
from jaxridge._data.stream import Stream
from jaxridge._estimates.fit import fit_source
from jaxridge._estimates.fitted import Fit, make_fit
from jaxridge._risk.folds import Folds, grid_errors, pooled_error
from jaxridge._risk.left_out import predictions
from jaxridge._risk.scores import NOTHING_LEFT, loo_score
from jaxridge._risk.screening import screened_loo_score, worth_screening
from jaxridge._risk.tridiagonal import suits_tridiagonal
from jaxridge._solvers.choose import Route, choose, factored, forced, regress
from jaxridge._solvers.design import Design
from jaxridge._solvers.dual import DualDesign
from jaxridge._solvers.factor import keeping_rows
from jaxridge._tuning.tune import tune

# Data whose typical entry is within this many powers of two of 1 is not rescaled.
_ORDINARY_EXPONENT = 40
_SAMPLED_ROWS = 16
# Compiling takes far longer than solving a table of up to this size. So it is padded to one of a
# few shapes, which the folds of a cross-validation then share.
_SMALL_TABLE = 2**17
_LEAST_ROWS, _LEAST_COLUMNS, _MOST_COLUMNS_FOR_SVD = 512, 16, 64
_MOST_PADDED_SPLITS = 32


class Solution(NamedTuple):
    """Any axis for a grid of alpha leads."""

    coef: np.ndarray  # (p, q)
    intercept: np.ndarray  # (q,)


class Selection(NamedTuple):
    alpha: np.ndarray  # () or (q,), as is the mean squared error
    error: np.ndarray
    solution: Solution


class Solver(Protocol):
    """Ridge regression on one table with targets `(n, q)`, on scikit-learn's scale."""

    def solve(self, alphas: np.ndarray, per_target: bool = False) -> Solution:
        """For a scalar, a grid `(L,)`, or with `per_target` for `(q,)`."""

    def left_out(self, alphas: np.ndarray) -> np.ndarray:
        """Leave-one-out predictions, `(L, n, q)`."""

    def select(
        self, alphas: np.ndarray | None, splits: "Iterable[Split] | int | None", per_target: bool
    ) -> Selection:
        """By the pooled error of `splits` or of leaving one out, among `alphas` or among all."""


def _in_own_unit(rows: np.ndarray) -> tuple[np.ndarray, float]:
    """Rescaled only as far as both its typical entry and a typical row's largest are extreme."""
    few = np.abs(rows[:: -(-len(rows) // _SAMPLED_ROWS)])
    exponents = []
    for sizes in (few[:, :: -(-few.shape[1] // _SAMPLED_ROWS)], few.max(1)):
        sizes = np.sort(sizes[sizes > 0])
        exponents.append(math.frexp(sizes[len(sizes) // 2])[1] if len(sizes) else 0)
    exponent = sorted([0, *exponents])[1]
    if abs(exponent) <= _ORDINARY_EXPONENT:
        return rows, 1.0
    return np.ldexp(rows, -exponent), 2.0**exponent


def _padded_shape(n: int, p: int, is_kernel: bool) -> tuple[int, int] | None:
    def rounded(size: int, least: int, factor: int = 2) -> int:
        return least if size <= least else rounded(size, least * factor, factor)

    if n * p > _SMALL_TABLE:
        return None
    if is_kernel:
        return (rounded(n, 64),) * 2
    if p <= _MOST_COLUMNS_FOR_SVD:
        return rounded(n, _LEAST_ROWS, 4), rounded(p, _LEAST_COLUMNS)
    return rounded(n, 64), rounded(p, 64)


def _padded(rows: np.ndarray, weights: np.ndarray, columns: int) -> np.ndarray:
    """With the heaviest row in place of those of weight zero, whatever they held."""
    places = np.where(weights > 0, np.arange(len(weights)), weights.argmax())
    padded = np.zeros((len(weights), columns), rows.dtype)
    padded[:, : rows.shape[1]] = rows[places]
    return padded


class Dense:
    """A `Solver`. It works in units in which alpha and the scores fit the precision."""

    def __init__(
        self,
        X: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        centres: bool,
        is_kernel: bool = False,
    ) -> None:
        self.shape, dtype, padded = X.shape, X.dtype, _padded_shape(len(X), X.shape[1], is_kernel)
        self.is_padded, (n, p) = padded is not None, padded or X.shape
        total = float(len(X) if weights is None else weights.sum(dtype=np.float64))
        if self.is_padded:
            weights = np.pad(
                np.ones(len(X), dtype) if weights is None else weights, (0, n - len(X))
            )
        if weights is not None and not weights.all():
            X, y = _padded(X, weights, p), _padded(y, weights, y.shape[1])
            X = _padded(X.T, weights, n) if is_kernel else X
        assert_all_finite(y, input_name="y")
        (X, self.unit_x), (y, self.unit_y) = _in_own_unit(X), _in_own_unit(y)
        self.alpha_per_lam = total * self.unit_x ** (1 if is_kernel else 2)
        self.y, self.origin, _ = to_rows(y, dtype, centres, weights)
        rows, intercept = Rows(aligned(X)), "fit" if centres else "none"
        self.problem = Problem(rows, aligned(weights), Penalty(), intercept, is_kernel)
        if is_kernel:
            with self._settings():
                require_kernel(self.problem)

    @contextmanager
    def _settings(self, selecting: bool = False) -> Iterator[None]:
        """float32 is factored in float64 where scikit-learn does so, and where it costs little."""
        routes: tuple[Route, ...] | None = None
        problem, single = self.problem, self.problem.dtype == FLOAT32
        if not problem.is_kernel and (self.is_padded or (single and selecting)):
            routes = (Route.DOUBLE_CHOLESKY if single else Route.CHOLESKY,)
            # Real tables have dummies and unequal columns, so a Gram matrix would seldom do.
            if not self.is_padded or problem.shape[1] > _MOST_COLUMNS_FOR_SVD:
                routes += (Route.DOUBLE_GRAM if single else Route.GRAM,)
            routes += (Route.SVD,)
        with jax.enable_x64(not single), forced(routes):
            yield

    def _lams(self, alphas: np.ndarray) -> np.ndarray:
        return np.asarray(alphas / self.alpha_per_lam, self.problem.dtype)

    def _absolute(self, predictions: Array) -> np.ndarray:
        shift = 0 if self.origin is None else np.sum(self.origin, 0, np.float64)
        return (np.asarray(predictions) + shift) * self.unit_y

    def _solution(self, fit: Fit) -> Solution:
        # A kernel's null space holds y/alpha, which only magnifies the rounding of K.
        coef = np.reshape(fit.coef if fit.seen is None else fit.seen, fit.coef.shape)
        coef = np.asarray(coef)[..., : self.shape[1], :] * (self.unit_y / self.unit_x)
        return Solution(coef, self._absolute(fit.intercept))

    def solve(self, alphas: np.ndarray, per_target: bool = False) -> Solution:
        with self._settings():
            given = dict(problem=self.problem, y=self.y, lam=self._lams(alphas))
            return self._solution(_solve(**given, per_target=per_target))

    def left_out(self, alphas: np.ndarray) -> np.ndarray:
        with self._settings(selecting=True):
            found = _left_out(problem=self.problem, y=self.y, lam=self._lams(alphas))
        return self._absolute(found)[:, : self.shape[0]]

    def select(
        self, alphas: np.ndarray | None, splits: Iterable[Split] | int | None, per_target: bool
    ) -> Selection:
        plan = None if splits is None else self._plan(splits)
        lams = None if alphas is None else self._lams(alphas)
        with self._settings(selecting=True):
            error, choice, fit = _select(
                problem=self.problem, y=self.y, lams=lams, plan=plan, per_target=per_target
            )
        if alphas is None:
            alpha = np.array(choice, np.float64) * self.alpha_per_lam
        else:
            alpha = alphas[np.asarray(choice, int)]
        return Selection(alpha, np.array(error, np.float64) * self.unit_y**2, self._solution(fit))

    def _plan(self, splits: Iterable[Split] | int) -> FoldPlan:
        n, p = self.problem.shape
        if not self.is_padded:
            return read_folds(splits, n, p)
        # As if the table were square, so that each split lists its rows.
        plan = read_folds(splits, self.shape[0], self.shape[0])
        if len(plan.test) > _MOST_PADDED_SPLITS:
            return plan
        test, train = (
            np.pad(x, ((0, 0), (0, max(n - x.shape[1], 0))), constant_values=-1)
            for x in (plan.test, plan.train)
        )
        return FoldPlan(aligned(test), aligned(train))


@checked("per_target")
def _solve(problem: Problem, y: Array, lam: Array, per_target: bool) -> Fit:
    return fit_source(problem, Rows(y), lam, per_target)


@checked(undefined=NOTHING_LEFT)
def _left_out(problem: Problem, y: Array, lam: Array) -> Array:
    return predictions(problem, Rows(y), flat_grid(lam)[0])


def _narrowed(problem: Problem) -> Problem:
    """n frozen columns with the inner products of a wide design's rows, so with its scores."""
    rows = problem.X.values
    # Each fit centres its own rows, so any origin serves. An outlier would drag the mean away.
    columns = (rows - median_of_few(rows, problem.weights)[None] if problem.centres else rows).T
    triangle = triangulate(Stream(LazyRows(columns), LazyRows(columns[:, :0]), None))[0]
    return replace(problem, X=Rows(triangle.T))


def _refit(design: Design, y: Rows, lam: Array, per_target: bool) -> Fit:
    """A wide design's `right` costs twice its Gram matrix. A well-conditioned one needs none."""
    if type(design) is not DualDesign or choose(design.problem)[0] is not Route.GRAM or compiles(1):
        return fit_source(design, y, lam, per_target)
    flat, grid = flat_grid(lam, per_target)
    (scaled, a), regression = design.at(flat), regress(design, y)
    coef = scaled.coefficients_from_rows(a, regression.y)
    return make_fit(coef, design.centre, regression.centre_y, design.intercept, grid, y.shape[1:])


def _score_and_refit(
    problem: Problem, y: Rows, plan: FoldPlan | None, lams: Array | None, per_target: bool
) -> tuple[Callable[[Array], Array], Callable[..., Fit]]:
    """Flat λ -> `(L, q)`, and `(lam, per_target=)` -> the fit. They share what they can."""
    if plan is None or plan.leaves_one_out:
        design = keeping_rows(factored(problem), problem)
        # Coefficients from a float32 basis would be a digit short of scikit-learn's.
        anew = problem.dtype == FLOAT32 and not (per_target or problem.is_kernel)
        refit = partial(fit_source, problem, y) if anew else partial(_refit, design, y)
        if lams is not None and worth_screening(design, y, lams):
            return partial(screened_loo_score, design, y, per_target), refit
        return partial(loo_score, design, y), refit
    (n, p), total = problem.shape, problem.total_weight()
    if lams is not None and suits_tridiagonal(problem, y, plan, lams):
        return partial(grid_errors, problem, y, plan, total=total), partial(fit_source, problem, y)
    folds = Folds(_narrowed(problem) if p > 2 * n else problem, y, plan, total)
    score = partial(pooled_error, folds.stored() if lams is None else folds.map)
    if folds.groups is None:
        return score, partial(fit_source, problem, y)
    moments = replace(pool(folds.groups), noise_var=jnp.zeros(y.shape[1:], problem.dtype))
    return score, partial(moments.fit, intercept=problem.intercept)


@checked(
    "per_target",
    undefined="no alpha has a finite score: some split has no weight to train or test on",
    spoil=lambda result, _: result,
)
def _select(
    problem: Problem, y: Array, lams: Array | None, plan: FoldPlan | None, per_target: bool
) -> tuple[Array, Array, Fit]:
    """The lowest error, its λ or the place of that in `lams`, and the fit."""
    score, refit = _score_and_refit(problem, Rows(y), plan, lams, per_target)

    def errors(lam: Array, by_target: bool) -> Array:
        flat, grid = flat_grid(lam, by_target)
        found = score(flat).reshape(*grid, -1)
        return found if per_target else found.mean(-1)

    if lams is None:
        start = jnp.ones(y.shape[1:] if per_target else (), y.dtype)
        best = tune(partial(errors, by_target=per_target), start)
        return best.loss, best.lam, refit(best.lam, per_target=per_target)
    found = errors(lams, False)
    # Until all fallbacks are compiled, a NaN may be one that they would mend.
    sound = compiles(DEEPEST) | ~jnp.isnan(found).any()
    found = jnp.nan_to_num(found, nan=jnp.inf, posinf=jnp.inf)
    place = jnp.argmin(found, axis=0)
    return poison(found.min(0), sound), place, refit(lams[place], per_target=per_target)

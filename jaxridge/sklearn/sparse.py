"""Sparse rows, centred implicitly: through the products of their smaller side, or by iteration."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsqr
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

from jaxridge._core.checks import require_values
from jaxridge._data.checked import checked
from jaxridge._data.penalty import Penalty
from jaxridge._data.root import root_of_covariance
from jaxridge._data.rows import centre_at
from jaxridge._data.splits import Split
from jaxridge._estimates.moments import Moments
from jaxridge._estimates.population import training_design
from jaxridge.sklearn.dense import Dense, Selection, Solution, Solver

# Up to this many entries, a dense copy is the quickest and the most accurate.
_SMALL = 2**22
# The smaller side up to which one fit is direct, and up to which alpha can be chosen.
_MOST_FOR_ONE_FIT, MOST_FOR_SELECTION = 2048, 10_000
_BLOCK_NUMBERS = 2**23
_LOOSEST_TOLERANCE = 1e-10
# Below the first, 1 − leverage is measured on the rows. Below the second, it is rounding there too.
_LEAST_ROOM, _NO_ROOM = 1e-4, 1e-24


def sparse_solver(
    X: sparse.sparray,
    y: np.ndarray,
    weights: np.ndarray | None,
    centres: bool,
    iteration: tuple[float, int | None] | None,
) -> Solver:
    """`iteration` holds `tol` and `max_iter` where one fit is all that is wanted."""
    n, p = X.shape
    if n * p <= _SMALL:
        return Dense(X.toarray(), y, weights, centres)
    if iteration is None and min(n, p) > MOST_FOR_SELECTION:
        raise ValueError(
            f"X is sparse with shape {X.shape}, and choosing alpha needs a dense matrix of its "
            f"smaller side, which may be up to {MOST_FOR_SELECTION:,}. Use GridSearchCV on Ridge."
        )
    weights = np.ones(n) if weights is None else weights.astype(float)
    X, y = sparse.csr_array(X, dtype=float), np.where(weights[:, None] > 0, y, 0).astype(float)
    if not weights.all():
        X = X.copy()
        X.data[np.repeat(weights == 0, np.diff(X.indptr))] = 0
    require_values(X=X.data, y=y)
    table = _Table.of(X, y, weights, centres)
    if iteration is not None and min(n, p) > _MOST_FOR_ONE_FIT:
        return Iterative(table, *iteration)
    return _Tall(table) if n > p else _Wide(table)


class _Table(NamedTuple):
    X: sparse.csr_array
    y: np.ndarray
    weights: np.ndarray
    centres: bool
    shift: np.ndarray  # what was taken off the columns

    @classmethod
    def of(cls, X: sparse.csr_array, y: np.ndarray, weights: np.ndarray, centres: bool) -> Self:
        """Products would lose a full column's digits to its mean. It stays as full about zero."""
        shift = np.zeros(X.shape[1])
        full = np.flatnonzero(weights @ (X != 0) > weights.sum() / 2)
        if centres and len(full):
            shift[full] = np.quantile(X[:, full].toarray()[weights > 0], 0.5, 0, method="lower")
            X = X - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(shift[None])
        return cls(X, y, weights, centres, shift)

    def rows(self, rows: np.ndarray) -> "_Table":
        return self._replace(X=self.X[rows], y=self.y[rows], weights=self.weights[rows])

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        total = self.weights.sum()
        return self.weights @ self.X / total, self.weights @ self.y / total

    def unshifted(self, solution: Solution) -> Solution:
        return solution._replace(intercept=solution.intercept - self.shift @ solution.coef)

    def predict(self, solution: Solution) -> np.ndarray:
        return np.stack([self.X @ coef + offset for coef, offset in zip(*solution, strict=True)])

    def moments(self) -> Moments:
        near = _Table.of(self.X, self.y, self.weights, centres=True)
        total, (mean_x, mean_y) = self.weights.sum(), near.means()
        weighted, y = near.X.multiply(self.weights[:, None]).T.tocsr(), self.y - mean_y
        xx = (weighted @ near.X).toarray() / total - np.outer(mean_x, mean_x)
        # SciPy adds the rows one by one, so equal entries all round the same way.
        roundings = np.array(1 + len(y) / 16)
        return _from_sums(
            x=mean_x + near.shift, y=mean_y, xx=xx, xy=weighted @ y / total, roundings=roundings
        )


@checked(spoil=lambda moments, _: moments, witness=lambda moments: moments.root.y)
def _from_sums(x: Array, y: Array, xx: Array, xy: Array, roundings: Array) -> Moments:
    """For fits alone, which do not read the variance of y."""
    root = root_of_covariance(xx, xy, jnp.zeros_like(y), roundings)[0]
    return Moments(jnp.ones_like(roundings), centre_at(x), centre_at(y), root, jnp.zeros_like(y))


class _Wide:
    """Kernel ridge with K = X Xᵀ."""

    def __init__(self, table: _Table) -> None:
        K, self.table = (table.X @ table.X.T).toarray(), table
        self.kernel = Dense(K, table.y, table.weights, table.centres, is_kernel=True)
        self.left_out = self.kernel.left_out

    def _primal(self, dual: Solution) -> Solution:
        columns = np.moveaxis(dual.coef, -2, 0)
        coef = (self.table.X.T @ columns.reshape(len(columns), -1)).reshape(-1, *columns.shape[1:])
        return self.table.unshifted(dual._replace(coef=np.moveaxis(coef, 0, -2)))

    def solve(self, alphas: np.ndarray, per_target: bool = False) -> Solution:
        return self._primal(self.kernel.solve(alphas, per_target))

    def select(
        self, alphas: np.ndarray | None, splits: Iterable[Split] | int | None, per_target: bool
    ) -> Selection:
        found = self.kernel.select(alphas, splits, per_target)
        return found._replace(solution=self._primal(found.solution))


@checked("intercept", witness=lambda basis: basis[2])
def _basis(moments: Moments, intercept: str) -> tuple[Array, Array, Array]:
    """Directions in which the rows have variance 1, and their 1/S², for a bad input NaN."""
    design = training_design(moments, intercept, Penalty())[0]
    basis = design.basis
    return basis.right * basis.alive[None], basis.inverse_squares, design.total


class _Tall:
    """Ridge on the rows' moments."""

    def __init__(self, table: _Table) -> None:
        self.table, self.total = table, table.weights.sum()
        self.intercept = "fit" if table.centres else "none"
        with jax.enable_x64(True):
            self.moments = table.moments()

    def _fit(self, moments: Moments, lams: np.ndarray, per_target: bool = False) -> Solution:
        with jax.enable_x64(True):
            fit = moments.fit(lams, per_target=per_target, intercept=self.intercept)
        return Solution(np.asarray(fit.coef), np.asarray(fit.intercept))

    def solve(self, alphas: np.ndarray, per_target: bool = False) -> Solution:
        return self.table.unshifted(self._fit(self.moments, alphas / self.total, per_target))

    def left_out(self, alphas: np.ndarray) -> np.ndarray:
        table, lams = self.table, alphas / self.total
        with jax.enable_x64(True):
            right, squares, _ = map(
                np.asarray, _basis(moments=self.moments, intercept=self.intercept)
            )
        kept, centre = 1 / (1 + squares[:, None] * lams), table.centres * table.means()[0] @ right
        step = max(_BLOCK_NUMBERS // len(right), 1)
        blocks = (table.X[i : i + step] @ right - centre for i in range(0, len(table.y), step))
        spread = np.concatenate([block**2 @ kept for block in blocks]).T
        room = 1 - table.weights / self.total * (table.centres + spread)
        residuals = table.y - table.predict(self._fit(self.moments, lams))
        residuals /= np.maximum(room, _LEAST_ROOM)[..., None]
        tight = np.flatnonzero(room.min(0) < _LEAST_ROOM)
        step = max(_BLOCK_NUMBERS // len(table.y), 1)
        for rows in (tight[i : i + step] for i in range(0, len(tight), step)):
            residuals[:, rows] = self._at_high_leverage(rows, right, squares[:, None] * kept, lams)
        return table.y - residuals

    def _at_high_leverage(
        self, rows: np.ndarray, right: np.ndarray, rates: np.ndarray, lams: np.ndarray
    ) -> np.ndarray:
        """Left-out residuals `(L, rows, q)`, as for the only row of a category.

        Residual and 1 − leverage are each a part past the columns' span, plus λ times a part
        within it. `rates`, `(k, L)`, is each direction's shrinkage over λ.
        """
        table, shares = self.table, self.table.weights / self.total
        mean = table.centres * table.means()[0]

        def along(columns: np.ndarray) -> np.ndarray:
            return right.T @ (table.X.T @ (shares[:, None] * columns))

        def centred(columns: np.ndarray) -> np.ndarray:
            return columns - table.centres * (shares @ columns)

        def past(columns: np.ndarray) -> np.ndarray:
            columns = centred(columns)
            for _ in range(2):  # the second pass removes the rounding of the first
                columns = centred(columns - table.X @ (right @ along(columns)))
            return columns

        units = past((np.arange(len(shares))[:, None] == rows).astype(float))
        weighted = shares[:, None] * units / shares[rows]
        room, outside = (weighted * units).sum(0), weighted.T @ past(table.y)
        left, missed = table.X[rows] @ right - mean @ right, room < _NO_ROOM
        inside = left @ (rates.T[..., None] * along(centred(table.y)))
        # Where nothing is past the span λ cancels, which also gives the limit at zero.
        gain = np.where(missed, 1, lams[:, None])
        room = ~missed * room + gain * shares[rows] * (left**2 @ rates).T
        return (~missed[:, None] * outside + gain[..., None] * inside) / room[..., None]

    def _errors(self, alphas: np.ndarray, splits: list[Split] | None) -> np.ndarray:
        """`(L, q)`."""
        parts = [(self.table, self.left_out(alphas))] if splits is None else []
        for train, test in splits or ():
            fitted, tested = self.table.rows(train), self.table.rows(test)
            with jax.enable_x64(True):
                solution = self._fit(fitted.moments(), alphas / fitted.weights.sum())
            parts.append((tested, tested.predict(solution)))
        squares = np.sum([rows.weights @ (rows.y - found) ** 2 for rows, found in parts], 0)
        return squares / sum(rows.weights.sum() for rows, _ in parts)

    def select(
        self, alphas: np.ndarray | None, splits: Iterable[Split] | int | None, per_target: bool
    ) -> Selection:
        splits = KFold(splits).split(self.table.y) if isinstance(splits, int) else splits
        if alphas is None:
            # Each pass reads all rows, so one fine grid stands in for a search.
            size = (self.table.weights @ self.table.X.power(2)).sum()
            alphas = size * np.logspace(-10, 2, 97)
        errors = self._errors(alphas, None if splits is None else list(splits))
        errors = np.nan_to_num(errors if per_target else errors.mean(1), nan=np.inf)
        alpha = alphas[errors.argmin(0)]
        return Selection(alpha, errors.min(0), self.solve(alpha, per_target))


class Iterative:
    """LSQR, for one fit to a table that is large both ways."""

    def __init__(self, table: _Table, tol: float, max_iter: int | None) -> None:
        self.table, self.tol, self.max_iter = table, min(tol, _LOOSEST_TOLERANCE), max_iter
        self.steps: list[int] = []

    def solve(self, alphas: np.ndarray, per_target: bool = False) -> Solution:
        X, root = self.table.X, np.sqrt(self.table.weights)
        mean_x, mean_y = (self.table.centres * mean for mean in self.table.means())
        centred = LinearOperator(
            X.shape,
            lambda b: root * (X @ b - mean_x @ b),
            lambda r: X.T @ (root * r) - mean_x * (root @ r),
            dtype=float,
        )
        targets = (root[:, None] * (self.table.y - mean_y)).T
        runs = [
            lsqr(centred, y, alpha**0.5, self.tol, self.tol, 0, self.max_iter)
            for y, alpha in zip(targets, np.broadcast_to(alphas, len(targets)), strict=True)
        ]
        if any(run[1] == 7 for run in runs):
            warnings.warn(
                "LSQR has not converged: raise max_iter", ConvergenceWarning, stacklevel=4
            )
        coef, self.steps = np.stack([run[0] for run in runs], 1), [run[2] for run in runs]
        return self.table.unshifted(Solution(coef, mean_y - mean_x @ coef))

    def left_out(self, *_: object) -> NoReturn:
        raise NotImplementedError("an iteration gives single fits alone")

    select = left_out

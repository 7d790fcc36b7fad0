"""What the estimators share: reading a table, one fit, and predicting."""

from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_consistent_length
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxridge._core.types import ArrayLike
from jaxridge.sklearn.dense import Dense, Solution, Solver
from jaxridge.sklearn.sparse import Iterative, sparse_solver

DTYPES = [np.float64, np.float32]
_SOLVERS = "auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"


class Data(NamedTuple):
    """What `fit` was given, checked."""

    X: np.ndarray
    y: np.ndarray  # as splitters and scorers see it
    targets: np.ndarray  # (n, q): what is regressed on X
    weights: np.ndarray | None


def read_alphas(name: str, alphas: ArrayLike) -> np.ndarray:
    values = np.asarray(alphas)
    if values.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be one or more numbers, not {alphas!r}")
    if values.ndim > 1 or values.size == 0 or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(
            f"{name} must be one or more finite numbers that are not negative, not {values}"
        )
    return values.astype(np.float64).ravel()


class LinearEstimator(BaseEstimator):
    fit_intercept: bool

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _require(self, **supported: tuple) -> None:
        for name, values in supported.items():
            value = getattr(self, name, values[0])
            if not (isinstance(value, str | bool | np.bool_ | None) and value in values):
                raise ValueError(
                    f"{name}={value!r} is not supported by jaxridge's {type(self).__name__}; "
                    f"it takes {' or '.join(map(repr, values))}"
                )

    def _read(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None) -> Data:
        self._require(fit_intercept=(True, False))
        # The rows that count are tested for NaN as they are used, which saves a pass.
        checks = dict(dtype=DTYPES, ensure_all_finite=False)
        separately = checks | dict(accept_sparse="csr"), self._target_checks(checks)
        rows, labels = validate_data(self, X, y, validate_separately=separately)
        check_consistent_length(rows, labels)
        weights = None if sample_weight is None else _read_weights(sample_weight, rows)
        return self._encoded(Data(rows, labels, labels.reshape(len(labels), -1), weights))

    def _target_checks(self, checks: dict) -> dict:
        return checks | dict(ensure_2d=False)

    def _encoded(self, data: Data) -> Data:
        return data

    def _solver(self, data: Data, iteration: tuple[float, int | None] | None = None) -> Solver:
        given = data.X, data.targets, data.weights, self.fit_intercept
        return sparse_solver(*given, iteration) if issparse(data.X) else Dense(*given)

    def _keep(self, solution: Solution, data: Data) -> Self:
        coef, intercept = solution.coef.T.astype(data.X.dtype), solution.intercept
        self.coef_ = coef[0] if len(coef) == 1 else coef
        return self._keep_intercept(intercept, data)

    def _keep_intercept(self, intercept: np.ndarray, data: Data) -> Self:
        intercept = intercept.astype(np.result_type(data.X.dtype, data.targets.dtype))
        one_target = data.y.ndim == 1 and not hasattr(self, "classes_")
        self.intercept_ = (intercept[0] if one_target else intercept) if self.fit_intercept else 0.0
        return self

    def _decision(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        rows = validate_data(self, X, dtype=DTYPES, accept_sparse="csr", reset=False)
        return rows @ self.coef_.T + self.intercept_


def _read_weights(given: ArrayLike, X: np.ndarray) -> np.ndarray:
    n = X.shape[0]
    weights = np.full(n, given) if np.isscalar(given) else given
    weights = check_array(weights, ensure_2d=False, dtype=X.dtype, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has shape {X.shape}")
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must not be negative, nor all zero")
    return weights


class OneFit(LinearEstimator):
    alpha: ArrayLike
    solver: str
    tol: float
    max_iter: int | None

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to `X`, `(n, p)` and dense or sparse, and `y`, `(n,)` or `(n, q)`.

        >>> from jaxridge.sklearn import Ridge
        >>> Ridge(alpha=[1.0, 2.0, 3.0]).fit(X, Y).intercept_
        array([-0.034,  0.040,  0.029], dtype=float32)
        """
        self._require(solver=_SOLVERS, positive=(False,))
        data, alphas = self._read(X, y, sample_weight), read_alphas("alpha", self.alpha)
        if len(alphas) not in (1, data.targets.shape[1]):
            raise ValueError(
                f"alpha has shape {alphas.shape}, but y has shape {data.y.shape}: "
                "give one per target"
            )
        solver = self._solver(data, (self.tol, self.max_iter))
        solution = solver.solve(alphas if len(alphas) > 1 else alphas[0], len(alphas) > 1)
        self.solver_ = "cholesky" if self.solver == "auto" else self.solver
        self.n_iter_ = np.ones(data.targets.shape[1], int)
        if isinstance(solver, Iterative):
            self.solver_, self.n_iter_ = "lsqr", np.array(solver.steps)
        return self._keep(solution, data)

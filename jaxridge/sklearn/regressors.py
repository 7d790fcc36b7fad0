"""Regressors."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import pairwise_kernels
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxridge._core.types import ArrayLike
from jaxridge.sklearn.base import DTYPES, Data, LinearEstimator, OneFit
from jaxridge.sklearn.dense import Dense, Solution, Solver
from jaxridge.sklearn.selecting import Selecting


class _Regressor(MultiOutputMixin, RegressorMixin, LinearEstimator):
    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predictions `(m,)` or `(m, q)` for the m rows of `X`.

        >>> from jaxridge.sklearn import Ridge
        >>> Ridge().fit(X, y).predict(X[:2])
        array([0.178, 0.696], dtype=float32)
        """
        return self._decision(X)


@dataclass(repr=False, eq=False)
class Ridge(_Regressor, OneFit):
    """scikit-learn's `Ridge`.

    Args:
        alpha: The penalty nλ: a number, or one for each target.
        fit_intercept: Whether there is an unpenalised intercept.
        copy_X: Without effect: `X` is never altered.
        max_iter: For LSQR, which serves sparse data with over 2,048 rows and columns.
        tol: For the same, if it is below 1e-10.
        solver: Any of scikit-learn's names. The direct answer satisfies each.
        positive: True is refused.
        random_state: Without effect.

    >>> from jaxridge.sklearn import Ridge
    >>> Ridge(alpha=2.0).fit(X, y).coef_
    array([0.715, 0.937, 0.973, 0.771, 0.927], dtype=float32)
    """

    alpha: ArrayLike = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    solver: str = "auto"
    positive: bool = False
    random_state: object = None


@dataclass(repr=False, eq=False)
class RidgeCV(_Regressor, Selecting):
    """scikit-learn's `RidgeCV`.

    Args:
        alphas: The candidates. Without them, the continuous optimum of the squared error, or the
            best of 0.1, 1 and 10 for another `scoring` and for `store_cv_results`.
        fit_intercept: Whether there is an unpenalised intercept.
        scoring: Any scorer. By default minus the held-out squared error, pooled over rows.
        cv: None for exact leave-one-out, or anything that scikit-learn takes.
        gcv_mode: Without effect.
        store_cv_results: Whether `cv_results_` holds each row's left-out squared error, or with a
            `scoring` its prediction.
        alpha_per_target: Whether each target gets its own alpha.

    >>> from jaxridge.sklearn import RidgeCV
    >>> RidgeCV(alpha_per_target=True, cv=4).fit(X, Y).alpha_
    array([0.000, 0.320, 0.197])
    """

    alphas: ArrayLike | None = None
    _: KW_ONLY
    fit_intercept: bool = True
    scoring: str | Callable | None = None
    cv: object = None
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False


@dataclass(repr=False, eq=False)
class KernelRidgeCV(_Regressor, Selecting):
    """scikit-learn's `KernelRidge`, with alpha chosen as by `RidgeCV`, whose arguments it shares.

    Args:
        kernel: A name or function for `pairwise_kernels`, or `"precomputed"`. It must be positive
            semi-definite.
        gamma: For the named kernels that take it, as are `degree` and `coef0`.
        kernel_params: For a function.

    >>> from jaxridge.sklearn import KernelRidgeCV
    >>> KernelRidgeCV(kernel="rbf", gamma=0.01).fit(X, y).predict(X[:2])
    array([0.242, 0.726], dtype=float32)
    """

    alphas: ArrayLike | None = None
    _: KW_ONLY
    kernel: str | Callable = "linear"
    gamma: float | None = None
    degree: float = 3
    coef0: float = 1
    kernel_params: dict | None = None
    fit_intercept: bool = False
    scoring: str | Callable | None = None
    cv: object = None
    store_cv_results: bool = False
    alpha_per_target: bool = False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def _kernel(self, X: np.ndarray, Y: np.ndarray | None = None) -> np.ndarray:
        named = dict(gamma=self.gamma, degree=self.degree, coef0=self.coef0)
        options = (self.kernel_params or {}) if callable(self.kernel) else named
        K = pairwise_kernels(X, Y, self.kernel, filter_params=True, **options)
        return np.asarray(K.toarray() if hasattr(K, "toarray") else K, X.dtype)

    def _solver(self, data: Data, iteration: tuple[float, int | None] | None = None) -> Solver:
        K = self._kernel(data.X)
        return Dense(K, data.targets, data.weights, self.fit_intercept, is_kernel=True)

    def _keep(self, solution: Solution, data: Data) -> Self:
        self.X_fit_, self.dual_coef_ = data.X, solution.coef.reshape(data.y.shape)
        return self._keep_intercept(solution.intercept, data)

    def _decision(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        rows = validate_data(self, X, dtype=DTYPES, accept_sparse="csr", reset=False)
        return self._kernel(rows, self.X_fit_) @ self.dual_coef_ + self.intercept_

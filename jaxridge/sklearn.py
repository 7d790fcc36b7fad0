"""scikit-learn estimators. They need the `sklearn` extra.

They use scikit-learn's scale, `alpha = n * lam`, and return NumPy arrays. A float32 `X` is
computed in float32 and any other in float64, whatever JAX's x64 flag says.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.model_selection import check_cv
from sklearn.utils import assert_all_finite, check_consistent_length
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxridge._blas import threads_for
from jaxridge._centring import to_table
from jaxridge._checks import require_values
from jaxridge._fit import fit
from jaxridge._fitted import Fit
from jaxridge._host import aligned
from jaxridge._selection import select
from jaxridge._splits import read_folds

__all__ = ["Ridge", "RidgeCV"]

_DTYPES = [np.float64, np.float32]
# Data whose typical entry is within this many powers of two of 1 is not rescaled.
_ORDINARY_EXPONENT = 40
_SAMPLED_PER_AXIS = 16


class _Data(NamedTuple):
    """X and y in their own units, in which alpha and the scores fit the precision."""

    X: np.ndarray
    y: Any
    origin: Any  # what was taken off float64 targets to round them, or None
    unit_x: float
    unit_y: float
    alpha_per_lam: float
    options: dict[str, Any]


class _Linear(MultiOutputMixin, RegressorMixin, BaseEstimator):
    fit_intercept: bool

    def _refuse(self, **supported: tuple) -> None:
        for name, values in supported.items():
            value = getattr(self, name)
            if not (isinstance(value, str | bool | np.bool_ | None) and value in values):
                raise ValueError(
                    f"{name}={value!r} is not supported by jaxridge's {type(self).__name__}; "
                    f"it takes {' or '.join(map(repr, values))}"
                )

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[_Data, np.ndarray, np.ndarray]:
        """The data, and X and y as a splitter should see them."""
        self._refuse(fit_intercept=(True, False))
        # jaxridge tests the rows that count for NaN as it works, which saves a pass.
        lenient = dict(dtype=_DTYPES, ensure_all_finite=False)
        X, y = validate_data(
            self, X, y, validate_separately=(lenient, lenient | {"ensure_2d": False})
        )
        check_consistent_length(X, y)
        weights, total = None, float(len(X))
        if sample_weight is not None:
            weights = (
                np.full(len(X), sample_weight) if np.isscalar(sample_weight) else sample_weight
            )
            weights = check_array(
                weights, ensure_2d=False, dtype=X.dtype, input_name="sample_weight"
            )
            if weights.shape != (len(X),):
                raise ValueError(
                    f"sample_weight has shape {weights.shape}, but X has shape {X.shape}"
                )
            if (weights < 0).any() or not weights.any():
                raise ValueError("sample_weight must not be negative, nor all zero")
            total = float(weights.sum(dtype=np.float64))
        options = dict(intercept="fit" if self.fit_intercept else "none", weights=weights)
        if weights is not None and not weights.all():
            X, y = (_without_placeholders(rows, weights) for rows in (X, y))
        assert_all_finite(y, input_name="y")
        (rows, unit_x), (targets, unit_y) = _in_own_unit(X), _in_own_unit(y)
        values, origin, _ = to_table(targets, X.dtype, self.fit_intercept, weights)
        data = _Data(aligned(rows), values, origin, unit_x, unit_y, total * unit_x**2, options)
        return data, X, y

    def _keep(self, result: Fit, data: _Data) -> Self:
        coef, intercept = np.array(result.coef).T, np.array(result.intercept)
        if data.origin is not None:
            intercept = intercept + data.origin.sum(0, dtype=np.float64)
        coef, intercept = coef * (data.unit_y / data.unit_x), np.asarray(intercept * data.unit_y)
        self.coef_ = coef[0] if coef.shape[:-1] == (1,) else coef
        self.intercept_ = intercept[()] if self.fit_intercept else 0.0
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predictions `(m,)` or `(m, q)` for the m rows of `X`.

        >>> Ridge().fit(X, Y).predict(X[:2]).shape
        (2, 3)
        """
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_DTYPES, reset=False)
        return X @ self.coef_.T + self.intercept_


def _without_placeholders(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    rows = rows.copy()
    rows[weights == 0] = rows[weights.argmax()]
    return rows


def _in_own_unit(rows: np.ndarray) -> tuple[np.ndarray, float]:
    sizes = np.abs(
        rows[tuple(slice(None, None, -(-size // _SAMPLED_PER_AXIS)) for size in rows.shape)]
    )
    exponent = int(np.frexp(np.median(sizes[sizes > 0]))[1]) if (sizes > 0).any() else 0
    if abs(exponent) <= _ORDINARY_EXPONENT:
        return rows, 1.0
    return np.ldexp(rows, -exponent), 2.0**exponent


def _read_alphas(name: str, alphas: Any) -> np.ndarray:
    alphas = np.asarray(alphas, np.float64)
    if alphas.ndim > 1 or alphas.size == 0 or not (np.isfinite(alphas) & (alphas >= 0)).all():
        raise ValueError(
            f"{name} must be one or more finite numbers that are not negative, not {alphas}"
        )
    return alphas.ravel()


class Ridge(_Linear):
    """scikit-learn's `Ridge`. `alpha` is a number, or one for each target.

    The solution is direct and `X` is never altered, so `copy_X`, `max_iter`, `tol` and
    `random_state` have no effect. Iterative solvers, `positive` and sparse input are refused.

    >>> from jaxridge.sklearn import Ridge
    >>> Ridge(alpha=2.0).fit(X, y).coef_.shape
    (5,)
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to `X`, `(n, p)`, and `y`, `(n,)` or `(n, q)`.

        >>> Ridge(alpha=[1.0, 2.0, 3.0]).fit(X, Y).coef_.shape
        (3, 5)
        """
        self._refuse(solver=("auto", "cholesky", "svd"), positive=(False,))
        data, X, y = self._read(X, y, sample_weight)
        lam = _read_alphas("alpha", self.alpha) / data.alpha_per_lam
        if len(lam) > 1 and lam.shape != y.shape[1:]:
            raise ValueError(
                f"alpha has shape {lam.shape}, but y has shape {y.shape}: give one per target"
            )
        self.n_iter_ = 1
        lam, per_target = (lam, True) if len(lam) > 1 else (lam[0], False)
        with jax.enable_x64(X.dtype == np.float64):
            return self._keep(fit(data.X, data.y, lam, per_target=per_target, **data.options), data)


class RidgeCV(_Linear):
    """scikit-learn's `RidgeCV`, selecting by the pooled held-out squared error.

    Without `alphas` it finds the continuous optimum. `cv` is None for exact leave-one-out, or
    anything that scikit-learn takes, and `alpha_per_target` works with either. `best_score_` is
    minus the weighted mean squared error. `gcv_mode` has no effect. Other `scoring`,
    `store_cv_results` and sparse input are refused.

    >>> from jaxridge.sklearn import RidgeCV
    >>> RidgeCV(alphas=[0.01, 1.0, 100.0], alpha_per_target=True, cv=4).fit(X, Y).alpha_.shape
    (3,)
    """

    def __init__(
        self,
        alphas: Any = None,
        *,
        fit_intercept: bool = True,
        scoring: str | None = None,
        cv: int | Iterable | Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Choose `alpha_` and fit to `X`, `(n, p)`, and `y`. `groups` go to the splitter in `cv`.

        >>> RidgeCV(alphas=[0.01, 100.0]).fit(X, y).alpha_.item()
        0.01
        """
        self._refuse(
            scoring=(None, "neg_mean_squared_error"),
            gcv_mode=(None, "auto", "svd", "eigen"),
            store_cv_results=(False,),
            alpha_per_target=(True, False),
        )
        data, X, y = self._read(X, y, sample_weight)
        counted = len(X) if sample_weight is None else np.count_nonzero(data.options["weights"])
        if counted < 2:
            raise ValueError(
                "cross-validation needs two rows of positive weight, but there is only 1 sample"
            )
        alphas = None if self.alphas is None else _read_alphas("alphas", self.alphas)
        plan = None
        if self.cv is not None:
            plan = read_folds(
                self.cv if type(self.cv) is int else check_cv(self.cv).split(X, y, groups), *X.shape
            )
        lams = None if alphas is None else (alphas / data.alpha_per_lam).astype(X.dtype)
        per_target = bool(self.alpha_per_target) and y.ndim == 2 and y.shape[1] > 1
        with jax.enable_x64(X.dtype == np.float64), threads_for(X.shape):
            found = select(data.X, data.y, lams, plan, **data.options, per_target=per_target)
            choice, score, result = jax.block_until_ready(found)
        if not np.isfinite(score).all():
            require_values(X=X)
            raise ValueError(
                "no alpha has a finite score: some split has no weight to train or test on"
            )
        if alphas is None:
            self.alpha_ = (np.array(choice, np.float64) * data.alpha_per_lam)[()]
        else:
            self.alpha_ = alphas[np.asarray(choice)][()]
        self.best_score_ = -(np.array(score, np.float64) * data.unit_y**2)[()]
        return self._keep(result, data)

"""Choose alpha by cross-validation, with any of scikit-learn's splitters and scorers."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing

from jaxridge._core.types import ArrayLike
from jaxridge._data.splits import Split
from jaxridge.sklearn.base import Data, LinearEstimator, read_alphas
from jaxridge.sklearn.dense import Solution

DEFAULT_ALPHAS = 0.1, 1.0, 10.0


class _Predicted(RegressorMixin, BaseEstimator):
    """Lets a scorer read predictions that it is given in place of X."""

    def predict(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


class _Decided(ClassifierMixin, BaseEstimator):
    """The same for decision values."""

    def __init__(self, fitted: "Selecting") -> None:
        self.fitted, self.classes_ = fitted, fitted.classes_

    def decision_function(self, scores: np.ndarray) -> np.ndarray:
        return scores

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return self.fitted._labels(scores)


class Selecting(LinearEstimator):
    alphas: ArrayLike | None
    scoring: str | Callable | None
    cv: object
    store_cv_results: bool

    __metadata_request__fit = {"groups": UNUSED}

    def get_metadata_routing(self) -> MetadataRouter:
        """Metadata goes to the splitter and to the scorer."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(
            splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )
        return router.add(
            scorer=self._scorer(), method_mapping=MethodMapping().add(caller="fit", callee="score")
        )

    def _scorer(self) -> Callable:
        if self.scoring is not None:
            return check_scoring(self, self.scoring)
        scorer = check_scoring(self, "accuracy" if is_classifier(self) else "r2")
        routes = get_config()["enable_metadata_routing"]
        return scorer.set_score_request(sample_weight=True) if routes else scorer

    def _route(self, weights: np.ndarray | None, **metadata: object) -> tuple[dict, dict]:
        """What the splitter gets, and what the scorer gets."""
        metadata = {name: x for name, x in metadata.items() if x is not None}
        weighted = {} if weights is None else dict(sample_weight=weights)
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **weighted, **metadata)
            return routed.splitter.split, routed.scorer.score
        if others := sorted(metadata.keys() - {"groups"}):
            raise ValueError(f"passing {others} to fit needs enable_metadata_routing=True")
        return metadata, weighted if weighted and _takes_weights(self._scorer()) else {}

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Choose `alpha_`, and fit with it.

        Args:
            X: `(n, p)`, dense or sparse.
            y: `(n,)` or `(n, q)`.
            sample_weight: `(n,)`. It weighs the score too.
            groups: For the splitter in `cv`.
            params: Metadata to route to the splitter and the scorer.

        >>> from jaxridge.sklearn import RidgeCV
        >>> RidgeCV(alphas=[1e-4, 0.1, 100.0], scoring="r2").fit(X, y).best_score_
        np.float64(0.999)
        """
        flag = True, False
        self._require(gcv_mode=(None, "auto", "svd", "eigen"), alpha_per_target=flag)
        self._require(store_cv_results=flag)
        if self.store_cv_results and self.cv is not None:
            raise ValueError("cv!=None and store_cv_results=True are incompatible")
        data = self._read(X, y, sample_weight)
        if (len(data.y) if data.weights is None else np.count_nonzero(data.weights)) < 2:
            raise ValueError(
                "cross-validation needs two rows of positive weight, but there is only 1 sample"
            )
        alphas = None if self.alphas is None else read_alphas("alphas", self.alphas)
        for_splitter, for_scorer = self._route(data.weights, groups=groups, **params)
        per_target = bool(getattr(self, "alpha_per_target", False)) and data.targets.shape[1] > 1
        solver = self._solver(data)
        if self._pools(alphas):
            splits = (
                self.cv if isinstance(self.cv, int | None) else self._splits(data, for_splitter)
            )
            alpha, error, solution = solver.select(alphas, splits, per_target)
            self.best_score_ = -error[()]
        else:
            grid = np.array(DEFAULT_ALPHAS) if alphas is None else alphas
            if self.cv is None:
                scores = self._left_out_scores(solver.left_out(grid), data, per_target, for_scorer)
            elif per_target:
                raise ValueError("alpha_per_target with a cv needs scoring=None")
            else:
                each_split = partial(self._split_scores, grid, data, for_scorer)
                scores = np.mean(list(map(each_split, self._splits(data, for_splitter))), 0)
            if np.isnan(scores).all(0).any():
                raise ValueError("no alpha has a finite score")
            alpha, self.best_score_ = grid[np.nanargmax(scores, 0)], np.nanmax(scores, 0)
            solution = solver.solve(alpha, per_target)
        self.alpha_ = np.asarray(alpha)[()]
        if alphas is not None and not (is_classifier(self) and tuple(alphas) == DEFAULT_ALPHAS):
            _warn_at_edge(self.alpha_, alphas)
        return self._keep(solution, data)

    def _splits(self, data: Data, metadata: dict) -> Iterable[Split]:
        splitter = check_cv(self.cv, data.y, classifier=is_classifier(self))
        return splitter.split(data.X, data.y, **metadata)

    def _pools(self, alphas: np.ndarray | None) -> bool:
        """Whether the score is the pooled squared error, which needs no predictions on the host."""
        if self.store_cv_results or (is_classifier(self) and (self.scoring or self.cv is not None)):
            return False
        return self.scoring is None or (self.scoring == "neg_mean_squared_error" and alphas is None)

    def _left_out_scores(
        self, predictions: np.ndarray, data: Data, per_target: bool, metadata: dict
    ) -> np.ndarray:
        weights = np.ones(len(data.y)) if data.weights is None else data.weights
        squares = (
            weights[:, None] * np.where(weights[:, None] > 0, data.targets - predictions, 0) ** 2
        )
        if self.store_cv_results:
            results = np.moveaxis(squares if self.scoring is None else predictions, 0, -1)
            flat = data.y.ndim == 1 and not is_classifier(self)
            self.cv_results_ = (results[:, 0] if flat else results).astype(data.X.dtype)
        if self.scoring is None:
            errors = squares.sum(1) / weights.sum()
            return -(errors if per_target else errors.mean(1))
        score = partial(self._scorer(), _Decided(self) if is_classifier(self) else _Predicted())
        if per_target:
            pairs = (zip(x.T, data.y.T, strict=True) for x in predictions)
            return np.array([[score(*pair, **metadata) for pair in x] for x in pairs])
        single = data.y.ndim == 1 and predictions.shape[2] == 1
        return np.array([score(x[:, 0] if single else x, data.y, **metadata) for x in predictions])

    def _split_scores(
        self, alphas: np.ndarray, data: Data, metadata: dict, split: Split
    ) -> list[float]:
        """One factorisation serves every alpha. The scorer sees a fitted estimator for each."""
        train, test = split
        X = data.X[:, train] if get_tags(self).input_tags.pairwise else data.X
        model = copy.copy(self)
        if hasattr(model, "feature_names_in_"):
            del model.feature_names_in_  # the scorer gets arrays
        weights = None if data.weights is None else data.weights[train]
        part = Data(X[train], data.y[train], data.targets[train], weights)
        rows = {
            name: np.asarray(x)[test] if np.shape(x)[:1] == data.y.shape[:1] else x
            for name, x in metadata.items()
        }
        solutions, scorer = model._solver(part).solve(alphas), self._scorer()
        return [
            scorer(model._keep(Solution(*x), part), X[test], data.y[test], **rows)
            for x in zip(*solutions, strict=True)
        ]


def _takes_weights(scorer: Callable) -> bool:
    metric = getattr(scorer, "_score_func", scorer)
    return "sample_weight" in inspect.signature(metric).parameters


def _warn_at_edge(chosen: np.ndarray, alphas: np.ndarray) -> None:
    low, high = alphas.min(), alphas.max()
    edges = [x for x in (low, high) if x > 0 and low < high and np.any(chosen == x)]
    if edges:
        warnings.warn(
            f"the best alpha, {edges[0]:g}, lies at the edge of alphas: widen the grid",
            UserWarning,
            stacklevel=3,
        )

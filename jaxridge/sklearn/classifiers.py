"""Classifiers, which regress on targets of ±1."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import Tags, column_or_1d, compute_sample_weight

from jaxridge._core.types import ArrayLike
from jaxridge.sklearn.base import Data, LinearEstimator, OneFit
from jaxridge.sklearn.selecting import DEFAULT_ALPHAS, Selecting


class _Classifier(ClassifierMixin, LinearEstimator):
    class_weight: dict | str | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _target_checks(self, checks: dict) -> dict:
        return dict(ensure_2d=False, dtype=None)

    def _encoded(self, data: Data) -> Data:
        self._binarizer = LabelBinarizer(neg_label=-1)
        targets = self._binarizer.fit_transform(data.y).astype(data.X.dtype)
        self.classes_ = self._binarizer.classes_
        y = data.y if self._has_many_labels else column_or_1d(data.y, warn=True)
        weights = data.weights
        if self.class_weight:
            by_class = compute_sample_weight(self.class_weight, y).astype(data.X.dtype)
            weights = by_class if weights is None else by_class * weights
        return Data(data.X, y, targets, weights)

    @property
    def _has_many_labels(self) -> bool:
        return self._binarizer.y_type_.startswith("multilabel")

    def _labels(self, scores: np.ndarray) -> np.ndarray:
        if self._has_many_labels:
            return self._binarizer.inverse_transform(np.where(scores > 0, 1, -1))
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """For the m rows of `X`, `(m, classes)`, or `(m,)` for the second of two classes.

        >>> from jaxridge.sklearn import RidgeClassifier
        >>> RidgeClassifier().fit(X, y > 0).decision_function(X[:2])
        array([-0.139,  0.440], dtype=float32)
        """
        return self._decision(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The class of each row of `X`.

        >>> from jaxridge.sklearn import RidgeClassifier
        >>> RidgeClassifier().fit(X, y > 0).predict(X[:3])
        array([False,  True, False])
        """
        return self._labels(self._decision(X))


@dataclass(repr=False, eq=False)
class RidgeClassifier(_Classifier, OneFit):
    """scikit-learn's `RidgeClassifier`. The other arguments are those of `Ridge`.

    Args:
        class_weight: A weight for each class, or `"balanced"`.

    >>> from jaxridge.sklearn import RidgeClassifier
    >>> RidgeClassifier(class_weight="balanced").fit(X, y > 0).score(X, y > 0)
    0.9
    """

    alpha: ArrayLike = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    class_weight: dict | str | None = None
    solver: str = "auto"
    positive: bool = False
    random_state: object = None


@dataclass(repr=False, eq=False)
class RidgeClassifierCV(_Classifier, Selecting):
    """scikit-learn's `RidgeClassifierCV`. The other arguments are those of `RidgeCV`.

    Args:
        scoring: By default the squared error of the ±1 targets, or with a `cv` the accuracy.
        class_weight: A weight for each class, or `"balanced"`.

    >>> from jaxridge.sklearn import RidgeClassifierCV
    >>> RidgeClassifierCV(alphas=None).fit(X, y > 0).alpha_
    np.float64(6.579)
    """

    alphas: ArrayLike | None = DEFAULT_ALPHAS
    _: KW_ONLY
    fit_intercept: bool = True
    scoring: str | Callable | None = None
    cv: object = None
    class_weight: dict | str | None = None
    store_cv_results: bool = False

"""scikit-learn estimators. They need the `sklearn` extra.

They use scikit-learn's scale, `alpha = n * lam`, and return NumPy arrays. A float32 `X` is
computed in float32 and any other in float64, whatever JAX's x64 flag says.
"""

from jaxridge._core.public import publish
from jaxridge.sklearn.classifiers import RidgeClassifier, RidgeClassifierCV
from jaxridge.sklearn.regressors import KernelRidgeCV, Ridge, RidgeCV

__all__ = ["KernelRidgeCV", "Ridge", "RidgeCV", "RidgeClassifier", "RidgeClassifierCV"]


publish(__name__)

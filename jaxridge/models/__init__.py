"""Populations to draw training sets from.

A model is any object with `sample(key, n) -> (X, y, mean)`, `moments()` and `noise_var`, which
may be a function of `(X, mean)`. If it also has `draw(key) -> model`, `sweep` calls that first
for every draw. Those here are pytrees, so derivatives reach their parameters.
"""

from jaxridge._core.public import publish
from jaxridge.models.additive import Additive, Multiplicative, Polynomial, Powers
from jaxridge.models.densities import Density, Normal, Uniform
from jaxridge.models.features import Features, RandomFeatures
from jaxridge.models.linear import Linear
from jaxridge.models.tabular import Table

__all__ = [
    "Additive",
    "Density",
    "Features",
    "Linear",
    "Multiplicative",
    "Normal",
    "Polynomial",
    "Powers",
    "RandomFeatures",
    "Table",
    "Uniform",
]


publish(__name__)

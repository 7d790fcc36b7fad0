"""The rows of one side of a split, in which the rows of other folds leave no trace."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxridge._data.absent import harmless
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows
from jaxridge._linalg.arrays import weigh


def _columns(problem: Problem, X: Rows, train: Array) -> Rows:
    """A kernel's features are its values at the rows that a split is fitted to."""
    return jax.tree.map(lambda x: x[:, train], X) if problem.is_kernel else X


def subset(
    problem: Problem, y: Rows, rows: Array, train: Array, padded: bool = True
) -> tuple[Problem, Rows]:
    """These rows of the design and of `y`. If they are `padded`, a −1 gets weight zero."""
    weights = None if problem.weights is None else problem.weights[rows]
    if padded:
        weights = weigh(weights, (rows >= 0).astype(problem.dtype))
    # What stood for an absent row in the whole may be an outlier in the part.
    X, y = (Rows(harmless(x.values[rows], weights), x.origin) for x in (problem.X, y))
    return replace(problem, X=_columns(problem, X, train), weights=weights), y


def rows_to_predict(problem: Problem, rows: Array, train: Array) -> tuple[Rows, Array]:
    """These rows of X as they were given, even if absent, and which of them are finite."""
    X, given = problem.X, problem.X.unaltered()
    values = X.values[rows]
    if given is not X and problem.weights is not None:
        own = Rows(given.values[rows], given.origin)
        real = own.values if X.origin is None else own.relative_to(X.origin)
        values = jnp.where((problem.weights[rows] == 0)[:, None], real, values)
    finite = jnp.isfinite(values).all(1)
    return _columns(problem, Rows(jnp.where(finite[:, None], values, 0), X.origin), train), finite

"""The rows of one side of a split, in which the rows of other folds leave no trace."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxridge._absent import harmless
from jaxridge._centring import Table
from jaxridge._problem import Problem


def subset(problem: Problem, y: Table, rows: Array, padded: bool = True) -> tuple[Problem, Table]:
    """`Problem.take`. What stood for an absent row in the whole may be an outlier in the part."""
    part, y = problem.take(y, rows, padded)
    X, y = (Table(harmless(table.values, part.weights), table.origin) for table in (part.X, y))
    return replace(part, X=X), y


def rows_to_predict(problem: Problem, rows: Array) -> tuple[Table, Array]:
    """These rows of X as they were given, even if absent, and which of them are finite."""
    X, given = problem.X, problem.X.unaltered()
    values = X.values[rows]
    if given is not X and problem.weights is not None:
        own = Table(given.values[rows], given.origin)
        real = own.values if X.origin is None else own.relative_to(X.origin)
        values = jnp.where((problem.weights[rows] == 0)[:, None], real, values)
    finite = jnp.isfinite(values).all(1)
    return Table(jnp.where(finite[:, None], values, 0), X.origin), finite

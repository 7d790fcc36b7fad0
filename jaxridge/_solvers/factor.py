"""`factor`, and the reading of an `X` that may be factored already."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxridge._core.checks import as_array, poison
from jaxridge._core.types import AnyArray, ArrayLike
from jaxridge._data.arguments import FIT, read_intercept, read_problem, require_targets
from jaxridge._data.checked import checked
from jaxridge._data.kernel import Kernel, require_kernel
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows, to_rows
from jaxridge._solvers.choose import factored
from jaxridge._solvers.design import Design

# What stands where a function takes `X`.
type DesignLike = ArrayLike | Design | Kernel


def problem_of(source: Problem | Design) -> Problem:
    return source.problem if isinstance(source, Design) else source


def uncentred(source: Problem | Design) -> Problem:
    """With the rows that count as they came, and the absent ones as they were overwritten."""
    if not isinstance(source, Design):
        return source
    held, given = source.problem.X, source.problem.X.unaltered()
    if source.weights is not None:
        origin = jnp.zeros_like(source.centre) if given.origin is None else given.origin
        counted = source.weights[:, None] > 0
        given = given.with_values(jnp.where(counted, given.values, held.relative_to(origin)))
    return replace(source.problem, X=given)


def read_source(
    X: DesignLike,
    intercept: str,
    weights: ArrayLike | None,
    tikhonov: ArrayLike | None,
    *data: AnyArray,
) -> Problem | Design:
    """`data` are further arrays that have a say in the precision."""
    if isinstance(X, Kernel):
        return require_kernel(
            read_problem(X.K, intercept, weights, tikhonov, *data, is_kernel=True)
        )
    if not isinstance(X, Design):
        return read_problem(X, intercept, weights, tikhonov, *data)
    other_intercept = intercept is not FIT and read_intercept(intercept) != X.problem.intercept
    if weights is not None or tikhonov is not None or other_intercept:
        raise ValueError("X is already factored: give intercept, weights and tikhonov to factor()")
    if len(X.problem.shape) != 2:
        raise ValueError(f"X is a batch of designs, of shape {X.problem.shape}: use jax.vmap")
    return X


def read_regression(
    X: DesignLike,
    name: str,
    y: ArrayLike,
    intercept: str,
    weights: ArrayLike | None,
    tikhonov: ArrayLike | None,
) -> tuple[Problem | Design, Rows]:
    y = as_array(name, y)
    source = read_source(X, intercept, weights, tikhonov, y)
    problem = problem_of(source)
    require_targets(name, y.shape, problem.shape)
    return source, to_rows(y, problem.dtype, problem.centres, problem.weights)


def require_columns(source: Problem | Design, what: str) -> None:
    if problem_of(source).is_kernel:
        raise ValueError(f"{what} needs the columns of X, which a Kernel does not have")


def factor(
    X: DesignLike,
    *,
    intercept: str = FIT,
    weights: ArrayLike | None = None,
    tikhonov: ArrayLike | None = None,
) -> Design:
    """Factor a design once, to reuse it across calls and optimiser steps.

    Every function that takes an `X` takes the result in its place, with the options given here.
    Derivatives flow through it to `X`, `weights` and `tikhonov`.

    >>> ridge.loo(ridge.factor(X), y, jnp.array([0.01, 1.0]))
    Array([0.010, 1.667], dtype=float32)
    """
    return factor_source(X=read_source(X, intercept, weights, tikhonov))


def _spoil(design: Design, good: Array) -> Design:
    return replace(design, total=poison(design.total, good))


@checked(spoil=_spoil, witness=lambda design: design.total)
def factor_source(X: Problem | Design) -> Design:
    return factored(X) if isinstance(X, Design) else keeping_rows(factored(X), X)


def keeping_rows(design: Design, problem: Problem) -> Design:
    """Centring spreads an outlier's rounding over its column, which leave-one-out must get past."""
    rows = design.problem.X._replace(given=problem.X.unaltered())
    return replace(design, problem=replace(design.problem, X=rows))


def kept_in_result(design: Design, lam: Array) -> Design:
    """Slimmed, and marked as bad if the input was, which `checked` says through `lam` alone."""
    return _spoil(design.slimmed(), ~jnp.isnan(lam).all())

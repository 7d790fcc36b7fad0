"""Leave-one-out and GCV over a grid of (p, λ), to choose a model size from data alone."""

from typing import Any

from jax import Array

from jaxridge._arguments import FIT, flat_grid, read_lam, read_ps
from jaxridge._centring import Table
from jaxridge._checks import checked, require_axes
from jaxridge._design import Design
from jaxridge._factor import read_regression
from jaxridge._problem import Problem
from jaxridge._scores import NOTHING_LEFT, Score, gcv_score, loo_score
from jaxridge._sizes import for_each_size

# Past this many multiply-adds, narrower copies of the design save more than they take to compile.
_WORK_FOR_SEVERAL_WIDTHS = 5e9


def loo_grid(
    X: Any,
    y: Any,
    lams: Any,
    *,
    ps: Any,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """`loo` of the first p columns of `X`, `(n, P)`: `(len(ps), len(lams)) + y.shape[1:]`.

    >>> ridge.loo_grid(X, y, [0.01, 1.0], ps=[1, 3, 5]).shape
    (3, 2)
    """
    return _evaluate(loo_score, X, y, lams, ps, intercept, weights, tikhonov)


def gcv_grid(
    X: Any,
    y: Any,
    lams: Any,
    *,
    ps: Any,
    intercept: str = FIT,
    weights: Any = None,
    tikhonov: Any = None,
) -> Array:
    """`gcv` of the first p columns of `X`, `(n, P)`: `(len(ps), len(lams)) + y.shape[1:]`.

    >>> ridge.gcv_grid(X, y, [0.01, 1.0], ps=[1, 3, 5]).shape
    (3, 2)
    """
    return _evaluate(gcv_score, X, y, lams, ps, intercept, weights, tikhonov)


def _evaluate(
    score: Score, X: Any, y: Any, lams: Any, ps: Any, intercept: str, weights: Any, tikhonov: Any
) -> Array:
    if isinstance(X, Design):
        raise ValueError("X is factored, but each p needs factors of its own: pass the array")
    problem, targets = read_regression(X, "y", y, intercept, weights, tikhonov)
    lams = read_lam(lams, targets.values.dtype)
    require_axes("lams", lams.shape, "number of λ,")
    return _score_grid(
        X=problem, y=targets, lam=lams, score=score, ps=read_ps(ps, problem.shape[1])
    )


@checked("score", "ps", undefined=NOTHING_LEFT)
def _score_grid(X: Problem, y: Table, lam: Array, score: Score, ps: tuple[int, ...]) -> Array:
    widths = 3 if len(ps) * X.shape[0] * max(ps) ** 2 > _WORK_FOR_SEVERAL_WIDTHS else 1
    scores = for_each_size(lambda narrow: score(narrow, y, flat_grid(lam)[0]), X, ps, widths)
    return scores.reshape(len(ps), len(lam), *y.values.shape[1:])

"""One draw's errors over a grid of (p, λ): by the fast kernel, or one p at a time.

The second route is `errors` itself. It is far slower, and serves for derivatives and for what
the kernels do not cover: a Γ that is not diagonal, and noise that differs by row and by target.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge import _linalg
from jaxridge._anchors import Nested, Totals, over_anchors
from jaxridge._blocks import by_blocks, by_svd
from jaxridge._centring import Rows, Table, centred
from jaxridge._design import Design
from jaxridge._errors import exact_errors
from jaxridge._factor import factored, regress
from jaxridge._linalg import matmul, pad_to, sqrt_or_none, weigh
from jaxridge._moments import Moments
from jaxridge._plan import Plan
from jaxridge._problem import Problem
from jaxridge._recursion import by_recursion
from jaxridge._root import Root, triangulate
from jaxridge._stream import Stream

# Training error, squared bias and variance, each (len(ps), len(lams), q).
Cells = tuple[Array, Array, Array]


class Draw(NamedTuple):
    problem: Problem
    mean: Table
    noise_var: Array
    test: Moments


def leading_columns(problem: Problem, p: int) -> Problem:
    X, tikhonov = jax.tree.map(lambda x: x[..., :p], (problem.X, problem.tikhonov))
    return replace(problem, X=X, tikhonov=tikhonov)


def for_each_size(
    fn: Callable[[Design], Any], problem: Problem, ps: tuple[int, ...], widths: int = 1
) -> Any:
    """Stack `fn` of the first p columns, factored, over `ps`.

    Later columns are set to zero, up to one of a few `widths`, so that code is not compiled per p.
    """
    sizes, place = np.unique(ps, return_inverse=True)
    parts = []
    for group in np.array_split(sizes, min(widths, len(sizes))):
        narrow = leading_columns(problem, int(group[-1]))

        def one(p: Array, narrow: Problem = narrow) -> Any:
            kept = jnp.arange(narrow.shape[1], dtype=p.dtype)[None] < p
            X, gamma = jax.tree.map(lambda x: jnp.where(kept, x, 0), narrow.X), narrow.tikhonov
            if gamma is not None and gamma.ndim == 2:
                gamma = jnp.where(kept, gamma, 0)
            return fn(factored(replace(narrow, X=X, tikhonov=gamma)))

        parts.append(lax.map(jax.checkpoint(one, prevent_cse=False), group.astype(np.int32)))
    return jax.tree.map(lambda *x: jnp.concatenate(x)[place], *parts)


def one_size_at_a_time(draw: Draw, lams: Array, ps: tuple[int, ...]) -> Cells:
    def errors(design: Design) -> Cells:
        test = draw.test.leading(design.shape[1])
        return exact_errors(regress(design, draw.mean), lams[:, None, None], draw.noise_var, test)

    return for_each_size(errors, draw.problem, ps)


def as_triangle(test: Moments, p: int) -> Moments:
    """The first p columns' moments as the kernels take them: p triangular rows without mass."""
    test = test.leading(p)
    stream = Stream(Rows(test.root.x), Rows(test.root.y), test.root.mass)
    x, y, outside = triangulate(stream, quick=False)
    return replace(test, root=Root(x, y, test.root.rest + outside))


class _Rotated(NamedTuple):
    X: Array
    y: Array
    outside: Array  # (q,): the squared norm of the targets that no column reaches
    noise: Array | None
    outside_noise: Array | float
    mean_noise: Array | float  # the variance of the training mean


def _rotate(problem: Problem, rows: Array, y: Array, by_row: Array | None) -> _Rotated:
    """Triangulate the centred rows, which also takes out the constant direction."""
    (n, p), skip, weights = rows.shape, int(problem.centres), problem.weights
    m = min(n - skip, p)
    if weights is None and by_row is None and n >= 8 * p:
        return _Rotated(
            *triangulate(Stream(Rows(rows), Rows(y), None)), None, n - skip - m, skip / n
        )
    root = sqrt_or_none(weights)
    columns, y = weigh(root, jnp.pad(rows, ((0, 0), (skip, 0)), constant_values=1)), weigh(root, y)
    if weights is None and by_row is None:
        R = _linalg.qr_triangle(jnp.concatenate([columns, y], 1))[skip:, skip:]
        return _Rotated(R[:m, :p], R[:m, p:], (R[m:, p:] ** 2).sum(0), None, n - skip - m, skip / n)
    Q, R = _linalg.qr(columns)
    variances = weigh(by_row, weigh(weights, jnp.ones(n, rows.dtype)))
    noise, along = matmul(Q.T, weigh(variances, Q)), matmul(Q.T, y)
    outside = ((y - matmul(Q, along)) ** 2).sum(0)
    with_mean = noise[skip:, :1] / R[0, 0] if skip else 0 * noise[:, :1]
    outside_noise = variances.sum() - jnp.trace(noise) if n > m + skip else 0
    y = jnp.concatenate([along[skip:], with_mean], 1)
    mean_noise = noise[0, 0] / R[0, 0] ** 2 if skip else 0
    return _Rotated(R[skip:, skip:], y, outside, noise[skip:, skip:], outside_noise, mean_noise)


def by_kernel(draw: Draw, lams: Array, plan: Plan, carefully: bool = False) -> tuple[Cells, Array]:
    """The cells, and whether to doubt them. `draw.test` comes from `as_triangle`."""
    problem, total = leading_columns(draw.problem, plan.columns), draw.problem.total_weight()
    rows, centre_x = problem.centred()
    y, centre_y = centred(draw.mean.as_matrix(), problem.weights, problem.centres)
    by_row = draw.noise_var.ndim == draw.mean.values.ndim
    rotated = _rotate(problem, rows, y, draw.noise_var if by_row else None)

    fitted, dropped = problem.intercept == "fit", problem.intercept == "drop"
    test = draw.test.about(centre_x * int(fitted), centre_y * int(fitted))
    F, t = jnp.roll(test.x, 1, 0), jnp.roll(test.y, 1, 0)
    if dropped:
        # Dropping the intercept adds the error at x = 0, y = 0 to the training error.
        F, t = (
            jnp.concatenate([-centre_x.sum(0)[None], F]),
            jnp.concatenate([-centre_y.sum(0)[None], t]),
        )
    gamma = jnp.ones_like(rows[0]) if problem.tikhonov is None else problem.tikhonov
    nested = Nested(rotated.X, rotated.y, F, pad_to(t, 0, rotated.y.shape[1]), gamma, rotated.noise)

    def kernel(anchor: Array, rho: Array) -> tuple[Totals, Array]:
        if not plan.stages:
            return by_blocks(nested, plan, anchor, rho)
        found, doubtful = by_recursion(nested, plan.stages, anchor, rho)
        return jax.tree.map(lambda x: x[np.array(plan.ps) - 1], found), doubtful

    if carefully:
        found, doubtful = by_svd(nested, plan.ps, total * lams), jnp.asarray(False)
    else:
        found, doubtful = over_anchors(kernel, total * lams, plan.lanes)

    # The first test row is the one whose prediction includes the training mean.
    with_mean = found.variance[:, 0] + rotated.mean_noise
    if rotated.noise is not None:
        with_mean -= 2 * found.with_mean[:, 0]
    train = (found.residual + rotated.outside[None, :, None]) / total
    train_noise = (found.energy + rotated.outside_noise) / total
    if dropped:
        train, train_noise = train + found.bias[:, 0], train_noise + with_mean
    variance = with_mean if fitted else found.variance[:, -1]
    scale = jnp.ones((1, 1, 1), lams.dtype) if by_row else draw.noise_var.reshape(1, 1, -1)
    train = train.mT + scale * jnp.maximum(train_noise, 0)[..., None]
    bias2 = found.bias[:, -1].mT + test.rest[None, None]
    return (
        train,
        bias2,
        jnp.broadcast_to(scale * jnp.maximum(variance, 0)[..., None], bias2.shape),
    ), doubtful

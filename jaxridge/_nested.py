"""One draw's errors over a grid of (p, λ), by a fast kernel."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge import _solvers
from jaxridge._anchors import Nested, Totals, over_anchors
from jaxridge._blocks import by_blocks, by_svd
from jaxridge._centring import Rows, centred
from jaxridge._linalg import matmul, pad_to, sqrt_or_none, weigh
from jaxridge._moments import Moments
from jaxridge._plan import Plan
from jaxridge._problem import Problem
from jaxridge._recursion import by_recursion
from jaxridge._root import Root, triangulate
from jaxridge._sizes import Cells, Draw, leading_columns
from jaxridge._stream import Stream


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
        R = _solvers.qr_triangle(jnp.concatenate([columns, y], 1))[skip:, skip:]
        return _Rotated(R[:m, :p], R[:m, p:], (R[m:, p:] ** 2).sum(0), None, n - skip - m, skip / n)
    Q, R = _solvers.qr(columns)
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
        F = jnp.concatenate([-centre_x.sum(0)[None], F])
        t = jnp.concatenate([-centre_y.sum(0)[None], t])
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
    variance = jnp.broadcast_to(scale * jnp.maximum(variance, 0)[..., None], bias2.shape)
    return (train, bias2, variance), doubtful

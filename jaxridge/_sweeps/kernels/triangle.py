"""One draw of a grid, rotated so that the first p columns reach only the first p rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge._core.types import PyTree
from jaxridge._data.diagonal import DiagonalRoot
from jaxridge._data.problem import Problem
from jaxridge._data.root import Root, triangulate
from jaxridge._data.rows import LazyRows, Rows, centred
from jaxridge._data.stream import Stream
from jaxridge._estimates.moments import Moments
from jaxridge._linalg import lapack
from jaxridge._linalg.arrays import pad_to, resize, unit_of, weigh
from jaxridge._linalg.chunks import each
from jaxridge._linalg.products import einsum, matmul

# From this many rows per column, a Gram matrix saves more than its accuracy test costs.
_TALL = 8


class Draw(NamedTuple):
    problem: Problem
    mean: Rows
    noise: Array
    test: Moments

    @property
    def by_row(self) -> bool:
        return self.noise.ndim == self.mean.values.ndim

    @property
    def noise_by_row(self) -> Array | None:
        return self.noise.reshape(len(self.noise), -1) if self.by_row else None

    def first_rows(self, n: int) -> "Draw":
        X, mean = (Rows(x.values[:n], x.origin) for x in (self.problem.X, self.mean))
        weights = None if self.problem.weights is None else self.problem.weights[:n]
        noise = self.noise[:n] if self.by_row else self.noise
        return Draw(replace(self.problem, X=X, weights=weights), mean, noise, self.test)

    def counting(self, count: Array | None) -> "Draw":
        """With the rows from `count` on given weight zero."""
        return self._replace(problem=_counting(self.problem, count))


def _counting(problem: Problem, count: Array | None) -> Problem:
    if count is None:
        return problem
    counted = jnp.arange(problem.shape[0], dtype=count.dtype) < count
    return replace(problem, weights=weigh(problem.weights, counted.astype(problem.dtype)))


def over_counts(fn: Callable[[Array | None], PyTree], counts: np.ndarray | None) -> PyTree:
    """Stack `fn` over these numbers of rows, or over None alone."""
    return (
        jax.tree.map(lambda x: x[None], fn(None))
        if counts is None
        else each(fn, jnp.asarray(counts))
    )


class Units(NamedTuple):
    """What y and the noise variances were divided by, so that their squares stay in range."""

    y: Array  # (q,)
    noise: Array  # (patterns,)


class Noise(NamedTuple):
    """The covariance of the rotated targets, for one noise pattern or for one per target."""

    inside: Array  # (patterns, m, m)
    with_mean: Array  # (patterns, m): with the training mean
    mean: Array  # (patterns,): that mean's variance
    total: Array  # (patterns,): over all centred rows, also those that no column reaches


class Triangle(NamedTuple):
    """Centred rows, each times the square root of its share of the weight, and then rotated.

    So sums of squares are means, and the penalty is λ rather than nλ.
    """

    X: Array  # (m, P), upper triangular
    y: Array  # (m, q)
    outside: Array  # (q,): the squared norm of the targets that no column reaches
    dimensions: Array  # of the centred rows that count
    # None for unit noise in rows of equal weight, whose covariance is the identity over n.
    noise: Noise | None
    centre_x: Array
    centre_y: Array
    units: Units
    rotation: Array | None  # (n, m): back to the rows, if it was asked for


def squarable_unit(columns: Array) -> Array:
    """Its own square is in range too."""
    limit = 2.0 ** (jnp.finfo(columns.dtype).maxexp // 2 - 4)
    return jnp.clip(unit_of(columns, 0)[0], 1 / limit, limit)


def rotate(
    problem: Problem,
    targets: Rows,
    by_row: Array | None = None,
    with_rotation: bool = False,
    count: Array | None = None,
) -> Triangle:
    """`by_row`, `(n, patterns)`, holds noise variances. Only the first `count` rows are read."""
    uneven, problem = problem.weights is not None or by_row is not None, _counting(problem, count)
    (n, p), skip, weights = problem.shape, int(problem.centres), problem.weights
    rows, centre_x = problem.centred()
    y, centre_y = centred(targets.as_matrix(), weights, problem.centres)
    shares = weigh(weights, jnp.ones(n, rows.dtype)) / problem.total_weight()
    dimensions = (shares > 0).astype(rows.dtype).sum() - skip
    # A leading column of ones takes the constant direction out exactly.
    columns = weigh(jnp.sqrt(shares), jnp.pad(rows, ((0, 0), (skip, 0)), constant_values=1))
    variances = jnp.ones((n, 1), rows.dtype) if by_row is None else by_row
    units, m = Units(squarable_unit(y), squarable_unit(variances)), max(1, min(n - skip, p))
    y = weigh(jnp.sqrt(shares), y / units.y[None])
    columns, y, noise, rotation = pad_to(columns, m + skip), pad_to(y, m + skip), None, None
    if uneven or with_rotation:
        Q, R = lapack.qr(columns)
        along, rotation = matmul(Q.T, y), Q[:n, skip:]
        parts = R[skip:, skip:], along[skip:], ((y - matmul(Q, along)) ** 2).sum(0)
        if uneven:
            variances = weigh(shares, variances / units.noise[None])
            cov = einsum("ni,ns,nj->sij", Q[:n], variances, Q[:n])
            mean, with_mean = skip * cov[:, 0, 0], skip * jnp.sign(R[0, 0]) * cov[:, 0, skip:]
            noise = Noise(cov[:, skip:, skip:], with_mean, mean, variances.sum(0) - mean)
    elif n >= _TALL * p and count is None:
        parts = triangulate(Stream(LazyRows(columns[:, skip:]), LazyRows(y), None))
    else:
        R = lapack.qr_triangle(jnp.concatenate([columns, y], 1))[skip:, skip:]
        parts = R[:m, :p], R[:m, p:], (R[m:, p:] ** 2).sum(0)
    return Triangle(*parts, dimensions, noise, centre_x, centre_y, units, rotation)


def as_triangle(test: Moments, p: int) -> Moments:
    """The first p columns' moments as p triangular rows, without derivatives."""
    test = test.leading(p)
    if isinstance(test.root, DiagonalRoot):
        return replace(test, root=Root(jnp.diag(test.root.x), test.root.y, test.root.rest))
    stream = Stream(LazyRows(test.root.x), LazyRows(test.root.y), test.root.mass)
    x, y, outside = triangulate(stream, quick=False)
    return replace(test, root=Root(x, y, test.root.rest + outside))


class Factors(NamedTuple):
    """The SVD U S Vᵀ of a triangle's first p columns. Null directions are zero in every field."""

    alive: Array  # (k,): 1, or 0 for a null direction
    inverse_values: Array  # (k,): 1/S, or 0 for an unpenalised direction
    along: Array  # (k, q): Uᵀy
    unreached: Array  # (q,): the squared norm of the rest of the triangle's y
    tested: Array  # (r, k): F V/S, for as many leading test rows F as these columns reach
    left: Array | None  # (m, k): U, if it was asked for
    # If `tested` ends in rows of its own, their targets `(k, q)` and what no fit changes, `(q,)`.
    targets: Array | None = None
    rest: Array | None = None

    def resized(self, k: int, r: int) -> "Factors":
        """With k directions and r test rows. Those left out must be padding."""
        return self._replace(
            alive=resize(self.alive, k),
            inverse_values=resize(self.inverse_values, k),
            along=resize(self.along, k),
            tested=resize(self.tested, r, k),
            left=None if self.left is None else resize(self.left, len(self.left), k),
        )

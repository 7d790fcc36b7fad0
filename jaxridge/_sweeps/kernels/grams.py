"""Far more columns than rows: every spectrum from n×n sums that run along the columns.

With K = X Xᵀ and G = X Σ Xᵀ for the test covariance Σ, both summed up to column p, a spectrum
costs one `eigh` of K. A smaller n is a leading block of the same sums. Time is n²P and memory nP.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.branching import tied_to
from jaxridge._core.host import on_cpu
from jaxridge._core.types import PyTree
from jaxridge._data.diagonal import DiagonalRoot
from jaxridge._data.penalty import Penalty
from jaxridge._data.problem import Problem
from jaxridge._data.root import Root, triangulate
from jaxridge._data.rows import LazyRows, Rows, gap
from jaxridge._data.stream import Stream
from jaxridge._linalg import lapack
from jaxridge._linalg.arrays import epsilon, weigh
from jaxridge._linalg.chunks import each, even_size
from jaxridge._linalg.products import matmul, outer
from jaxridge._linalg.svd import smallest_safe_square
from jaxridge._sweeps.kernels.plan import Plan
from jaxridge._sweeps.kernels.sizes import factors_of
from jaxridge._sweeps.kernels.spectrum import point_targets
from jaxridge._sweeps.kernels.triangle import Draw, Factors, Triangle, over_counts, rotate

# The largest condition of K + λ that leaves enough digits, by the size of the data's type. The
# sums are taken in float64 for both. G may lose a few more, as its bound is a worst case.
_CONDITION = {4: 1e10, 8: 1e8}
_MOST_LIFT = {4: 1e-5, 8: 1e-8}
# Columns are summed in blocks, which on a CPU stay in cache.
_LEAST_WIDTH, _WIDEST_ON_A_CPU = 32, 512


class _Sums(NamedTuple):
    kernel: Array  # (n, n): K
    points: Array  # (2, n): the products of the rows with the origin and with the test mean
    # For a diagonal Σ, G beside XΣ_xy. Otherwise X times the test root's transpose.
    tested: Array
    columns: Array  # how many are not zero


class Wide(NamedTuple):
    """One draw's rows about a point near their mean, with its columns divided by Γ."""

    X: Array
    points: Array  # (2, P): the origin and the test mean, about the same point
    test: Root
    sound: Array | bool

    @classmethod
    def of(cls, draw: Draw) -> Self:
        problem, test = draw.problem, draw.test.leading(draw.problem.shape[1])
        X, centre = problem.centred()
        mean = gap(test.centre_x, centre * int(problem.intercept == "fit"))
        points, root = jnp.stack([-centre.sum(0), mean]), test.root
        if root.mass is not None:
            share = jnp.sqrt(root.mass)
            root = Root(weigh(share, root.x), weigh(share, root.y), root.rest)
        root = root._replace(tangent_xx=None, tangent_xy=None)
        diagonal, divides = problem.penalty.divisor()
        if diagonal is not None:
            X, points = X / diagonal[None], points / diagonal[None]
            root = root._replace(x=root.x / jnp.expand_dims(diagonal, range(root.x.ndim - 1)))
        return cls(X, points, root, divides)

    def sums(self, start: Array | int, stop: Array | int, width: int) -> _Sums:
        """Of at most `width` columns."""
        P = self.X.shape[1]
        first = jnp.minimum(start, P - width)
        places = first + jnp.arange(width, dtype=first.dtype)

        def cut(x: Array, axis: int) -> Array:
            return lax.dynamic_slice_in_dim(x, first, width, axis)

        X = jnp.where(((places >= start) & (places < stop))[None], cut(self.X, 1), 0)
        if isinstance(self.test, DiagonalRoot):
            scaled = X * cut(self.test.x, 0)[None]
            tested = jnp.concatenate([outer(scaled), matmul(scaled, cut(self.test.y, 0))], 1)
        else:
            tested = matmul(X, cut(self.test.x, 1).T)
        reached = matmul(np.random.default_rng(0).normal(size=len(X)).astype(X.dtype), X) != 0
        return _Sums(
            outer(X), matmul(cut(self.points, 1), X.T), tested, reached.sum(dtype=np.int32)
        )

    def test_products(self, sums: _Sums) -> tuple[Array, Array]:
        """G and XΣ_xy."""
        if isinstance(self.test, DiagonalRoot):
            return sums.tested[:, : len(self.X)], sums.tested[:, len(self.X) :]
        return outer(sums.tested), matmul(sums.tested, self.test.y)


def _point_rows(points: Array, of_centre: Array, intercept: str) -> Array:
    """As `rows_to_test` lays them out. The first moves with the training mean, if any does."""
    points = points if intercept == "drop" else points[1:]
    return points.at[0].add(-of_centre) if intercept != "none" else points


def _from_sums(
    wide: Wide,
    sums: _Sums,
    products: tuple[Array, Array],
    rows: Triangle,
    intercept: str,
    size: int,
    least_lam: Array,
) -> tuple[Factors, Array]:
    """`rows.X` combines the leading rows of `wide` into centred ones.

    Also whether to trust it from `least_lam` up.
    """
    C, n, m = rows.X, rows.X.shape[1], len(rows.X)
    K = matmul(C, sums.kernel[:n, :n])
    squares, U = lapack.eigh(matmul(K, C.T))
    squares, U = squares[::-1], U[:, ::-1]
    alive = jnp.arange(m, dtype=np.int32) < jnp.minimum(
        sums.columns, rows.dimensions.astype(np.int32)
    )
    # Centring the sums cancels what the rows share, so they set the scale too.
    scale = jnp.maximum(squares[0], jnp.diagonal(sums.kernel[:n, :n]).mean() / m)
    least = jnp.maximum(scale / _CONDITION[size], smallest_safe_square(K))
    trusted = ((squares + least_lam > least) | ~alive).all() & jnp.isfinite(scale) & wide.sound
    squares = jnp.maximum(squares, least * epsilon(K) ** 0.5)
    inverse, U = jnp.where(alive, lax.rsqrt(squares), 0), jnp.where(alive[None], U, 0)
    along = matmul(U.T, rows.y)
    unreached = ((rows.y - matmul(U, along)) ** 2).sum(0)
    # Any root of G serves as the test rows. One of a singular G needs its rounding lifted.
    G, cross = matmul(matmul(C, products[0][:n, :n]), C.T), matmul(C, products[1][:n])
    lift = 4 * epsilon(G) * (jnp.trace(G) + jnp.diagonal(products[0][:n, :n]).mean())
    root = lapack.cholesky(G + (lift + jnp.finfo(G.dtype).tiny) * jnp.eye(m, dtype=G.dtype))
    targets = lapack.divide_upper(root, cross.T).T
    rest = wide.test.rest + jnp.maximum((wide.test.y**2).sum(0) - (targets**2).sum(0), 0)
    points = _point_rows(
        matmul(sums.points[:, :n], C.T), matmul(K, rows.centre_x.sum(0)), intercept
    )
    tested = matmul(jnp.concatenate([points, root]), U)
    # Under a steep spectrum G is far worse conditioned than K, and the lift passes for variance.
    gains = jnp.where(alive, (least / (squares + least_lam)) ** 2, 0)
    trusted &= lift * gains.sum() <= _MOST_LIFT[size] * matmul((tested**2).sum(0), gains)
    tested *= (inverse**2)[None]
    factors = Factors(alive.astype(U.dtype), inverse, along, unreached, tested, U, targets, rest)
    return factors, trusted & jnp.isfinite(root[-1, -1])


def _from_rows(wide: Wide, p: Array, rows: Triangle, problem: Problem) -> Factors:
    """The same from a factorisation of its own."""
    kept, n = jnp.arange(wide.X.shape[1], dtype=p.dtype) < p, rows.X.shape[1]
    X, penalty = jnp.where(kept[None], wide.X[:n], 0), problem.penalty
    # The columns are divided by Γ already, unless they are free.
    penalty = (
        Penalty() if penalty.divides else jax.tree.map(lambda x: jnp.abs(jnp.sign(x)), penalty)
    )
    factors, right = factors_of(Problem(Rows(matmul(rows.X, X)), None, penalty, "none"), rows, kept)
    F = wide.test.x
    F = weigh(F, right) if isinstance(wide.test, DiagonalRoot) else matmul(F, right)
    root, targets, rest = triangulate(Stream(LazyRows(F), LazyRows(wide.test.y), None), quick=False)
    points = _point_rows(wide.points, matmul(rows.centre_x.sum(0), X), problem.intercept)
    tested = jnp.concatenate([matmul(points, right), root])
    return factors._replace(tested=tested, targets=targets, rest=rest + wide.test.rest)


def by_grams(
    draw: Draw,
    plan: Plan,
    itemsize: int,
    visit: Callable[[Factors, Triangle, Root, Array], PyTree],
    least_lam: Callable[[Array], Array],
) -> tuple[PyTree, Array]:
    """Stack `visit(factors, triangle, test rows, p)` over the plan's n and sizes, and any doubt.

    `least_lam(p)` bounds the λ at which the factors will be read.
    """
    wide, intercept, sizes = Wide.of(draw), draw.problem.intercept, np.array(plan.sizes, np.int32)
    P = plan.columns
    width = min(P, max(_LEAST_WIDTH, -(-P // len(sizes))))
    width = (
        even_size(width, _WIDEST_ON_A_CPU)
        if on_cpu() and isinstance(wide.test, DiagonalRoot)
        else width
    )

    def combinations(rows: int, count: Array | None) -> Triangle:
        """The triangle of the identity, which says how to combine rows."""
        head = draw.first_rows(rows)
        identity = replace(head.problem, X=Rows(jnp.eye(rows, dtype=wide.X.dtype)))
        return rotate(identity, head.mean, head.noise_by_row, count=count)

    triangles = [
        over_counts(partial(combinations, rows), counts)
        for rows, counts, _ in plan.parts(len(wide.X))
    ]

    def at_size(sums: _Sums | None, p: Array) -> tuple[PyTree, Array]:
        products = None if sums is None else wide.test_products(sums)

        def one(rows: Triangle) -> tuple[PyTree, Array]:
            if sums is None or products is None:
                factors, trusted = _from_rows(wide, p, rows, draw.problem), jnp.asarray(True)
            else:
                factors, trusted = _from_sums(
                    wide, sums, products, rows, intercept, itemsize, least_lam(p)
                )
            assert factors.targets is not None and factors.rest is not None
            points = point_targets(rows, draw.test.centre_y, intercept)
            y, units = jnp.concatenate([points, factors.targets]), rows.units.y
            test = Root(factors.tested, y / units[None], factors.rest / units**2)
            return visit(factors, rows, test, p), ~trusted

        return jax.tree.map(lambda *x: jnp.concatenate(x), *(each(one, x) for x in triangles))

    def advance(sums: _Sums, span: Array) -> tuple[_Sums, tuple]:
        def add(i: Array, sums: _Sums) -> _Sums:
            return jax.tree.map(jnp.add, sums, wide.sums(span[0] + i * width, span[1], width))

        sums = lax.fori_loop(np.int32(0), -((span[0] - span[1]) // width), add, sums)
        return sums, at_size(sums, span[1])

    if plan.direct:
        found, doubtful = lax.map(partial(at_size, None), sizes)
    else:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: wide.sums(0, width, width)))
        spans = np.stack([np.r_[np.int32(0), sizes[:-1]], sizes], 1)
        found, doubtful = lax.scan(advance, tied_to(wide.X, zeros), jnp.asarray(spans))[1]
    return jax.tree.map(lambda x: x.swapaxes(0, 1), found), doubtful.any()

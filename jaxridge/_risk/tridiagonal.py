"""Cross-validation of a large kernel or wide design, without an eigendecomposition for each split.

K = Q T Qᵀ with a tridiagonal T costs a third of `eigh`, and every λ then costs one sweep along T.
It gives values alone.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import tied_to
from jaxridge._core.checks import FLOAT32
from jaxridge._core.fallbacks import fall_back_lazily
from jaxridge._core.host import on_cpu
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows, with_constant, without_constant
from jaxridge._data.splits import FoldPlan
from jaxridge._data.stream import row_products
from jaxridge._data.subsets import subset
from jaxridge._linalg import lapack
from jaxridge._linalg.arrays import pad_to, sqrt_or_none, weigh
from jaxridge._linalg.chunks import map_chunks
from jaxridge._linalg.double import in_double
from jaxridge._linalg.lazy_rule import rule_of, with_rule
from jaxridge._linalg.products import matmul
from jaxridge._linalg.svd import smallest_safe_square
from jaxridge._solvers.dual import reduced_kernel

_LEAST_ROWS = 256
_NUMBERS_AT_ONCE = 2**25


def suits_tridiagonal(problem: Problem, y: Rows, plan: FoldPlan, lam: Array) -> bool:
    """Q is applied to a vector for each λ and target, which must stay cheaper than Q itself."""
    n, by_rows = problem.shape[0], plan.groups is None and plan.blocks is None
    plain = problem.dual and problem.penalty.gamma is None and by_rows and on_cpu()
    # The kernel of centred rows does not know where the origin is.
    plain &= problem.is_kernel or problem.intercept != "drop"
    return plain and n >= _LEAST_ROWS and len(lam) * y.shape[1] <= n


def _sweep(diagonal: Array, beside: Array, shifts: Array, B: Array) -> tuple[Array, Array]:
    """Solve (T + shift) x = b for each column, and say which are positive definite."""

    def down(above: tuple[Array, Array], row: tuple[Array, ...]) -> tuple:
        (pivot, b), (d, e, own) = above, row
        found = d + shifts - e * e / pivot, own - e * b / pivot
        return found, found

    def up(below: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        pivot, b, e = row
        x = (b - e * below) / pivot
        return x, x

    zeros = tied_to((diagonal, shifts, B), jnp.zeros_like(shifts))
    swept: tuple[Array, Array] = lax.scan(
        down, (zeros + 1, zeros), (diagonal, jnp.pad(beside, (1, 0)), B)
    )[1]
    pivots, B = swept
    x = lax.scan(up, zeros, (pivots, B, jnp.pad(beside, (0, 1))), reverse=True)[1]
    return x, (pivots > 0).all(0)


def _errors(
    limit: float, problem: Problem, y: Rows, plan: FoldPlan, a: Array
) -> tuple[Array, Array]:
    """For a kernel `problem`. K + a may have a condition up to `limit`."""
    centres, shape = problem.centres, (len(a), y.shape[1])

    def one(split: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        train, targets = subset(problem, y, split[0], split[0], not plan.equal_trains)
        stream, centre_x, centre_y = train.stream(targets)
        weights, root = train.weights, sqrt_or_none(train.weights)
        K, b = reduced_kernel(stream.x.whole(), weights, centres), weigh(root, stream.y.whole())
        packed, diagonal, beside, scales = lapack.tridiagonal(K)
        rotate = partial(lapack.tridiagonal_rotation, packed, scales)
        b = jnp.tile(rotate(without_constant(b, weights) if centres else b, True), (1, len(a)))
        # One more column tells whether the least eigenvalue is large enough.
        size = jnp.abs(diagonal).max() + 2 * jnp.abs(beside).max()
        size = jnp.maximum(size, weigh(weights, jnp.diagonal(train.X.values)).max())
        shifts = jnp.append(jnp.broadcast_to(a[:, 0], shape).ravel(), a.min() - size / limit)
        x, definite = _sweep(diagonal, beside, shifts, pad_to(b, 0, len(shifts)))
        alpha = rotate(x[:, :-1], False)
        coef = weigh(root, with_constant(alpha, weights) if centres else alpha)
        test, wanted = subset(problem, y, split[1], split[0])
        fits = int(problem.intercept == "fit")
        predicted = matmul(test.X.relative_to(fits * centre_x), coef).reshape(-1, *shape)
        misses = wanted.relative_to(fits * centre_y)[:, None] - predicted
        trusted = definite[-1] & (size > smallest_safe_square(a)) & (train.total_weight() > 0)
        return weigh(test.weights, misses**2).sum(0), test.total_weight(), trusted

    # LAPACK gives each matrix of a batch one core.
    at_once = _NUMBERS_AT_ONCE // problem.X.values.size
    sums, weights, trusted = map_chunks(jax.vmap(one), (plan.train, plan.test), at_once)
    return sums.sum(0) / weights.sum(), trusted.all()


def _errors_of_any(
    limit: float, problem: Problem, y: Rows, plan: FoldPlan, lam: Array, total: Array
) -> tuple[Array, Array]:
    if not problem.is_kernel:
        x = problem.stream()[0].x
        problem = replace(problem, X=Rows(row_products(x, None)), is_kernel=True)
    return _errors(limit, problem, y, plan, total * lam)


def tridiagonal_errors(
    problem: Problem,
    y: Rows,
    plan: FoldPlan,
    lam: Array,
    total: Array,
    general: Callable[..., Array],
) -> Array:
    """`(L, q)`. `general` takes the same arguments, for derivatives and for a poor condition."""
    given, single = (problem, y, plan, lam, total), problem.dtype == FLOAT32
    # A kernel has no more accurate route, unless its own rounding decides the answer.
    limit = (1e6 if single else 1e10) if problem.is_kernel else (1e9 if single else 1e5)
    found, trusted = in_double(partial(_errors_of_any, limit), *given)
    found = fall_back_lazily(~trusted, partial(general, *lax.stop_gradient(given)), lambda: found)
    return with_rule(found, rule_of(general), given)

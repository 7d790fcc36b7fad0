"""Choose how to factor a problem, and factor it."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import varying_alike
from jaxridge._core.checks import FLOAT32, poison
from jaxridge._core.fallbacks import DEEPEST, Attempt, compiles, first_trusted
from jaxridge._core.types import PyTree
from jaxridge._data.problem import Problem
from jaxridge._data.rows import LazyRows, Rows
from jaxridge._data.stream import CrossProducts, Stream
from jaxridge._linalg.arrays import epsilon
from jaxridge._linalg.cholesky import worth_a_gram_matrix
from jaxridge._linalg.double import in_double
from jaxridge._linalg.lazy_rule import rule_of, with_rule
from jaxridge._solvers.basis import Factored, gram_basis, svd_basis
from jaxridge._solvers.design import Design, Regression
from jaxridge._solvers.direct import NormalEquations
from jaxridge._solvers.dual import DualDesign, dual_from_rows, dual_from_sums
from jaxridge._solvers.kernel import KernelDesign, from_kernel
from jaxridge._solvers.primal import PrimalDesign, primal_from_rows, primal_from_sums

# Below this many multiply-adds, an SVD costs no more than a Gram matrix and its eigenvectors.
_LEAST_WORK_FOR_EIGH = 1500
# Below this many, an SVD takes milliseconds, which no further route could repay the compiling of.
_LEAST_WORK_FOR_TWICE = 10**7

# While `tune` traces a loss, which it will evaluate many times: whether λ is a single number.
searching = jax.make_user_context(None)
# The routes to take in place of the table's, for a test or a caller that knows better.
forced = jax.make_user_context(None)


# Coefficients `(1, p, q)`, and for a kernel their part outside its null space.
Solved = tuple[Array, Array | None]


class Route(enum.IntEnum):
    CHOLESKY = enum.auto()
    DOUBLE_CHOLESKY = enum.auto()
    GRAM = enum.auto()
    DOUBLE_GRAM = enum.auto()
    GRAM_TWICE = enum.auto()
    SVD = enum.auto()
    KERNEL = enum.auto()


def choose(problem: Problem, one_fit: bool = False) -> tuple[Route, ...]:
    """The routes to try in turn. The first that trusts its own result gives it.

    | problem                                 | routes                          |
    |-----------------------------------------|---------------------------------|
    | `one_fit`: coefficients for a single λ  | CHOLESKY, DOUBLE_CHOLESKY, last |
    | a `Kernel`                              | KERNEL                          |
    | tiny, or wide with unpenalised columns  | SVD                             |
    | tall, with a matrix Γ or free columns   | GRAM, SVD                       |
    | large, in float64                       | GRAM, GRAM_TWICE, SVD           |
    | any other                               | GRAM, DOUBLE_GRAM, SVD          |

    "last" is the route that ends the problem's row below. DOUBLE routes run float32 data in
    float64, and so do SVD and KERNEL. float64 data skips them.

    | route           | factors                          | trusted up to a condition of    |
    |-----------------|----------------------------------|---------------------------------|
    | CHOLESKY        | Gram matrix + penalty, refined   | 1e4 in float32, 1e10 in float64 |
    | DOUBLE_CHOLESKY | the same                         | 1e10                            |
    | GRAM            | eigh of the smaller Gram matrix  | 300 in float32, 1e5 in float64  |
    | DOUBLE_GRAM     | the same, with null directions   | 1e10                            |
    | GRAM_TWICE      | two Cholesky passes, and an SVD  | 1e10                            |
    | SVD             | QR and an SVD of the rows        | any                             |
    | KERNEL          | eigh of the kernel matrix        | any                             |

    Every route works on the n×n side if `problem.dual`, and otherwise on the p×p side.
    """
    if forced.value is not None:
        return tuple(x for x in forced.value if one_fit or x >= Route.GRAM)
    routes: tuple[Route, ...] = Route.GRAM, Route.DOUBLE_GRAM, Route.SVD
    if problem.is_kernel:
        routes = (Route.KERNEL,)
    elif not worth_a_gram_matrix(problem.shape, _LEAST_WORK_FOR_EIGH):
        routes = (Route.SVD,)
    elif problem.penalty.divides is False:
        routes = (Route.SVD,) if problem.dual else (Route.GRAM, Route.SVD)
    elif problem.dtype != FLOAT32 and worth_a_gram_matrix(problem.shape, _LEAST_WORK_FOR_TWICE):
        routes = Route.GRAM, Route.GRAM_TWICE, Route.SVD
    if one_fit and worth_a_gram_matrix(problem.shape):
        routes = Route.CHOLESKY, Route.DOUBLE_CHOLESKY, routes[-1]
    return tuple(x for x in routes if problem.dtype == FLOAT32 or "DOUBLE" not in x.name)


def _attempt(route: Route, problem: Problem, stream: Stream) -> Attempt[tuple[Factored, Array]]:
    stream, penalty = lax.stop_gradient((stream, problem.penalty))
    number = jnp.asarray(route, problem.dtype)
    if route is Route.KERNEL:
        factor = partial(from_kernel, problem.centres, epsilon(problem.X.values))
        return True, lambda: (in_double(factor, stream), number)
    if route is Route.GRAM:
        sums = (
            partial(dual_from_sums, centres=problem.centres) if problem.dual else primal_from_sums
        )
        trusted, finish = sums(stream, penalty)
        return trusted, lambda: (finish(), number)
    side = dual_from_rows if problem.dual else primal_from_rows
    decompose = svd_basis if route is Route.SVD else gram_basis
    run = partial(side, decompose, problem.centres, epsilon(problem.X.values))
    found, trusted = in_double(run, stream, penalty)
    return trusted, lambda: (found, number)


def _spoil_route(found: tuple[Factored, Array], good: Array) -> tuple[Factored, Array]:
    """From there NaN enters the n of nλ, and so every result."""
    return found[0], poison(found[1], good)


def regress(
    source: Problem | Design, y: Rows | None, routes: Sequence[Route] | None = None
) -> Regression:
    """Factor unless that is done."""
    if isinstance(source, Design) and source.basis.left is None:
        regression = regress(source.problem, y)
        total = source.total + 0 * regression.design.total  # either may carry a NaN
        return regression._replace(design=replace(regression.design, total=total))
    if isinstance(source, Design):
        stream, _, centre_y = source.problem.stream(y)
        return Regression(source, stream.y.whole(), centre_y, None)
    stream, centre_x, centre_y = source.stream(y)
    attempts = [partial(_attempt, route, source, stream) for route in routes or choose(source)]
    (basis, projection), route = first_trusted(attempts, _spoil_route)
    problem = replace(source, X=Rows(stream.x.whole(), centre_x))
    side = KernelDesign if source.is_kernel else DualDesign if source.dual else PrimalDesign
    design = side(problem, basis, source.total_weight() + 0 * route, route)
    if isinstance(design, DualDesign) and design.columns is not None:
        design = replace(design, tangent=design.columns.drift())
    return Regression(design, stream.y.whole(), centre_y, projection)


def factored(source: Problem | Design) -> Design:
    return regress(source, None).design


def is_one_fit(problem: Problem, lam: Array) -> bool:
    """Whether `solve_once` serves."""
    return lam.size == 1 and choose(problem, one_fit=True)[0] < Route.GRAM


def solve_once(
    problem: Problem,
    y: Rows,
    stream: Stream,
    lam: Array,
    count: Array,
    products: CrossProducts | None = None,
) -> Solved:
    """For the penalty `count`·λ, given the `stream` and any known `products` of it."""
    if problem.dual and not problem.is_kernel and compiles(DEEPEST):
        # All branches then read one array, and a gradient gets one array back from them.
        rows = stream.x.whole()
        problem, stream = replace(problem, X=Rows(rows)), stream._replace(x=LazyRows(rows))
    problem, y, stream, lam, count, products = varying_alike(
        (problem, y, stream, lam.reshape(()), count, products)
    )
    given, routes = (problem, y, lam, count), choose(problem, one_fit=True)
    # A factor in float64 is of no use to a derivative in float32, which takes a basis. So does a
    # search, since a basis needs no λ.
    bases = [x for x in choose(problem) if x not in (Route.GRAM, Route.GRAM_TWICE)]
    direct = [
        x for x in routes if x is Route.CHOLESKY or (x < Route.GRAM and searching.value is None)
    ]
    last = routes[-1:] if Route.DOUBLE_CHOLESKY in direct else bases

    def by_basis(routes: Sequence[Route], *given: PyTree) -> Solved:
        problem, y, lam, count = given
        regression, a = regress(problem, y, routes).at(lam.reshape(1, 1, 1), count)
        return regression.coefficients(a), regression.seen_coefficients(a)

    def solved(coef: Array) -> Solved:
        return coef[None], coef[None] if problem.is_kernel else None

    def attempt(route: Route) -> Attempt[Solved]:
        equations = NormalEquations.of(problem, stream, lam, count)
        if route is Route.CHOLESKY:
            trusted, finish = equations.attempt(epsilon(lam), products)
            return trusted, lambda: solved(finish())
        trusted, coef = in_double(partial(NormalEquations.solved, eps=epsilon(lam)), equations)
        smooth = rule_of(jax.checkpoint(partial(by_basis, bases)))
        return trusted, lambda: with_rule(solved(coef), smooth, given)

    def finally_by_basis() -> Attempt[Solved]:
        return True, partial(jax.checkpoint(partial(by_basis, last)), *given)

    attempts: list[Callable[[], Attempt[Solved]]] = [partial(attempt, route) for route in direct]
    return first_trusted([*attempts, finally_by_basis])

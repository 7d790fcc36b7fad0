"""Each row's error and prediction from the fit without it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import fall_back, tied_to
from jaxridge._core.fallbacks import DEEPEST, compiles
from jaxridge._data.problem import Problem
from jaxridge._data.rows import Rows
from jaxridge._linalg.arrays import epsilon
from jaxridge._linalg.autodiff import graft
from jaxridge._linalg.chunks import map_penalties
from jaxridge._linalg.products import matmul
from jaxridge._solvers.choose import factored, regress
from jaxridge._solvers.design import Design, Regression
from jaxridge._solvers.factor import problem_of, uncentred
from jaxridge._solvers.left_out import LeftOut
from jaxridge._solvers.leverage import DROWNING
from jaxridge._solvers.residuals import Residuals, dropped_intercept, in_own_units


def predictions(X: Problem | Design, y: Rows, lam: Array) -> Array:
    """`(L, n, q)`."""
    design, a = factored(X).at(lam)
    return _counted(X, design, y.as_matrix(), a)


def predictions_with_absent_rows(X: Problem | Design, y: Rows, lam: Array) -> tuple[Array, Array]:
    """`(L, n, q)`, and where a zero stands in for what an absent row's X leaves unknown."""
    (design, a), y = factored(X).at(lam), y.as_matrix()
    assert design.weights is not None
    found, absent = _counted(X, design, y, a), (design.weights == 0)[None, :, None]
    rows = problem_of(X).X.unaltered().relative_to(design.centre)

    @jax.checkpoint
    def from_the_full_fit() -> tuple[Array, Array]:
        usable = jnp.isfinite(rows).all(1, keepdims=True)
        full = _full_fit_at(jnp.where(usable, rows, 0), design, y, a)
        # The ceiling keeps a sum of them finite.
        known = usable[None] & ~(jnp.abs(full) > float(jnp.finfo(a.dtype).max) / full.size)
        # A row's own weight would move the full fit, so `found` has the better derivatives.
        gap, size = (jnp.abs(x).sum(1, keepdims=True) for x in (rows - design.rows, rows))
        full = graft(full, jnp.where((gap <= epsilon(a) ** 0.5 * size)[None], found, full))
        return jnp.where(absent, jnp.where(known, full, 0), found), absent & ~known

    return fall_back(absent.any(), from_the_full_fit, lambda: (found, jnp.zeros(found.shape, bool)))


def _full_fit_at(centred_rows: Array, design: Design, y: Rows, a: Array) -> Array:
    y, units = in_own_units(y)
    regression, maps = regress(design, y), design.maps()
    if design.intercept == "drop":
        centred_rows += design.centre.sum(0)[None]
    left = design.seen(matmul(centred_rows, maps.right))
    fitted = design.pencil(maps, a).between(left, regression.along())
    if design.intercept == "fit":
        fitted += regression.centre_y.sum(0)[None, None]
    return fitted * units[None]


def _counted(X: Problem | Design, design: Design, y: Rows, a: Array) -> Array:
    """A target less its error keeps that target's rounding. One that drowns the rest is zeroed."""
    sizes = jnp.abs(y.absolute())
    if design.weights is not None:
        sizes = jnp.where((design.weights > 0)[:, None], sizes, 0)
    large = sizes > sizes.max(0, keepdims=True) / DROWNING
    drowning = large & (large.sum(0, keepdims=True) == 1)

    def predict(y: Rows, targets: Array) -> Array:
        y, units = in_own_units(y)
        return over_left_out(regress(design, y), X, a, lambda e: targets[None] - e * units[None])

    if not compiles(DEEPEST):
        return predict(y, jnp.where(drowning, jnp.nan, y.absolute()))

    def overwrite(found: Array, again: Array) -> tuple[Array, None]:
        zero = 0 if y.origin is None else -y.origin.sum(0)[None]
        tamed = Rows(jnp.where(again & drowning, zero, y.values), y.origin)
        wanted = (drowning | ~again)[None]
        anew = jax.checkpoint(lambda: jnp.where(wanted, predict(tamed, tamed.absolute()), found))
        return fall_back(wanted.any(), anew, lambda: found), None

    empty = tied_to((design, y, a), jnp.zeros((len(a), *y.shape), a.dtype))
    return lax.scan(overwrite, empty, jnp.array([False, True]))[0]


def over_left_out(
    regression: Regression, X: Problem | Design, a: Array, reduce: Callable[[Array], Array]
) -> Array:
    """Apply `reduce` to the errors `(L, n, q)`, for a few penalties at a time.

    Rows of leverage near 1 are measured again on `X`.
    """
    rows = LeftOut.of(Residuals.of(regression), uncentred(X).X.values)

    def chunk(a: Array) -> Array:
        errors = rows.errors(a)
        if regression.design.intercept == "drop":
            offset, influence = dropped_intercept(regression, a)
            errors = offset + errors * (1 - influence)
        return reduce(errors)

    return map_penalties(chunk, a, regression.y.size)

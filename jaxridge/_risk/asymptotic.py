"""The deterministic equivalent: the errors that Gaussian designs tend to as n and p grow.

Ridge at λ then behaves like the population's own ridge fit at a larger penalty κ, which solves

    κ (m − tr Z_κ) = nλ,    m = n, less 1 if the rows are centred.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.branching import tied_to
from jaxridge._core.checks import cast, is_traced, poison
from jaxridge._core.types import ArrayLike, Shape
from jaxridge._data.arguments import read_intercept, read_lam, read_ps
from jaxridge._data.checked import checked
from jaxridge._data.penalty import Penalty, read_penalty
from jaxridge._data.root import Root
from jaxridge._data.rows import gap
from jaxridge._estimates.moments import Moments, require_moments
from jaxridge._estimates.population import PopulationRidge, population_ridge
from jaxridge._linalg.arrays import epsilon
from jaxridge._linalg.autodiff import graft
from jaxridge._linalg.products import einsum
from jaxridge._risk.errors import Errors, assemble

_BISECTIONS, _NEWTON_STEPS = 18, 4
# Each step from the root doubles the number of derivatives that are right.
_STEPS_FOR_DERIVATIVES = 2


def asymptotic_errors(
    moments: Moments,
    lam: ArrayLike,
    *,
    n: ArrayLike,
    ps: ArrayLike | None = None,
    test: Moments | None = None,
    intercept: str = "fit",
    tikhonov: ArrayLike | None = None,
) -> Errors:
    """The random-matrix limit of `errors`, averaged over designs: the curve through a `sweep`.

    Fields have the axes of `n`, then `ps` if given, then those of `lam`, then the targets. The
    test error is infinite at `lam = 0` where the rank equals the rows that centring leaves.

    Args:
        moments: The training population. Its `noise_var` is the training noise.
        n: The number of training rows, or an array of them. It need not be whole.
        ps: Model sizes: each fits the first p columns and leaves the others to act as noise.
        test: The population to test on. By default the training one.

    >>> ridge.asymptotic_errors(population, 0.1, n=[10, 100]).test
    Array([0.277, 0.059], dtype=float32)
    """
    require_moments("moments", moments, *_layout(moments), "")
    test, dtype = moments if test is None else test, moments.count.dtype
    require_moments("test", test, *_layout(moments), f"moments is {moments}")
    n, intercept = cast("n", n, dtype), read_intercept(intercept)
    if n.size == 0 or not (is_traced(n) or (np.asarray(n) > (intercept != "none")).all()):
        raise ValueError(f"n must be above {int(intercept != 'none')}, not {n}")
    return _asymptotic(
        moments=moments,
        lam=read_lam(lam, dtype),
        n=n,
        test=test.astype(dtype),
        penalty=read_penalty(tikhonov, (moments.p,) * 2, dtype),
        ps=None if ps is None else read_ps(ps, moments.p),
        intercept=intercept,
    )


def _layout(moments: Moments) -> tuple[int, Shape]:
    return getattr(moments, "p", 0), getattr(moments, "targets", ())


def _kappa(ridge: PopulationRidge, spare: Array, a: Array) -> Array:
    """`spare` is m less the rank. The equation is convex, so Newton's method from above is safe."""

    def newton(ridge: PopulationRidge, spare: Array, a: Array, kappa: Array) -> Array:
        lost, unequal = ridge.traces(kappa[:, None, None])
        slope = spare + lost + unequal
        return kappa - (kappa * (spare + lost) - a) / jnp.where(slope > 0, slope, jnp.inf)

    frozen, info = lax.stop_gradient((ridge, spare, a)), jnp.finfo(a.dtype)

    def halve(step: Array, high: Array) -> Array:
        trial = high - jnp.ldexp(width, -step - 1)
        kappa = jnp.exp(trial)
        above = frozen[1] + frozen[0].traces(kappa[:, None, None])[0] > frozen[2] / kappa
        return jnp.where(above, trial, high)

    top = tied_to(frozen, jnp.full_like(a, math.log(info.max) - 1))
    width = jnp.asarray(math.log(info.max) - math.log(info.tiny) - 2, a.dtype)
    kappa = jnp.exp(lax.fori_loop(0, _BISECTIONS, halve, top))
    kappa = lax.fori_loop(0, _NEWTON_STEPS, lambda _, x: newton(*frozen, x), kappa)
    kappa = jnp.where((a == 0) & (spare >= 0), 0, kappa) + 0 * frozen[2]
    for _ in range(_STEPS_FOR_DERIVATIVES):
        kappa = graft(kappa, newton(ridge, spare, a, kappa))
    return kappa


def _limit(
    moments: Moments, test: Moments, penalty: Penalty, intercept: str, n: Array, lam: Array
) -> tuple[Array, Array, Array]:
    """Training error, squared bias and variance, `(L, q)` each, for `(L,)` pairs of n and λ."""
    ridge, centre_x, centre_y = population_ridge(moments, intercept, penalty)
    centres, fits = int(intercept != "none"), int(intercept == "fit")
    m = poison(n - centres, n > centres)
    spare = m - ridge.rank()
    kappa = _kappa(ridge, spare, n * lam)
    lost, unequal = ridge.traces(kappa[:, None, None])
    # m − tr Z, from whichever side of its equation does not cancel, and m − tr Z².
    first = jnp.where(spare < 0, n * lam / jnp.where(spare < 0, kappa, 1), spare + lost)
    second, coef = first + unequal, ridge.coef(kappa[:, None, None])
    diverges = (second == 0)[:, None]
    second = jnp.where(second == 0, 1, second)

    def error(root: Root | None, x: Array, y: Array) -> Array:
        """Of the population's fit, on rows whose mean lies (x, y) from where it predicts 0."""
        shifted = (y[None] - einsum("p,lpq->lq", x, coef)) ** 2
        return shifted if root is None else shifted + root.squared_error(coef)

    def spread(root: Root, x: Array, adds_mean: int) -> Array:
        return ((ridge.spread(kappa[:, None, None], root, x) + adds_mean * m / n) / second)[:, None]

    noise = moments.noise_var.reshape(1, -1)
    missed = error(moments.root, gap(moments.centre_x, centre_x), gap(moments.centre_y, centre_y))
    train = (missed + noise) * (first / n * (first / second))[:, None]
    rounding = epsilon(lam) * moments.root.yy()[None]
    has_bias, has_noise = missed > rounding, noise > 0

    def unbounded(value: Array, has_source: Array) -> Array:
        return jnp.where(diverges & has_source, jnp.inf, value)

    if intercept == "drop":
        x, y = centre_x.sum(0), centre_y.sum(0)
        nothing = Root(0 * x[None], 0 * y[None], 0 * y)
        dropped = error(None, x, y) + (missed + noise) * spread(nothing, x, 1)
        train += unbounded(dropped, has_bias | has_noise)
    x, y = gap(test.centre_x, fits * centre_x), gap(test.centre_y, fits * centre_y)
    scale = spread(test.root, x, fits)
    bias2 = error(test.root, x, y) + missed * scale
    return train, unbounded(bias2, has_bias), unbounded(noise * scale, has_noise)


@checked("ps", "intercept")
def _asymptotic(
    moments: Moments,
    lam: Array,
    n: Array,
    test: Moments,
    penalty: Penalty,
    ps: tuple[int, ...] | None,
    intercept: str,
) -> Errors:
    pairs = [x.ravel() for x in jnp.meshgrid(n.ravel(), lam.ravel(), indexing="ij")]
    if ps is not None:
        moments, test = moments.leading(max(ps)), test.leading(max(ps))
        penalty = jax.tree.map(lambda gamma: gamma[..., : max(ps)], penalty)

    def of_size(p: Array | None) -> tuple[Array, ...]:
        kept, ones = jnp.ones(moments.p, lam.dtype), jnp.ones_like(moments.root.rest)
        if p is not None:
            kept = (jnp.arange(moments.p, dtype=p.dtype) < p).astype(lam.dtype)
        train, tested = [
            replace(x, root=x.root.scaled(kept, ones), centre_x=x.centre_x * kept[None])
            for x in (moments, test)
        ]
        narrow = penalty if penalty.is_diagonal else jax.tree.map(lambda x: x * kept[None], penalty)
        return _limit(train, tested, narrow, intercept, *pairs)

    if ps is None:
        parts = [x[None] for x in of_size(None)]
    else:
        parts = lax.map(jax.checkpoint(of_size, prevent_cse=False), np.array(ps, np.int32))
    shape = (*n.shape, *(() if ps is None else (len(ps),)), *lam.shape, *moments.targets)
    train, bias2, variance = (
        x.reshape(len(x), n.size, -1).swapaxes(0, 1).reshape(shape) for x in parts
    )
    return assemble(train, bias2, variance, test.noise_var)

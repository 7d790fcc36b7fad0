"""What a ridge fit leaves of its training data, accurate down to interpolation.

The residual operator is T = P + left diag(shrinkage) UᵀW, where P projects on what no λ can fit
and shrinkage = a/(s² + a). Values and derivatives in λ come from that sum, which cancels nothing.
Derivatives in the data come from T = I − left R UᵀW, which is smooth in them.

Where P vanishes (is "saturated"), residuals and 1 − leverage both go to zero with λ. Scores are
their ratios, so both can be asked for `rescaled`: divided by the largest shrinkage.

Every function takes `a` as `(L, 1, 1)` or `(L, 1, q)`, and keeps three axes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._data.rows import Rows
from jaxridge._linalg.arrays import unit_of, weigh
from jaxridge._linalg.autodiff import blend, graft
from jaxridge._linalg.pencil import logdet_change, trace, trace_of_sandwich
from jaxridge._linalg.products import apply, einsum, matmul
from jaxridge._solvers.basis import split_targets
from jaxridge._solvers.design import Design, Regression


@jax.custom_jvp
def _kept(a: Array, inverse_squares: Array) -> Array:
    return 1 / (1 + a * inverse_squares)


@_kept.defjvp
def _kept_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # Ordered so that nothing overflows in float32, whatever the units of X.
    r = _kept(*primals)
    return r, -r * ((primals[1] * r) * tangents[0])


def _shrinkage(a: Array, inverse_squares: Array) -> Array:
    return graft(1 / (1 + 1 / (a * inverse_squares)), -_kept(a, inverse_squares))


def _sum_over_directions(filters: Array, values: Array) -> Array:
    """`(L, k, 1 or q)` against `(k, q)`."""
    if filters.shape[2] == 1:
        return matmul(filters[..., 0], values)[:, None]
    return (filters * values[None]).sum(1, keepdims=True)


def in_own_units(y: Rows) -> tuple[Rows, Array]:
    """The targets as columns of about size 1, and the units `(1, q)` that make them so."""
    y = Rows(y.values, y.origin).as_matrix()
    units = unit_of(y.values, 0)
    return jax.tree.map(lambda x: x / units, y), units


def dropped_intercept(regression: Regression, a: Array) -> tuple[Array, Array]:
    """The intercept `(L, 1, q)`, and the weight `(L, n, Q)` of each row's target in it."""
    design, maps = regression.design, regression.design.maps()
    pencil, mean_x = (
        design.pencil(maps, a),
        design.seen(matmul(design.centre.sum(0)[None], maps.right))[0],
    )
    x = pencil.solve(regression.along())
    offset = regression.centre_y.sum(0)[None, None] - einsum("k,lkq->lq", mean_x, x)[:, None]
    pull = pencil.solve(
        jnp.broadcast_to(mean_x[:, None], (len(mean_x), a.shape[2])), transposed=True
    )
    return offset, design.shares()[None, :, None] - apply(maps.weighted, pull)


class Residuals(NamedTuple):
    """A design and centred targets, with their frozen split into P and the rest."""

    design: Design
    y: Array  # (n, q)
    along: Array  # (k, q): UᵀW y, zero in null directions
    outside: Array  # (n, q): P y
    floor: Array  # (q,): its weighted sum of squares
    outside_diagonal: Array  # (n,)
    dimensions: Array  # the rank of P
    row_count: Array  # rows of positive weight

    @classmethod
    def of(cls, regression: Regression) -> "Residuals":
        design, y, _, projection = regression
        maps, weights, frozen_y = lax.stop_gradient((design.maps(), design.weights, y))
        alive, centres = design.basis.alive, design.problem.centres
        weights = jnp.ones(len(y), y.dtype) if weights is None else weights
        row_count = (weights > 0).astype(y.dtype).sum()
        dimensions = lax.stop_gradient(row_count - int(centres) - alive.sum())
        diagonal = (
            1 - (maps.left * maps.weighted).sum(1) - (weights / weights.sum() if centres else 0)
        )
        vanishes = (dimensions <= 0) & (weights > 0)
        along, outside = split_targets(maps.left, maps.weighted, frozen_y)
        along *= alive[:, None]
        if design.problem.is_kernel:
            # Its null directions are known, and may be all that keeps a leverage from 1.
            assert design.basis.left is not None
            squares = weigh(weights, lax.stop_gradient(design.basis.left) ** 2)
            diagonal = jnp.where(weights > 0, matmul(squares, 1 - alive), diagonal)
            vanishes |= diagonal < lax.stop_gradient(design.basis.rounding) ** 2
        outside = jnp.where(vanishes[:, None], 0, outside)
        floor = weigh(weights, outside**2).sum(0)
        if projection is not None:
            along, floor = projection.y, jnp.where(vanishes.any(), 0, projection.rest)
        diagonal = jnp.where(vanishes, 0, jnp.maximum(diagonal, 0))
        frozen = lax.stop_gradient((along, outside, floor, diagonal))
        return cls(design, y, *frozen, dimensions, row_count)

    def inverse_squares(self) -> Array:
        """`(1, k, 1)`, zero for directions that never shrink."""
        basis = lax.stop_gradient(self.design.basis)
        return (basis.inverse_squares * basis.alive)[None, :, None]

    def divisor(self, a: Array, rescaled: Array | bool) -> Array:
        return jnp.where(rescaled, _shrinkage(a, self.inverse_squares().max()), 1)

    def relative_shrinkage(self, a: Array) -> Array:
        """Each shrinkage over the largest, which stays finite at a = 0."""
        inverse_squares = self.inverse_squares()
        ratio = inverse_squares / jnp.where(inverse_squares.any(), inverse_squares.max(), 1)
        return _shrinkage(a, inverse_squares) + ratio * _kept(a, inverse_squares)

    def shrinkages(self, a: Array, rescaled: Array | bool = False) -> Array:
        return jnp.where(
            rescaled, self.relative_shrinkage(a), _shrinkage(a, self.inverse_squares())
        )

    def gain(self, a: Array, rescaled: Array | bool) -> Array:
        """What multiplies a design's residuals: any factor that it leaves out, over the divisor."""
        dual = self.design.problem.dual
        return self._a_over_divisor(a, rescaled) if dual else 1 / self.divisor(a, rescaled)

    def _a_over_divisor(self, a: Array, rescaled: Array | bool) -> Array:
        return a + jnp.where(rescaled, 1 / self.inverse_squares().max(), 0)

    def smooth_residuals(self, a: Array, rescaled: Array | bool) -> Array:
        inside = apply(self.design.maps().left, self.shrinkages(a) * self.along[None])
        found = self.design.residuals(a, self.y, self.along, self.outside[None] + inside)
        return found * self.gain(a, rescaled)

    def sum_of_squares(self, a: Array, rescale: bool = False) -> Array:
        """The weighted residual sum of squares, `(L, 1, q)`."""

        def sharp(a: Array, self: Residuals) -> Array:
            shrinkages = self.shrinkages(a, rescale & (self.dimensions <= 0))
            return self.floor[None, None] + _sum_over_directions(shrinkages**2, self.along**2)

        def smooth(a: Array, self: Residuals) -> Array:
            residuals = self.smooth_residuals(a, rescale & (self.dimensions <= 0))
            return weigh(self.design.weights, (residuals**2).swapaxes(0, 1)).sum(0)[:, None]

        return blend(sharp, smooth, a, self)

    def objective(self, a: Array) -> Array:
        """The sum of squares plus the penalty, rescaled if saturated: `(L, 1, q)`."""

        def sharp(a: Array, self: Residuals) -> Array:
            shrinkages = self.shrinkages(a, self.dimensions <= 0)
            return self.floor[None, None] + _sum_over_directions(shrinkages, self.along**2)

        def smooth(a: Array, self: Residuals) -> Array:
            residuals = self.smooth_residuals(a, self.dimensions <= 0)
            return (weigh(self.design.weights, self.y)[None] * residuals).sum(1, keepdims=True)

        return blend(sharp, smooth, a, self)

    def trace(self, a: Array) -> Array:
        """tr T, rescaled if saturated: `(L, 1, Q)`."""

        def sharp(a: Array, self: Residuals) -> Array:
            return self.dimensions + self.shrinkages(a, self.dimensions <= 0).sum(1, keepdims=True)

        def smooth(a: Array, self: Residuals) -> Array:
            maps, alive = self.design.maps(), lax.stop_gradient(self.design.basis.alive)[None]
            traced, saturated = self.design.pencil(maps, a).for_each, self.dimensions <= 0
            shrunk = traced(trace, maps.penalty * alive) * self._a_over_divisor(a, saturated)
            woken = traced(trace, maps.gram * (1 - alive)) / self.divisor(a, saturated & (a > 0))
            return self.dimensions + shrunk - woken

        return blend(sharp, smooth, a, self)

    def logdet(self, a: Array) -> Array:
        """−Σ log shrinkage over penalised directions, rescaled if saturated: `(L, 1, Q)`."""

        def sharp(a: Array, self: Residuals) -> Array:
            shrinkages = jnp.where(
                self.inverse_squares() > 0, self.shrinkages(a, self.dimensions <= 0), 1
            )
            return -jnp.log(shrinkages).sum(1, keepdims=True)

        def smooth(a: Array, self: Residuals) -> Array:
            maps, basis = self.design.maps(), self.design.basis
            change = self.design.pencil(maps, a).for_each(logdet_change)
            shrinking = (self.inverse_squares() > 0).astype(a.dtype).sum()
            penalised = (
                len(maps.gram)
                - (basis.inverse_squares == 0).astype(a.dtype).sum()
                - basis.undetermined
            )
            rescaling = shrinking * jnp.log(self.divisor(a, self.dimensions <= 0))
            return change - penalised * jnp.log(a) + rescaling

        return blend(sharp, smooth, a, self)

    def noise_energy(self, a: Array, noise: Array | None) -> Array:
        """E‖T ε‖², weighted, for independent noise of these variances, or of 1: `(L, 1, 1)`."""
        plain = noise is None and self.design.weights is None

        def loads(self: Residuals, noise: Array | None) -> Array:
            ones = jnp.ones(len(self.y), self.y.dtype)
            return weigh(noise, weigh(self.design.weights, ones))

        def sharp(a: Array, self: Residuals, noise: Array | None) -> Array:
            if plain:
                return self.dimensions + (self.shrinkages(a) ** 2).sum(1, keepdims=True)
            loading = weigh(noise, self.design.maps().weighted ** 2).sum(0)
            floor = (loads(self, noise) * self.outside_diagonal).sum()
            return floor + _sum_over_directions(self.shrinkages(a) ** 2, loading[:, None])

        def smooth(a: Array, self: Residuals, noise: Array | None) -> Array:
            design, maps, load = self.design, self.design.maps(), loads(self, noise)
            pencil = design.pencil(maps, a)
            share = load * design.shares()
            grams = design.noise_gram(maps, noise), design.left_gram(maps)
            crossed = maps.gram if plain else matmul(maps.weighted.T, weigh(load, maps.left))
            fitted = trace_of_sandwich(pencil, *grams, plain)
            return ((load - share).sum() - 2 * trace(pencil, crossed) + fitted)[:, None, None]

        return blend(sharp, smooth, a, self, noise)

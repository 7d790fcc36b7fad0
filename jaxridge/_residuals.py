"""What a ridge fit leaves of its training data, accurate down to interpolation.

The residual operator is T = P + write diag(leak) readᵀ, where P projects on what no λ can fit
and leak = a/(s² + a). Values and derivatives in λ come from that sum, which cancels nothing.
Derivatives in the data come from T = I − write R readᵀ, which is smooth in them.

Where P vanishes (is "saturated"), residuals and 1 − leverage both go to zero with λ. Scores are
their ratios, so both can be asked for `rescaled`: divided by the largest leak.

Every function takes `a` as `(L, 1, 1)` or `(L, 1, q)`, and keeps three axes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._autodiff import blend, graft, not_negative
from jaxridge._centring import Table
from jaxridge._design import Design
from jaxridge._factor import Regression
from jaxridge._gram_basis import split_targets
from jaxridge._inverse import Inverse, logdet_change, trace, trace_of_sandwich
from jaxridge._linalg import einsum, matmul, weigh
from jaxridge._products import apply
from jaxridge._units import unit_of


@jax.custom_jvp
def _shrink(a: Array, stiffness: Array) -> Array:
    return 1 / (1 + a * stiffness)


@_shrink.defjvp
def _shrink_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # Ordered so that nothing overflows in float32, whatever the units of X.
    r = _shrink(*primals)
    return r, -r * ((primals[1] * r) * tangents[0])


def _leak(a: Array, stiffness: Array) -> Array:
    return graft(1 / (1 + 1 / (a * stiffness)), -_shrink(a, stiffness))


def _sum_over_directions(filters: Array, values: Array) -> Array:
    """`(L, k, 1 or q)` against `(k, q)`."""
    if filters.shape[2] == 1:
        return matmul(filters[..., 0], values)[:, None]
    return (filters * values[None]).sum(1, keepdims=True)


def for_each_penalty(inverse: Inverse, fn: Callable[[Inverse], Array]) -> Array:
    """Lay the `(L·Q,)` or `(L·Q, n)` results of `fn` out as `(L, 1 or n, Q)`."""
    count, _, columns = inverse.a.shape
    return fn(inverse.one_penalty_each()).reshape(count, columns, -1).mT


def in_own_units(y: Table) -> tuple[Table, Array]:
    """The targets as columns of about size 1, and the units `(1, q)` that make them so."""
    y = Table(y.values, y.origin).as_matrix()
    units = unit_of(y.values, 0)
    return jax.tree.map(lambda x: x / units, y), units


def dropped_intercept(regression: Regression, a: Array) -> tuple[Array, Array]:
    """The intercept `(L, 1, q)`, and the weight `(L, n, Q)` of each row's target in it."""
    design, maps = regression.design, regression.design.maps()
    inverse, mean_x = design.inverse(maps, a), matmul(design.centre.sum(0), maps.right)
    x = inverse.solve(regression.along())
    offset = regression.centre_y.sum(0)[None, None] - einsum("k,lkq->lq", mean_x, x)[:, None]
    pull = inverse.solve(
        jnp.broadcast_to(mean_x[:, None], (len(mean_x), a.shape[2])), transposed=True
    )
    return offset, design.shares()[None, :, None] - apply(maps.read, pull)


class Residuals(NamedTuple):
    """A design and centred targets, with their frozen split into P and the rest."""

    design: Design
    y: Array  # (n, q)
    along: Array  # (k, q): readᵀy, zero in null directions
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
        diagonal = 1 - (maps.write * maps.read).sum(1) - (weights / weights.sum() if centres else 0)
        vanishes = (dimensions <= 0) & (weights > 0) & design.spectral
        read = maps.read * alive[None] if design.problem.dual else maps.read
        along, outside = split_targets(maps.write, read, frozen_y, twice=design.spectral)
        outside = jnp.where(vanishes[:, None], 0, outside)
        floor = weigh(weights, outside**2).sum(0)
        if projection is not None:
            along, floor = projection.y, jnp.where(vanishes.any(), 0, projection.rest)
        diagonal = jnp.where(vanishes, 0, jnp.maximum(diagonal, 0))
        frozen = lax.stop_gradient((along, outside, floor, diagonal))
        return cls(design, y, *frozen, dimensions, row_count)

    def _blend(
        self,
        sharp: Callable[..., Array],
        smooth: Callable[..., Array],
        a: Array,
        *rest: Array | None,
    ) -> Array:
        if self.design.spectral:
            return blend(sharp, smooth, a, self, *rest)
        return graft(sharp(a, self, *rest), smooth(a, self, *rest))

    def stiffness(self) -> Array:
        """`(1, k, 1)`, zero for directions that never leak."""
        basis = lax.stop_gradient(self.design.basis)
        return (basis.stiffness * basis.alive)[None, :, None]

    def divisor(self, a: Array, rescaled: Array | bool) -> Array:
        return jnp.where(rescaled, _leak(a, self.stiffness().max()), 1)

    def relative_leaks(self, a: Array) -> Array:
        """Each leak over the largest, which stays finite at a = 0."""
        stiffness = self.stiffness()
        ratio = stiffness / jnp.where(stiffness.any(), stiffness.max(), 1)
        return _leak(a, stiffness) + ratio * _shrink(a, stiffness)

    def _leaks(self, a: Array, rescaled: Array | bool = False) -> Array:
        return jnp.where(rescaled, self.relative_leaks(a), _leak(a, self.stiffness()))

    def smooth_residuals(self, a: Array) -> Array:
        maps = self.design.maps()
        inverse, along = self.design.inverse(maps, a), self.design.read(self.y)
        if maps.escape is None:
            return self.y[None] - self.design.write(inverse.solve(graft(self.along, along)))
        return a * apply(maps.escape, inverse.solve(along))

    def sum_of_squares(self, a: Array, rescale: bool = False) -> Array:
        """The weighted residual sum of squares, `(L, 1, q)`."""

        def sharp(a: Array, self: Residuals) -> Array:
            leaks = self._leaks(a, rescale & (self.dimensions <= 0))
            return self.floor[None, None] + _sum_over_directions(leaks**2, self.along**2)

        def smooth(a: Array, self: Residuals) -> Array:
            residuals = self.smooth_residuals(a) / self.divisor(a, rescale & (self.dimensions <= 0))
            return weigh(self.design.weights, (residuals**2).swapaxes(0, 1)).sum(0)[:, None]

        return self._blend(sharp, smooth, a)

    def objective(self, a: Array) -> Array:
        """The sum of squares plus the penalty, rescaled if saturated: `(L, 1, q)`."""

        def sharp(a: Array, self: Residuals) -> Array:
            leaks = self._leaks(a, self.dimensions <= 0)
            return self.floor[None, None] + _sum_over_directions(leaks, self.along**2)

        def smooth(a: Array, self: Residuals) -> Array:
            residuals = self.smooth_residuals(a) / self.divisor(a, self.dimensions <= 0)
            return (weigh(self.design.weights, self.y)[None] * residuals).sum(1, keepdims=True)

        return self._blend(sharp, smooth, a)

    def trace(self, a: Array) -> Array:
        """tr T, rescaled if saturated: `(L, 1, Q)`."""

        def sharp(a: Array, self: Residuals) -> Array:
            return self.dimensions + self._leaks(a, self.dimensions <= 0).sum(1, keepdims=True)

        def smooth(a: Array, self: Residuals) -> Array:
            maps = self.design.maps()
            dof = for_each_penalty(self.design.inverse(maps, a), lambda R: trace(R, maps.gram))
            rows = self.row_count - int(self.design.problem.centres)
            return (rows - dof) / self.divisor(a, self.dimensions <= 0)

        return self._blend(sharp, smooth, a)

    def logdet(self, a: Array) -> Array:
        """−Σ log leak over penalised directions, rescaled if saturated: `(L, 1, Q)`."""

        def sharp(a: Array, self: Residuals) -> Array:
            leaks = jnp.where(self.stiffness() > 0, self._leaks(a, self.dimensions <= 0), 1)
            return -jnp.log(leaks).sum(1, keepdims=True)

        def smooth(a: Array, self: Residuals) -> Array:
            maps, basis = self.design.maps(), self.design.basis
            inverse = self.design.inverse(maps, a)
            change = for_each_penalty(inverse, logdet_change)
            if maps.escape is not None:
                flat = Inverse(
                    0 * maps.gram,
                    maps.penalty,
                    1 + 0 * a[:1, :, :1],
                    1 / basis.stiffness[None, :, None],
                )
                change -= logdet_change(flat)[0]
            leaking = (self.stiffness() > 0).astype(a.dtype).sum()
            penalised = (
                len(maps.gram) - (basis.stiffness == 0).astype(a.dtype).sum() - basis.undetermined
            )
            rescaling = leaking * jnp.log(self.divisor(a, self.dimensions <= 0))
            return change - penalised * jnp.log(a) + rescaling

        return self._blend(sharp, smooth, a)

    def noise_energy(self, a: Array, noise: Array | None) -> Array:
        """E‖T ε‖², weighted, for independent noise of these variances, or of 1: `(L, 1, 1)`."""
        plain = noise is None and self.design.weights is None

        def loads(self: Residuals, noise: Array | None) -> Array:
            ones = jnp.ones(len(self.y), self.y.dtype)
            return weigh(noise, weigh(self.design.weights, ones))

        def sharp(a: Array, self: Residuals, noise: Array | None) -> Array:
            if plain:
                return self.dimensions + (self._leaks(a) ** 2).sum(1, keepdims=True)
            read = weigh(noise, self.design.maps().read ** 2).sum(0)
            floor = (loads(self, noise) * self.outside_diagonal).sum()
            return floor + _sum_over_directions(self._leaks(a) ** 2, read[:, None])

        def smooth(a: Array, self: Residuals, noise: Array | None) -> Array:
            design, maps, load = self.design, self.design.maps(), loads(self, noise)
            inverse = design.inverse(maps, a)
            share = load * design.shares()
            read, write = design.noise_gram(maps, noise), design.write_gram(maps)
            crossed = maps.gram if plain else matmul(maps.read.T, weigh(load, maps.write))
            fitted = trace_of_sandwich(inverse, read, write, plain and design.spectral)
            return ((load - share).sum() - 2 * trace(inverse, crossed) + fitted)[:, None, None]

        if not self.design.spectral:
            return not_negative(smooth(a, self, noise))
        return blend(sharp, smooth, a, self, noise)

"""The exact errors of one design as a closed form in λ, for the grid functions.

A direction with singular value s keeps the share h = 1/(1 + λ/s²) of its target w, so

    train = Σ (1 − h)² (w² + noise),    bias² = ‖t − G (h w)‖²,    variance = E ‖G (h ε)‖²

for test rows G and their targets t. Plain autodiff in λ is right to any order.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxridge._data.root import Root
from jaxridge._data.rows import gap
from jaxridge._estimates.moments import Moments
from jaxridge._linalg.arrays import pad_to
from jaxridge._linalg.autodiff import graft, not_negative
from jaxridge._linalg.chunks import map_penalties
from jaxridge._linalg.folding import fold, squared_misses
from jaxridge._linalg.products import einsum, matmul
from jaxridge._sweeps.kernels.triangle import Factors, Triangle, Units

# Training error, squared bias and variance. Each ends in axes for λ and for the targets.
Cells = tuple[Array, Array, Array]


class Sums(NamedTuple):
    """What the cells are made of, in a triangle's units. Each ends in axes as they do."""

    train: Array
    noise: Array  # in the training error
    # On the test rows, and then at the origin if the intercept is dropped.
    biases: list[Array]
    variances: list[Array]

    def cells(self, units: Units, noise_var: Array) -> Cells:
        """`noise_var`, `(1,)` or `(q,)`, multiplies the noise patterns."""
        axes = range(self.train.ndim - 1)
        square, level = (jnp.expand_dims(x, axes) for x in (units.y**2, noise_var * units.noise))
        train, noise = sum(self.biases[1:], self.train), sum(self.variances[1:], self.noise)
        variance = jnp.broadcast_to(level * self.variances[0], train.shape)
        return square * train + level * noise, square * self.biases[0], variance


class Tested(NamedTuple):
    """Test rows. Noise adds `constant + linear·h + hᵀ quadratic h` to their error."""

    rows: Array  # (r, k)
    targets: Array  # (r, q)
    rest: Array  # (q,): the squared bias that no fit changes
    constant: Array  # (patterns,)
    linear: Array | None  # (patterns, k)
    quadratic: Array  # (patterns, k, k), or a diagonal (k,) if there is no `linear`


class Spectrum(NamedTuple):
    inverse_values: Array  # (k,): 1/s
    units: Units
    along: Array  # (k, q): w
    residual: Array  # (q,): the training error that no λ removes, without noise
    noise: Array  # (k, patterns): its variance along each direction
    residual_noise: Array  # (patterns,)
    test: Tested
    # The point x = 0, y = 0. The error there is what dropping the intercept adds in training.
    origin: Tested | None


def point_targets(triangle: Triangle, test_centre: Array, intercept: str) -> Array:
    """Those of the origin if the intercept is dropped, and of the test mean."""
    return _points(triangle.centre_y, test_centre, intercept)


def _points(centre: Array, test_centre: Array, intercept: str) -> Array:
    mean = gap(test_centre, centre * int(intercept == "fit"))
    return jnp.stack([-centre.sum(0)] * (intercept == "drop") + [mean])


def rows_to_test(triangle: Triangle, test: Moments, intercept: str) -> Root:
    """The origin if the intercept is dropped, the test mean, and then `test`'s triangle."""
    x = jnp.concatenate([_points(triangle.centre_x, test.centre_x, intercept), test.root.x])
    y = jnp.concatenate([point_targets(triangle, test.centre_y, intercept), test.root.y])
    units = triangle.units.y
    return Root(x, y / units[None], test.root.rest / units**2)


def spectrum_of(factors: Factors, triangle: Triangle, test: Root, intercept: str) -> Spectrum:
    """`test` comes from `rows_to_test`."""
    noise, left, r = triangle.noise, factors.left, len(factors.tested)
    leftover = triangle.dimensions - factors.alive.sum()
    if noise is None:
        unit = 1 / (triangle.dimensions[None] + int(intercept != "none"))
        variances, residual_noise = factors.alive[:, None] * unit[None], leftover * unit
    else:
        assert left is not None
        cov, with_mean = einsum("ia,sij,jb->sab", left, noise.inside, left), noise.with_mean
        variances = jnp.diagonal(cov, axis1=1, axis2=2).T
        residual_noise = jnp.maximum(noise.total - variances.sum(0), 0)

    def tested(rows: Array, targets: Array, rest: Array, adds_mean: int) -> Tested:
        """With `adds_mean`, the first row's prediction includes the training mean."""
        if noise is None:
            reach = fold([rows * rows], longest=6)[0] * unit[0]
            return Tested(rows, targets, rest, adds_mean * unit, None, reach)
        assert left is not None
        linear = 2 * adds_mean * matmul(with_mean, left) * rows[:1]
        quadratic = cov * matmul(rows.T, rows)[None]
        return Tested(rows, targets, rest, adds_mean * noise.mean, linear, quadratic)

    rows, targets, origin = factors.tested, pad_to(test.y[:r], r), None
    rest = test.rest + (test.y[r:] ** 2).sum(0)
    if intercept == "drop":
        origin = tested(rows[:1], targets[:1], 0 * rest, 1)
        rows, targets = rows.at[0].set(0), targets.at[0].set(0)
    # A fit that can interpolate leaves exactly nothing.
    return Spectrum(
        factors.inverse_values,
        triangle.units,
        factors.along,
        jnp.where(leftover > 0, factors.unreached + triangle.outside, 0),
        variances,
        jnp.where(leftover > 0, residual_noise, 0),
        tested(rows, targets, rest, int(intercept == "fit")),
        origin,
    )


def shares(inverse_values: Array, lams: Array) -> tuple[Array, Array]:
    """h and 1 − h, `(k, L)` each."""
    # s² itself may be out of range.
    roots, largest = inverse_values[:, None], jnp.finfo(lams.dtype).max
    ratio = jnp.minimum(jnp.minimum(roots * lams[None], largest) * roots, largest**0.5)
    kept = 1 / (1 + ratio)
    return kept, graft(ratio * kept, -kept)


def _sums(pairs: list[tuple[Array, Array]]) -> list[Array]:
    """Σ over directions for each pair of `(k, L)` and `(k, c)`, as `(L, c)`."""
    if all(weights.shape[1] == 1 for _, weights in pairs):
        return [x[:, None] for x in fold([terms * weights for terms, weights in pairs], longest=8)]
    return [matmul(terms.T, weights) for terms, weights in pairs]


def _bias(test: Tested, along: Array, kept: Array) -> Array:
    (k, count), q = kept.shape, along.shape[1]
    if q == 1:
        misses = squared_misses(test.targets, test.rows * along.T, kept)
    else:
        solutions = (kept[..., None] * along[:, None]).reshape(k, -1)
        misses = squared_misses(jnp.tile(test.targets, (1, count)), test.rows, solutions)
    return misses.reshape(count, q) + test.rest[None]


def _variance(test: Tested, kept: Array) -> Array:
    """Where the noise is not the same in every direction."""
    assert test.linear is not None
    pulled = matmul(test.quadratic, kept[None]) + test.linear[..., None]
    return not_negative((pulled * kept[None]).sum(1).T + test.constant[None])


def spectrum_errors(spectrum: Spectrum, lams: Array, noise_var: Array) -> Cells:
    """`(L, q)` each."""
    along = spectrum.along
    tests = [x for x in (spectrum.test, spectrum.origin) if x is not None]

    def cells(lams: Array) -> Cells:
        kept, lost = shares(spectrum.inverse_values, lams)
        pairs = [(lost * lost, along * along), (lost * lost, spectrum.noise)]
        if spectrum.test.linear is None:
            train, noise, *sums = _sums(
                pairs + [(kept * kept, x.quadratic[:, None]) for x in tests]
            )
            variances = [total + x.constant[None] for total, x in zip(sums, tests, strict=True)]
        else:
            (train, noise), variances = _sums(pairs), [_variance(x, kept) for x in tests]
        biases = [_bias(x, along, kept) for x in tests]
        train, noise = train + spectrum.residual[None], noise + spectrum.residual_noise[None]
        return Sums(train, noise, biases, variances).cells(spectrum.units, noise_var)

    return map_penalties(cells, lams, (len(along) + len(spectrum.test.rows)) * (1 + along.shape[1]))

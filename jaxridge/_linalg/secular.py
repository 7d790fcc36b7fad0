"""The eigenpairs of diag(d) + zzᵀ, without a solver call. Nothing here is differentiated.

The eigenvalues are the roots of the secular equation 1 + Σ z²/(d − x) = 0, and root i lies
between poles i and i − 1 (Bunch and Nielsen 1978). Each is held as an offset from the nearer of
the two, so that its distance to every pole keeps its digits. In matrices, rows are poles and
columns are roots.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.branching import any_in_batch, tied_to
from jaxridge._linalg.arrays import epsilon
from jaxridge._linalg.folding import fold, stored

# The equation is multiplied by this, which centres its terms in float32's range.
_ONE = 2.0**-40
_MOST_STEPS = 30


class Update(NamedTuple):
    values: Array
    vectors: Array  # not normalised
    along: Array  # zᵀ vectors
    converged: Array


class _Points(NamedTuple):
    """Positions `high + low`, which can differ by less than the last bit of `high`."""

    high: Array
    low: Array

    def seen_from(self, other: "_Points") -> Array:
        return (self.high[:, None] - other.high[None]) + (self.low[:, None] - other.low[None])


def _above(x: Array, first: Array) -> Array:
    return jnp.concatenate([first[None], x[:-1]])


def _model_root(t: Array, value: Array, near: Array, far: Array) -> Array:
    """The root y of value + near (y − 1)/y + far (y − 1)/(1 − t y).

    It models the equation at y times the present offset, which is t times the gap.
    """
    scale = 1 / (jnp.abs(value) + near + far)
    value, near, far = value * scale, near * scale, far * scale
    a, b = far - t * (value + near), value + near * (1 + t) - far
    root = jnp.sqrt(jnp.abs(b * b + 4 * a * near))
    return jnp.where(b > 0, 2 * near, root - b) / jnp.where(b > 0, b + root, 2 * jnp.abs(a))


def _roots(poles: _Points, z: Array, live: Array) -> tuple[_Points, Array, Array]:
    """The nearer pole of each root, the offset from it, and whether all have converged."""
    eps, size, weight = epsilon(z), (z * z).sum(), stored(_ONE * z * z)
    beyond = 2 * (poles.low[0] + size)
    upper = _Points(_above(poles.high, poles.high[0]), _above(poles.low, beyond))
    upper_weight = _above(weight, 0 * size)
    width = jnp.where(live, (upper.high - poles.high) + (upper.low - poles.low), 1)
    half = stored(width / 2)
    middle = _ONE + fold([weight[:, None] / (poles.seen_from(poles) - half[None])])[0]
    from_above = live & (middle < 0) & (np.arange(len(z)) > 0)
    origin = _Points(
        jnp.where(from_above, upper.high, poles.high), jnp.where(from_above, upper.low, poles.low)
    )
    gap = jnp.where(from_above, -2 * half, 2 * half)
    own = jnp.where(from_above, upper_weight, weight)
    # The root if all other poles were far away.
    start = jnp.where(from_above, -own, own) / (jnp.abs(middle) + own / half)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Gragg's step matches the value and two derivatives, so it converges cubically."""
        x, _, steps = state
        distance = poles.seen_from(origin)
        reciprocal = 1 / (distance - x[None])
        term, ratio = weight[:, None] * reciprocal, x[None] * reciprocal
        slope = term * ratio
        value, bound, bend, rest = fold(
            [term, jnp.abs(term), slope * ratio, slope * (distance * reciprocal)]
        )
        sign, t = jnp.where(x < 0, -1, 1).astype(x.dtype), x / gap
        near = jnp.maximum(sign * (t * rest - bend), own / jnp.abs(x))
        y = _model_root(t, sign * (_ONE + value), near, (1 - t) ** 2 * jnp.abs(rest))
        settled = ~live | (jnp.abs(_ONE + value) <= 2 * eps * (_ONE + bound))
        return x * jnp.where(settled, 1, jnp.minimum(y, 0.5 / t)), x, steps + 1

    def moving(x: Array, before: Array) -> Array:
        return jnp.abs(x - before) > eps ** (1 / 3) * jnp.abs(x)

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return any_in_batch(moving(*state[:2]).any()) & (state[2] < _MOST_STEPS)

    start = jnp.where(live, start, 0.5)
    x, before, _ = lax.while_loop(unfinished, improve, tied_to(z, (start, 0 * start, jnp.int32(0))))
    return origin, x, ~moving(x, before).any()


def add_outer_product(d: Array, z: Array) -> Update:
    """On the leading entries, where d descends and no z is zero. In the others z must be zero."""
    z = stored(z)
    m, length, live = len(z), jnp.sqrt((z * z).sum()), z != 0
    identity = np.eye(m, dtype=bool)
    # In place of deflation, tied poles are parted below their last bit.
    parting = d * (epsilon(d) ** 2 * np.arange(m, 0, -1, dtype=d.dtype))
    poles = _Points(stored(jnp.where(live, d, -length * length)), stored(parting))
    origin, x, converged = _roots(poles, z, live)

    # Gu and Eisenstat (1994): for the z that makes these roots exact, the vectors are orthogonal.
    ratios = (origin.seen_from(poles) + x[:, None]) / jnp.where(identity, 1, poles.seen_from(poles))
    squares = fold([jnp.where(live[:, None], ratios, 1)], lax.mul, 1, longest=5)[0]
    exact = jnp.where(z < 0, -1, 1) * jnp.sqrt(jnp.abs(squares)) / length
    both = live[:, None] & live[None]
    above = jnp.where(both, exact[:, None] * jnp.abs(x)[None], identity.astype(d.dtype))
    return Update(
        jnp.where(live, origin.high + (origin.low + x), 0),
        above / jnp.where(both, poles.seen_from(origin) - x[None], 1),
        jnp.where(live, -jnp.abs(x) / length, 0),
        converged,
    )

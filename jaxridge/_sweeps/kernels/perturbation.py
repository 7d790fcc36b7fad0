"""First derivatives of a grid's cells in the data, from the bases that the values come from.

It serves rows of equal weight and noise, without Γ. With Z = U S Vᵀ, the estimator's matrix
G = (ZᵀZ + λ)⁻¹Zᵀ and the residual operator T = I − Z G,

    dG = (ZᵀZ + λ)⁻¹ dZᵀ T − G dZ G,

which divides by no gap between singular values. In the frozen basis every sum over λ is a matrix
product. All below is linear in what moves, and its values mean nothing.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._data.root import Root
from jaxridge._data.rows import centred
from jaxridge._estimates.moments import Moments
from jaxridge._linalg.arrays import sqrt_or_none, weigh
from jaxridge._linalg.autodiff import derivative_only
from jaxridge._linalg.products import matmul
from jaxridge._sweeps.kernels.spectrum import Cells, shares
from jaxridge._sweeps.kernels.triangle import Draw, Factors, Triangle


class Change(NamedTuple):
    """Zero, with the derivatives of a draw's rows as its frozen triangle sees them."""

    X: Array  # (m, P)
    y: Array  # (q, m)
    # The products of X, `(q, P)`, and of y, `(q,)`, with the targets that no column reaches.
    x_outside: Array
    y_outside: Array
    centre_x: Array
    centre_y: Array

    @classmethod
    def of(cls, draw: Draw, triangle: Triangle) -> "Change":
        assert triangle.rotation is not None
        (X, centre_x), Q = draw.problem.centred(), triangle.rotation
        y, centre_y = centred(draw.mean.as_matrix(), None, draw.problem.centres)
        X, y = X / len(X) ** 0.5, y.T / len(y) ** 0.5
        outside = lax.stop_gradient(y - matmul(matmul(y, Q), Q.T))
        parts = matmul(Q.T, X), matmul(y, Q), matmul(outside, X), (y * outside).sum(1)
        return cls._make(map(derivative_only, (*parts, centre_x.sum(0), centre_y.sum(0))))


def _down(terms: Array) -> Array:
    """The sum over directions or test rows."""
    return terms.sum(-2)


def _combined(*terms: tuple[Array, Array]) -> Array:
    """Σ weights·curves, for `(q, rows, c)` and `(c, L)`, as one product: its transpose is fast."""
    weights, curves = zip(*terms, strict=True)
    return matmul(jnp.concatenate(weights, 2), jnp.concatenate(curves)[None])


def perturbed_cells(
    factors: Factors,
    p: Array,
    triangle: Triangle,
    change: Change,
    test: Moments,
    intercept: str,
    lams: Array,
    noise_var: Array,
) -> Cells:
    """`factors` must have been tested on the identity. The axes are (target, direction, λ)."""
    assert factors.left is not None
    right, left, alive = factors.tested, factors.left, factors.alive
    n, units = triangle.dimensions + int(intercept != "none"), triangle.units.y[:, None]
    used = (jnp.arange(len(right), dtype=p.dtype) < p).astype(lams.dtype)[None]
    h, lost = shares(factors.inverse_values, lams)
    lost *= alive[:, None]
    w = factors.along.T * units
    x, unfitted_x = h[None] * w[..., None], lost[None] * w[..., None]

    can_miss = (triangle.dimensions > alive.sum()).astype(lams.dtype)
    missed = can_miss * (triangle.y.T * units - matmul(w, left.T))
    pull = used * (matmul(missed, change.X) + can_miss * change.x_outside)
    rows, pulled = used * matmul(left.T, change.X), matmul(pull, right)[..., None]
    E = matmul(rows, right)
    flat = jnp.ones_like(lams)[None]
    pushed = _combined((matmul(change.y, left)[..., None], flat), (-E[None] * w[:, None], h))
    returned = _combined((pulled, flat), (E.T[None] * w[:, None], lost))
    residual = _down(unfitted_x * (lost[None] * pushed - h[None] * returned))
    residual -= matmul(pulled[..., 0] * w, h)
    train = 2 * (residual + ((change.y * missed).sum(1) + can_miss * change.y_outside)[:, None])
    train_noise = -4 * matmul(jnp.diagonal(E), lost * lost * h)

    roots = factors.inverse_values
    V, inverse_lams = right / jnp.where(roots > 0, roots, 1)[None], jnp.where(lams > 0, 1 / lams, 0)
    has_null_space = (alive.sum() < used.sum()).astype(lams.dtype)

    def tested(root: Root, follows_centres: int) -> tuple[Array, Array]:
        """The last row of `root` is a point that may move against the training centres."""
        F, t = (weigh(sqrt_or_none(root.mass), rows) for rows in (root.x, root.y))
        (F, t), last = (
            lax.stop_gradient((F, t)),
            follows_centres * np.eye(len(F), dtype=F.dtype)[-1],
        )
        T = matmul(F, right)
        # The estimate also turns into directions that the columns leave null.
        null = has_null_space * (F * used - matmul(matmul(F, V), V.T))
        dT = matmul(rows * roots[:, None], null.T).T * roots[None]
        dT -= last[:, None] * matmul(change.centre_x, right)[None]
        misses = t.T[..., None] - matmul(T[None] * w[:, None], h[None])
        moved = _combined(
            (dT[None] * w[:, None], h),
            (matmul(pull, null.T)[..., None], inverse_lams[None]),
            ((change.centre_y[:, None] * last[None])[..., None], flat),
        )
        along = matmul(T.T[None], misses) * h[None] * (pushed + returned)
        coupling = matmul(T.T, T)
        mixed = matmul(coupling * E, h) * lost - matmul(coupling * E.T, h) * h
        variance = 2 * (matmul(_down(T * dT), h * h) + _down(mixed * h))
        # These two move only with the test population.
        in_basis = root.in_basis(right)
        bias = in_basis.squared_error(x.T).T - 2 * (_down(along) + _down(misses * moved))
        return bias, variance + matmul(jnp.diagonal(in_basis.xx()), h * h)

    fits, centres = int(intercept == "fit"), (triangle.centre_x, triangle.centre_y)
    bias2, variance = tested(test.about(*(centre * fits for centre in centres)), fits)
    if intercept == "drop":
        point_x, point_y = (-centre.sum(0, keepdims=True) for centre in centres)
        dropped, dropped_noise = tested(Root(point_x, point_y, jnp.zeros_like(point_y[0])), 1)
        train, train_noise = train + dropped, train_noise + dropped_noise
    noise = jnp.broadcast_to(noise_var, len(w))[:, None] / n
    return (train + noise * train_noise[None]).T, bias2.T, (noise * variance[None]).T

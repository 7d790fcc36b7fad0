"""What the two grid kernels share: their input, their output, and anchors that cover a λ grid.

One QR of a design stacked on its virtual samples at an anchor a₀ gives columns C with
XᵀX + aΓᵀΓ = Uᵀ(ρI + (1 − ρ)CᵀC)U, where ρ = a/a₀. U is triangular, so this holds for every
leading block, and the middle matrix has condition at most max(ρ, 1/ρ) however bad X is. That is
what makes Gram matrices safe here in float32. A grid too wide for one anchor gets several.

In that basis, let w be a column made orthonormal to those before it under the middle matrix,
q = Cw, and f = FU⁻¹w for the test rows F. Adding the column changes the residual operator T and
the map FG from targets to test predictions by

    T −= q qᵀ,    FG += f qᵀ,

and every error is a squared norm of these two. The kernels compute values only.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Nested(NamedTuple):
    """One draw, rotated so that X is upper triangular and has no more rows than columns."""

    X: Array  # (m, P)
    # (m, q). With `noise`, one more column holds each row's covariance with the training mean.
    y: Array
    F: Array  # (points + P, P): single test points, then a triangular root of the covariance
    t: Array  # (points + P, q): their targets, with a further zero column like y
    gamma: Array  # (P,): the diagonal of Γ
    noise: Array | None  # (m, m): the covariance of y, or None for the identity

    @property
    def points(self) -> int:
        return self.F.shape[0] - self.F.shape[1]

    @property
    def targets(self) -> int:
        return self.y.shape[1] - (self.noise is not None)

    def noise_diagonal(self) -> Array:
        return jnp.ones_like(self.y[:, 0]) if self.noise is None else jnp.diagonal(self.noise)

    def groups(self) -> list[slice]:
        """The test rows that are summed together: a second point stands alone, in front."""
        return [slice(None)] if self.points == 1 else [slice(1), slice(1, None)]

    def leading(self, size: int) -> tuple["Nested", Array, Array]:
        """The rows that the first `size` columns reach, and the others' share of `Totals`."""
        rows, noise = size + self.points, None if self.noise is None else self.noise[:size, :size]
        part = Nested(
            self.X[:size, :size],
            self.y[:size],
            self.F[:rows, :size],
            self.t[:rows],
            self.gamma,
            noise,
        )
        residual, bias = (
            (x[:, : self.targets] ** 2).sum(0) for x in (self.y[size:], self.t[rows:])
        )
        return part, residual, jnp.pad(bias[None], ((self.points - 1, 0), (0, 0)))


class Totals(NamedTuple):
    """What the errors are made of, for S sizes and L penalties."""

    residual: Array  # (S, q, L): ‖T y‖²
    energy: Array  # (S, L): E‖T ε‖²
    bias: Array  # (S, groups, q, L)
    variance: Array  # (S, groups, L)
    # (S, 1, L): the first point's miss on the column for the training mean; (S, 0, L) without it.
    with_mean: Array


class _Limits(NamedTuple):
    span: float  # the ratio of the largest λ to the smallest that one anchor serves
    cancellation: float  # how far a pivot, or the variance after its peak, may fall


def _limits(x: Array) -> _Limits:
    return _Limits(1e4, 1e4) if x.dtype == jnp.float32 else _Limits(2e7, 1e7)


def lost_pivot(U: Array, X: Array) -> Array:
    return ~(jnp.diagonal(U) ** 2 * _limits(U).cancellation ** 2 > (X**2).sum(0)).all()


def lost_to_peak(variance: Array) -> Array:
    """Whether a running sum over the first axis fell too far below its largest value."""
    return (variance > _limits(variance).cancellation * variance[-1:]).any()


def over_anchors(
    kernel: Callable[[Array, Array], tuple[Totals, Array]], a: Array, lanes: int
) -> tuple[Totals, Array]:
    """Run `kernel(anchor, rho)` on `lanes` penalties at a time, in ascending order.

    The kernel, and this, return totals and whether rounding may have spoilt them.
    """
    order, kernel = jnp.argsort(a), jax.jit(kernel)
    ascending = jnp.pad(a[order], (0, lanes), mode="edge")

    def next_window(state: tuple[Array, Totals, Array]) -> tuple[Array, Totals, Array]:
        done, found, spoilt = state
        window = lax.dynamic_slice_in_dim(ascending, done, lanes, allow_negative_indices=False)
        count = (window <= window[0] * _limits(a).span).sum(dtype=done.dtype)
        low, high = window[0], window[count - 1]
        # Nearer the low end, since that is where a wrong digit is magnified most.
        anchor = low**0.7 * high**0.3
        new, doubtful = kernel(anchor, jnp.where(anchor > 0, jnp.minimum(window, high) / anchor, 1))
        found = jax.tree.map(
            lambda x, y: lax.dynamic_update_slice_in_dim(x, y, done, -1), found, new
        )
        return done + jnp.maximum(count, 1), found, spoilt | doubtful

    shapes = jax.eval_shape(kernel, a[0], ascending[:lanes])[0]
    empty = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], len(ascending)), x.dtype), shapes)
    initial = jnp.zeros((), jnp.int32), empty, jnp.asarray(False)
    _, found, spoilt = lax.while_loop(lambda state: state[0] < len(a), next_window, initial)
    place = jnp.argsort(order)
    return jax.tree.map(lambda x: x.at[..., place].get(mode="promise_in_bounds"), found), spoilt

"""Second moments of uncorrelated columns, in memory that grows with p and not with its square."""

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.memory import require_room
from jaxridge._data.root import Root, half_unit
from jaxridge._linalg.arrays import epsilon, weigh
from jaxridge._linalg.autodiff import derivative_only, not_negative
from jaxridge._linalg.products import matmul

# Up to this many columns, moments take the same p×p form whatever they came from.
ALWAYS_SQUARE = 256


class DiagonalRoot(Root):
    """Row j of the root is `x[j]` times the jth axis. `x` and `tangent_xx` are `(p,)`."""

    tangent_xx: Array
    tangent_xy: Array

    def xx(self) -> Array:
        return self.dense().xx()

    def xy(self) -> Array:
        return weigh(self.x, self.y) + self.tangent_xy

    def xx_times(self, coef: Array) -> Array:
        return self.xx_diagonal()[None, :, None] * coef

    def xx_diagonal(self) -> Array:
        return self.x**2 + self.tangent_xx

    def dense(self) -> Root:
        size = 2 * len(self.x) ** 2 * self.x.dtype.itemsize
        require_room("A dense covariance", size, "Without merging or tikhonov it stays diagonal.")
        return Root(jnp.diag(self.x), *self[1:4], jnp.diag(self.tangent_xx), self.tangent_xy)

    def dense_if_small(self) -> Root:
        return self if len(self.x) > ALWAYS_SQUARE else self.dense()

    def leading(self, p: int) -> Root:
        rest = self.rest + (self.y[..., p:, :] ** 2).sum(-2)
        tangents = self.tangent_xx[..., :p], self.tangent_xy[..., :p, :]
        return DiagonalRoot(self.x[..., :p], self.y[..., :p, :], rest, None, *tangents)

    def scaled(self, x: Array, y: Array) -> Root:
        tangents = weigh(x * x, self.tangent_xx), weigh(x, self.tangent_xy) * y[None]
        return DiagonalRoot(self.x * x, self.y * y[None], self.rest * y**2, None, *tangents)

    def column_units(self) -> Array:
        return half_unit(self.x[None])

    def in_basis(self, right: Array) -> Root:
        tangents = matmul(right.T, weigh(self.tangent_xx, right)), matmul(right.T, self.tangent_xy)
        return Root(weigh(self.x, right), self.y, self.rest, None, *map(derivative_only, tangents))

    def squared_error(self, coef: Array) -> Array:
        error = ((self.y[None] - self.x[None, :, None] * coef) ** 2).sum(1) + self.rest[None]
        moved = self.tangent_xx[None, :, None] * coef - 2 * self.tangent_xy[None]
        return error + derivative_only((coef * moved).sum(1))


def root_of_variances(xx: Array, xy: Array, yy: Array) -> tuple[Root, Array]:
    """`root_of_covariance` for the diagonal `xx`."""
    x, cross = lax.stop_gradient((jnp.sqrt(jnp.abs(xx)), xy))
    y = jnp.where(x[:, None] > 0, cross / x[:, None], 0)
    explained = (y**2).sum(0)
    valid = (xx >= 0).all() & ((x[:, None] > 0) | (cross == 0)).all()
    valid &= (explained <= yy * (1 + 16 * epsilon(x) * len(x) ** 0.5)).all()
    tangents = derivative_only(xx), derivative_only(xy)
    root = DiagonalRoot(x, y, not_negative(yy - explained), None, *tangents)
    return root.dense_if_small(), valid

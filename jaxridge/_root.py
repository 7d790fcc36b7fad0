"""Second moments in square-root form, so that a squared error is a sum of squares."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge import _solvers
from jaxridge._autodiff import derivative_only, graft, not_negative
from jaxridge._branching import fall_back
from jaxridge._centring import Rows
from jaxridge._cholesky import cholesky, condition_limit, worth_a_gram_matrix
from jaxridge._gram_basis import residual_squares
from jaxridge._linalg import einsum, epsilon, matmul, pad_to, power_of_two, weigh
from jaxridge._stream import Stream
from jaxridge._svd import smallest_safe_square


def half_unit(rows: Array) -> Array:
    """For each column, a power of two halfway from 1 to its size.

    Sums of squares in this unit are in range, and so is the unit's own square.
    """
    return power_of_two(jnp.sqrt(jnp.abs(rows).max(0, initial=0)))


def _squares(rows: Array, divisor: float = 1) -> Array:
    unit = half_unit(rows)
    return ((rows / unit[None]) ** 2).sum(0) / divisor * unit**2


class Root(NamedTuple):
    """E(y − bᵀx)² = Σᵢ massᵢ (yᵢ − bᵀxᵢ)² + rest, for each target.

    Either the rows are data, with a `mass` each, or they are a frozen p×p factor. A factor has
    no derivative where a variance is zero, so the moments' derivatives ride on `rest` and on two
    slack matrices whose value is zero.
    """

    x: Array  # (r, p)
    y: Array  # (r, q)
    rest: Array  # (q,)
    mass: Array | None = None
    slack_xx: Array | None = None
    slack_xy: Array | None = None

    def xx(self) -> Array:
        product = matmul(self.x.T, weigh(self.mass, self.x))
        return product if self.slack_xx is None else product + self.slack_xx

    def xy(self) -> Array:
        product = matmul(self.x.T, weigh(self.mass, self.y))
        return product if self.slack_xy is None else product + self.slack_xy

    def yy(self) -> Array:
        return weigh(self.mass, self.y**2).sum(0) + self.rest

    def balanced(self) -> tuple["Root", Array, Array]:
        """The moments of x and y over their `half_unit`, and those units."""
        unit_x = half_unit(self.x)
        spread = jnp.sqrt(jnp.where(jnp.isinf(self.rest), 0, self.rest))
        unit_y = half_unit(jnp.concatenate([self.y, spread[None]]))
        root = Root(self.x / unit_x[None], self.y / unit_y[None], self.rest / unit_y**2, self.mass)
        if self.slack_xx is not None and self.slack_xy is not None:
            root = root._replace(
                slack_xx=self.slack_xx / (unit_x[:, None] * unit_x[None]),
                slack_xy=self.slack_xy / (unit_x[:, None] * unit_y[None]),
            )
        return root, unit_x, unit_y

    def covariances(self) -> tuple[Array, Array, Array]:
        """`xx`, `xy` and `yy`, with no term lost to underflow."""
        root, x, y = self.balanced()
        return (
            root.xx() * (x[:, None] * x[None]),
            root.xy() * (x[:, None] * y[None]),
            root.yy() * y**2,
        )

    def with_row(self, x: Array, y: Array) -> "Root":
        """Moments about a point that lies (x, y) short of the mean."""
        mass = None if self.mass is None else jnp.pad(self.mass, (0, 1), constant_values=1)
        rows = jnp.concatenate([self.x, x[None]]), jnp.concatenate([self.y, y[None]])
        return self._replace(x=rows[0], y=rows[1], mass=mass)

    def in_basis(self, right: Array) -> "Root":
        """The moments of rightᵀx."""
        moved = self._replace(x=matmul(self.x, right))
        if self.slack_xx is None or self.slack_xy is None:
            return moved
        return moved._replace(
            slack_xx=derivative_only(matmul(right.T, matmul(self.slack_xx, right))),
            slack_xy=derivative_only(matmul(right.T, self.slack_xy)),
        )

    def squared_error(self, coef: Array) -> Array:
        """`(L, q)` for coefficients `(L, p, q)`."""
        residuals = self.y[:, None] - einsum("rp,lpq->rlq", self.x, coef)
        error = weigh(self.mass, residuals**2).sum(0) + self.rest[None]
        if self.slack_xx is None or self.slack_xy is None:
            return error
        slack = einsum("ij,ljq->liq", self.slack_xx, coef) - 2 * self.slack_xy[None]
        return error + derivative_only((coef * slack).sum(1))

    def reduced(self) -> "Root":
        """The same moments on p rows."""
        return reduce_rows(Stream(Rows(self.x), Rows(self.y), self.mass), self)


def reduce_rows(stream: Stream, smooth: Root, divisor: float = 1) -> Root:
    """The moments of `smooth`, over `divisor`, on p rows. Its own are read through `stream`."""
    x, y, rest = triangulate(lax.stop_gradient(stream), divisor=divisor)
    return Root(
        x / divisor**0.5,
        y / divisor**0.5,
        graft(rest + smooth.rest / divisor, smooth.yy() / divisor),
        None,
        derivative_only(smooth.xx() / divisor),
        derivative_only(smooth.xy() / divisor),
    )


def triangulate(
    stream: Stream, quick: bool = True, divisor: float = 1
) -> tuple[Array, Array, Array]:
    """The p×p R and Qᵀy of x = QR, and each target's squared norm outside Q, over `divisor`.

    `quick` permits a Gram matrix where that is accurate.
    """
    n, p = stream.x.values.shape

    def by_reflections() -> tuple[Array, Array, Array]:
        x, y = (pad_to(rows, p) for rows in stream.whole())
        if y.shape[1] <= p:
            R = _solvers.qr_triangle(jnp.concatenate([x, y], 1))
            return R[:p, :p], R[:p, p:], _squares(R[p:, p:], divisor)
        Q, R = _solvers.qr(x)
        along = matmul(Q.T, y)
        return R, along, _squares(y - matmul(Q, along), divisor)

    if not quick or n < 1.25 * p or not worth_a_gram_matrix(n, p):
        return by_reflections()
    products = stream.cross_products()
    factor = cholesky(products.xx)

    def by_gram_matrix() -> tuple[Array, Array, Array]:
        coef = factor.solve(products.xy)
        rest = residual_squares(stream, products, coef, factor.condition)
        return factor.root, matmul(factor.root, coef), rest / divisor

    least, constant = smallest_safe_square(products.xx), (stream.y.whole() == 0).all(0)
    squares = jnp.concatenate([jnp.diagonal(products.xx), jnp.where(constant, 1, products.yy)])
    in_range = ((squares > least) & (squares < 1 / least)).all()
    accurate = in_range & (factor.condition <= condition_limit(products.xx))
    return fall_back(~accurate, by_reflections, by_gram_matrix)


def is_covariance(cov: Array) -> Array:
    return root_of_covariance(cov, cov[:, :0], cov[0, :0])[1]


def root_of_covariance(xx: Array, xy: Array, yy: Array) -> tuple[Root, Array]:
    """Factor given moments, and say whether they are a covariance, up to rounding."""
    symmetric = (xx + xx.T) / 2
    unit_x, unit_y = (power_of_two(jnp.sqrt(jnp.abs(v))) for v in (jnp.diagonal(xx), yy))
    units = unit_x[:, None] * unit_x[None]
    cov, cross, var = lax.stop_gradient(
        (symmetric / units, xy / (unit_x[:, None] * unit_y[None]), yy / unit_y**2)
    )
    p, eps = len(cov), epsilon(cov)
    scale = jnp.sqrt(jnp.where(jnp.diagonal(cov) == 0, 1, jnp.abs(jnp.diagonal(cov))))
    scales = scale[:, None] * scale[None]
    factor = cholesky(cov)

    def by_cholesky() -> tuple[Array, Array, Array]:
        along = _solvers.divide_upper(factor.root, cross.T).T
        margin = 16 * eps * (p + factor.condition)
        return factor.root, along, ((along**2).sum(0) <= var * (1 + margin)).all()

    def by_eigenvalues() -> tuple[Array, Array, Array]:
        values, vectors = _solvers.eigh(cov / scales)
        rounding = 2 * eps * (values[-1] + p**0.5)
        along = matmul(vectors.T, cross / scale[:, None])
        explained = (along**2 / (values + 16 * rounding)[:, None]).sum(0)
        valid = (values[0] >= -8 * rounding) & (explained <= var * (1 + 16 * rounding)).all()
        kept = (values > rounding)[:, None]
        root = jnp.sqrt(values)[:, None]
        varies = (jnp.diagonal(cov) != 0).astype(cov.dtype)
        x = jnp.where(kept, root * vectors.T * (scale * varies)[None], 0)
        return x, jnp.where(kept, along / root, 0), valid

    x, y, valid = fall_back(factor.condition * eps > 1e-4, by_eigenvalues, by_cholesky)
    valid &= (jnp.abs(xx - xx.T) / units <= 1e-3 * scales).all()
    x, y = x * unit_x[None], y * unit_y[None]
    rest = not_negative(yy - _squares(y))
    return Root(x, y, rest, None, derivative_only(symmetric), derivative_only(xy)), valid

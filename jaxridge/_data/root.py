"""Second moments in square-root form, so that a squared error is a sum of squares."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.fallbacks import fall_back_lazily
from jaxridge._data.rows import LazyRows
from jaxridge._data.stream import Stream
from jaxridge._linalg import lapack
from jaxridge._linalg.arrays import epsilon, pad_to, power_of_two, sqrt_or_none, weigh
from jaxridge._linalg.autodiff import derivative_only, graft, not_negative
from jaxridge._linalg.cholesky import cholesky, condition_limit, worth_a_gram_matrix
from jaxridge._linalg.products import apply, einsum, matmul
from jaxridge._linalg.svd import smallest_safe_square

# Below this many multiply-adds, a QR takes less than a millisecond and is sure to serve.
_LEAST_WORK = 10**6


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
    tangent matrices whose value is zero.
    """

    x: Array  # (r, p)
    y: Array  # (r, q)
    rest: Array  # (q,)
    mass: Array | None = None
    tangent_xx: Array | None = None
    tangent_xy: Array | None = None

    def xx(self) -> Array:
        product = matmul(self.x.T, weigh(self.mass, self.x))
        return product if self.tangent_xx is None else product + self.tangent_xx

    def xy(self) -> Array:
        product = matmul(self.x.T, weigh(self.mass, self.y))
        return product if self.tangent_xy is None else product + self.tangent_xy

    def yy(self) -> Array:
        return weigh(self.mass, self.y**2).sum(0) + self.rest

    def xx_times(self, coef: Array) -> Array:
        """For `(L, p, q)`, without forming a p×p matrix that the rows would not fill."""
        product = apply(self.x.T, apply(weigh(self.mass, self.x), coef))
        if self.tangent_xx is None:
            return product
        return product + derivative_only(apply(self.tangent_xx, coef))

    def xx_diagonal(self) -> Array:
        squares = weigh(self.mass, self.x**2).sum(0)
        return squares if self.tangent_xx is None else squares + jnp.diagonal(self.tangent_xx)

    def leading(self, p: int) -> "Root":
        """The first p columns, also of a batch."""
        root = self._replace(x=self.x[..., :p])
        if self.tangent_xx is None or self.tangent_xy is None:
            return root
        return root._replace(
            tangent_xx=self.tangent_xx[..., :p, :p], tangent_xy=self.tangent_xy[..., :p, :]
        )

    def scaled(self, x: Array, y: Array) -> "Root":
        """With each column of x and of y multiplied by these."""
        root = Root(self.x * x[None], self.y * y[None], self.rest * y**2, self.mass)
        if self.tangent_xx is None or self.tangent_xy is None:
            return root
        return root._replace(
            tangent_xx=self.tangent_xx * (x[:, None] * x[None]),
            tangent_xy=self.tangent_xy * (x[:, None] * y[None]),
        )

    def column_units(self) -> Array:
        return half_unit(self.x)

    def balanced(self) -> tuple["Root", Array, Array]:
        """The moments of x and y over their `half_unit`, and those units."""
        spread = jnp.sqrt(jnp.where(jnp.isinf(self.rest), 0, self.rest))
        unit_x, unit_y = self.column_units(), half_unit(jnp.concatenate([self.y, spread[None]]))
        return self.scaled(1 / unit_x, 1 / unit_y), unit_x, unit_y

    def covariance(self, of: str) -> Array:
        """`xx`, `xy` or `yy`, with no term lost to underflow."""
        root, x, y = self.balanced()
        if of == "yy":
            return root.yy() * y**2
        return getattr(root, of)() * (x[:, None] * (x if of == "xx" else y)[None])

    def dense(self) -> "Root":
        return self

    def with_row(self, x: Array, y: Array) -> "Root":
        """Moments about a point that lies (x, y) short of the mean."""
        mass = None if self.mass is None else jnp.pad(self.mass, (0, 1), constant_values=1)
        rows = jnp.concatenate([self.x, x[None]]), jnp.concatenate([self.y, y[None]])
        return self._replace(x=rows[0], y=rows[1], mass=mass)

    def in_basis(self, right: Array) -> "Root":
        """The moments of rightᵀx."""
        moved = self._replace(x=matmul(self.x, right))
        if self.tangent_xx is None or self.tangent_xy is None:
            return moved
        return moved._replace(
            tangent_xx=derivative_only(matmul(right.T, matmul(self.tangent_xx, right))),
            tangent_xy=derivative_only(matmul(right.T, self.tangent_xy)),
        )

    def squared_error(self, coef: Array) -> Array:
        """`(L, q)` for coefficients `(L, p, q)`."""
        residuals = self.y[:, None] - einsum("rp,lpq->rlq", self.x, coef)
        error = weigh(self.mass, residuals**2).sum(0) + self.rest[None]
        if self.tangent_xx is None or self.tangent_xy is None:
            return error
        moved = einsum("ij,ljq->liq", self.tangent_xx, coef) - 2 * self.tangent_xy[None]
        return error + derivative_only((coef * moved).sum(1))

    def frozen(self) -> "Root":
        """The same moments on the same number of rows, in the form of a factor."""
        x, y = (
            lax.stop_gradient(weigh(sqrt_or_none(self.mass), rows)) for rows in (self.x, self.y)
        )
        return Root(
            x, y, graft(self.rest, self.yy()), None, *map(derivative_only, (self.xx(), self.xy()))
        )

    def reduced(self) -> "Root":
        """The same moments on p rows."""
        return reduce_rows(Stream(LazyRows(self.x), LazyRows(self.y), self.mass), self)


def reduce_rows(stream: Stream, smooth: Root, divisor: float = 1) -> Root:
    """The moments of `smooth`, over `divisor`, on p rows. Its own are read through `stream`."""
    quick = worth_a_gram_matrix(stream.x.values.shape, _LEAST_WORK)
    x, y, rest = triangulate(lax.stop_gradient(stream), quick, divisor)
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
            R = lapack.qr_triangle(jnp.concatenate([x, y], 1))
            return R[:p, :p], R[:p, p:], _squares(R[p:, p:], divisor)
        Q, R = lapack.qr(x)
        along = matmul(Q.T, y)
        return R, along, _squares(y - matmul(Q, along), divisor)

    if not quick or n < 1.25 * p or not worth_a_gram_matrix((n, p)):
        return by_reflections()
    products = stream.cross_products()
    factor = cholesky(products.xx)

    def by_gram_matrix() -> tuple[Array, Array, Array]:
        coef = factor.solve(products.xy)
        rest = stream.residual_squares(products, coef, factor.condition)
        return factor.root, matmul(factor.root, coef), rest / divisor

    least, constant = smallest_safe_square(products.xx), (stream.y.whole() == 0).all(0)
    squares = jnp.concatenate([jnp.diagonal(products.xx), jnp.where(constant, 1, products.yy)])
    in_range = ((squares > least) & (squares < 1 / least)).all()
    accurate = in_range & (factor.condition <= condition_limit(products.xx))
    return fall_back_lazily(~accurate, by_reflections, by_gram_matrix)


def is_covariance(cov: Array) -> Array:
    return root_of_covariance(cov, cov[:, :0], cov[0, :0])[1]


def root_of_covariance(
    xx: Array, xy: Array, yy: Array, roundings: Array | int = 1
) -> tuple[Root, Array]:
    """Factor given moments, and say whether they are a covariance, up to so many roundings."""
    symmetric = (xx + xx.T) / 2
    unit_x, unit_y = (power_of_two(jnp.sqrt(jnp.abs(v))) for v in (jnp.diagonal(xx), yy))
    units = unit_x[:, None] * unit_x[None]
    cov, cross, var = lax.stop_gradient(
        (symmetric / units, xy / (unit_x[:, None] * unit_y[None]), yy / unit_y**2)
    )
    p, eps = len(cov), roundings * epsilon(cov)
    scale = jnp.sqrt(jnp.where(jnp.diagonal(cov) == 0, 1, jnp.abs(jnp.diagonal(cov))))
    scales = scale[:, None] * scale[None]
    factor = cholesky(cov)

    def by_cholesky() -> tuple[Array, Array, Array]:
        along = lapack.divide_upper(factor.root, cross.T).T
        margin = 16 * eps * (p + factor.condition)
        return factor.root, along, ((along**2).sum(0) <= var * (1 + margin)).all()

    def by_eigenvalues() -> tuple[Array, Array, Array]:
        values, vectors = lapack.eigh(cov / scales)
        rounding = 2 * eps * (values[-1] + p**0.5)
        along = matmul(vectors.T, cross / scale[:, None])
        explained = (along**2 / (values + 16 * rounding)[:, None]).sum(0)
        valid = (values[0] >= -8 * rounding) & (explained <= var * (1 + 16 * rounding)).all()
        kept = (values > rounding)[:, None]
        root = jnp.sqrt(values)[:, None]
        varies = (jnp.diagonal(cov) != 0).astype(cov.dtype)
        x = jnp.where(kept, root * vectors.T * (scale * varies)[None], 0)
        return x, jnp.where(kept, along / root, 0), valid

    x, y, valid = fall_back_lazily(factor.condition * eps > 1e-4, by_eigenvalues, by_cholesky)
    valid &= (jnp.abs(xx - xx.T) / units <= 1e-3 * scales).all()
    x, y = x * unit_x[None], y * unit_y[None]
    rest = not_negative(yy - _squares(y))
    return Root(x, y, rest, None, derivative_only(symmetric), derivative_only(xy)), valid

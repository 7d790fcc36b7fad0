"""A population, or a stream of data, known by its first and second moments."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxridge._core.checks import (
    as_array,
    cast,
    is_traced,
    poison,
    require_axes,
    require_count,
    require_shape,
    require_values,
    working_dtype,
)
from jaxridge._core.pytrees import has_value, pytree
from jaxridge._core.types import ArrayLike, Inputs, Shape
from jaxridge._data.arguments import (
    read_intercept,
    read_lam,
    read_noise,
    read_weights,
    require_targets,
)
from jaxridge._data.checked import checked
from jaxridge._data.diagonal import root_of_variances
from jaxridge._data.moments import MomentArrays
from jaxridge._data.penalty import read_penalty
from jaxridge._data.pooling import keeps_rows, merge_pair, pool
from jaxridge._data.root import Root, reduce_rows, root_of_covariance
from jaxridge._data.rows import Rows, centre_at, centring, to_rows, weighted_mean
from jaxridge._data.stream import Stream
from jaxridge._estimates.fitted import Fit
from jaxridge._estimates.moments_fit import (
    ResidualMoments,
    fit_moments,
    residual_cov_of,
    residual_moments_of,
)


@pytree
class Moments(MomentArrays):
    """Means and covariances of (x, y) in square-root form, and noise on top of that y.

    Make one with `from_samples`, `from_covariance` or `empty`. In a batch, as `vmap` makes, the
    batch's axes lead every moment.

    >>> ridge.Moments.from_samples(X, mean, noise_var=0.01)
    Moments(p=5, targets=(), count=20, float32)
    """

    @classmethod
    def from_samples(
        cls,
        X: ArrayLike,
        y: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        noise_var: ArrayLike = 0,
    ) -> "Moments":
        """The population of these rows: data, or quadrature nodes with their `weights`.

        `X` is `(n, p)` and `y` is `(n,)` or `(n, q)`. Noise given per row is averaged. Traced
        weights that are all zero give empty moments, so a stream may hold a batch of mere padding.

        >>> ridge.Moments.from_samples(X, y).cov_x[0]
        Array([ 0.370, -0.022, -0.050, -0.232, -0.217], dtype=float32)
        """
        X, y = as_array("X", X), as_array("y", y)
        require_axes("X", X.shape, "n, p")
        require_targets("y", y.shape, X.shape)
        dtype = working_dtype(X, y)
        weights = read_weights(weights, X.shape, dtype)
        require_values(weights=weights)
        return _from_samples(
            X=to_rows(X, dtype, weights=weights),
            y=to_rows(y, dtype, weights=weights),
            weights=weights,
            noise_var=read_noise(noise_var, "y", y.shape, dtype),
        )

    @classmethod
    def from_covariance(
        cls,
        *,
        mean_x: ArrayLike,
        cov_x: ArrayLike,
        mean_y: ArrayLike,
        cov_xy: ArrayLike,
        var_y: ArrayLike,
        noise_var: ArrayLike = 0,
    ) -> "Moments":
        """The population with these moments, which may be singular. It counts as one row.

        `cov_x` is `(p, p)` or a diagonal `(p,)`, and `cov_xy` is `(p,)` or `(p, q)`;
        `mean_y` and `var_y` are scalars or `(q,)`. `var_y` leaves out `noise_var`.

        >>> ridge.Moments.from_covariance(
        ...     mean_x=[0, 0], cov_x=[[2, 0], [0, 1]], mean_y=0, cov_xy=[2, 0], var_y=2
        ... ).fit(0.0).coef.round(3)
        Array([1.000, 0.000], dtype=float32)
        """
        given = dict(mean_x=mean_x, cov_x=cov_x, mean_y=mean_y, cov_xy=cov_xy, var_y=var_y)
        arrays = {name: as_array(name, value) for name, value in given.items()}
        arrays["noise_var"] = as_array("noise_var", noise_var)
        cross = arrays["cov_xy"].shape
        require_axes("cov_xy", cross, "p,", "p, q")
        p, targets = cross[0], cross[1:]
        shapes: dict[str, list[Shape]] = dict(
            mean_x=[(p,)], cov_x=[(p, p), (p,)], mean_y=[targets], var_y=[targets]
        )
        shapes["noise_var"] = [(), targets]
        for name, allowed in shapes.items():
            require_shape(name, arrays[name].shape, allowed, f"cov_xy has shape {cross}")
        dtype = working_dtype(arrays["cov_x"], arrays["cov_xy"])
        if is_traced(arrays):
            return _from_covariance(**{name: x.astype(dtype) for name, x in arrays.items()})
        # Rounding a covariance costs twice the digits that rounding its root does.
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            wide = working_dtype(arrays["cov_x"], arrays["cov_xy"])
            moments = _from_covariance(**{name: np.asarray(x, wide) for name, x in arrays.items()})
            return moments.astype(dtype)

    @classmethod
    def empty(cls, p: int, q: int | None = None, dtype: DTypeLike = float) -> "Moments":
        """No rows yet: where a stream of `merge` calls starts. Omit `q` for a y of shape `(n,)`.

        >>> ridge.Moments.empty(5).merge(ridge.Moments.from_samples(X, y))
        Moments(p=5, targets=(), count=20, float32)
        """
        p, columns = require_count("p", p), 1 if q is None else require_count("q", q)
        xx, xy = jnp.zeros((p, p), dtype), jnp.zeros((p, columns), dtype)
        centres = jnp.zeros((2, p), dtype), jnp.zeros((2, columns), dtype)
        noise = jnp.zeros(() if q is None else (q,), dtype)
        return cls(jnp.zeros((), dtype), *centres, Root(xx, xy, xy[0], None, xx, xy), noise)

    def __repr__(self) -> str:
        known = self.count.ndim == 0 and has_value(self.count)
        count = f"{float(self.count):g}" if known else f"{list(self.count.shape)}"
        return f"Moments(p={self.p}, targets={self.targets}, count={count}, {self.count.dtype})"

    def checked_inputs(self) -> Inputs:
        return {"": self.centre_y, "Moments.count": self.count}

    @property
    def p(self) -> int:
        """The number of columns of x.

        >>> ridge.Moments.from_samples(X, Y).p
        5
        """
        return self.centre_x.shape[-1]

    @property
    def targets(self) -> Shape:
        """The shape of one y: `()` or `(q,)`.

        >>> ridge.Moments.from_samples(X, Y).targets
        (3,)
        """
        return self.noise_var.shape[self.count.ndim :]

    @property
    def mean_x(self) -> Array:
        """`(p,)`.

        >>> ridge.Moments.from_samples(X, Y).mean_x
        Array([-0.139,  0.237,  0.298, -0.074,  0.083], dtype=float32)
        """
        return self.centre_x.sum(-2)

    @property
    def mean_y(self) -> Array:
        """`()` or `(q,)`.

        >>> ridge.Moments.from_samples(X, Y).mean_y
        Array([-0.157,  0.253,  0.280], dtype=float32)
        """
        return self.centre_y.sum(-2).reshape(self.noise_var.shape)

    @property
    def cov_x(self) -> Array:
        """`(p, p)`, divided by the count.

        >>> ridge.Moments.from_samples(X, Y).cov_x[0]
        Array([ 0.370, -0.022, -0.050, -0.232, -0.217], dtype=float32)
        """
        return _covariance(self.root, "xx")

    @property
    def cov_xy(self) -> Array:
        """`(p,)` or `(p, q)`.

        >>> ridge.Moments.from_samples(X, Y).cov_xy[0, :3]
        Array([ 0.392, -0.025, -0.032], dtype=float32)
        """
        return _covariance(self.root, "xy").reshape(*self.count.shape, self.p, *self.targets)

    @property
    def var_y(self) -> Array:
        """`()` or `(q,)`, without `noise_var`.

        >>> ridge.Moments.from_samples(X, Y).var_y
        Array([0.426, 0.881, 1.064], dtype=float32)
        """
        return _covariance(self.root, "yy").reshape(self.noise_var.shape)

    def astype(self, dtype: DTypeLike) -> "Moments":
        """The same moments in another precision.

        >>> ridge.Moments.from_samples(X, y).astype(jnp.float32).count.dtype
        dtype('float32')
        """
        if self.count.dtype == dtype:
            return self

        def split(centre: Array) -> Array:
            rounded = centre.astype(dtype)
            return rounded.at[..., 1, :].add(
                (centre - rounded.astype(centre.dtype)).sum(-2).astype(dtype)
            )

        rounded = jax.tree.map(lambda x: x.astype(dtype), self)
        return replace(rounded, centre_x=split(self.centre_x), centre_y=split(self.centre_y))

    def leading(self, p: int) -> "Moments":
        """The moments of the first p columns of x.

        >>> ridge.Moments.from_samples(X, y).leading(2).cov_x[0]
        Array([ 0.370, -0.022], dtype=float32)
        """
        if require_count("p", p) > self.p:
            raise ValueError(f"p is {p}, but the moments have only {self.p} columns")
        return replace(self, centre_x=self.centre_x[..., :p], root=self.root.leading(p))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together, each weighted by its count.

        >>> first, second = (ridge.Moments.from_samples(X[i::2], y[i::2]) for i in (0, 1))
        >>> bool(jnp.allclose(first.merge(second).fit(0.1).coef, ridge.fit(X, y, 0.1).coef))
        True
        """
        require_moments("self", self, self.p, self.targets, "")
        require_moments("other", other, self.p, self.targets, f"these are {self}")
        dtype = working_dtype(self.count, other.count)
        return merge_pair(self.astype(dtype), other.astype(dtype))

    def pooled(self) -> "Moments":
        """Merge a batch of moments, as `vmap` or `all_gather` stacks them, into one.

        >>> batch = jax.vmap(ridge.Moments.from_samples)(X.reshape(4, 5, 5), y.reshape(4, 5))
        >>> batch.pooled()
        Moments(p=5, targets=(), count=20, float32)
        """
        if self.count.ndim != 1:
            raise ValueError(f"pooled needs one batch axis, but count has shape {self.count.shape}")
        return pool(self)

    def fit(
        self,
        lam: ArrayLike,
        *,
        per_target: bool = False,
        intercept: str = "fit",
        tikhonov: ArrayLike | None = None,
    ) -> Fit:
        """The population's ridge matrix B_λ (2.2); for moments of data, the fit to that data.

        >>> ridge.Moments.from_samples(X, y).fit(jnp.array([0.1, 1.0])).coef
        Array([[0.715, 0.937, 0.973, 0.771, 0.927],
               [0.110, 0.538, 0.676, 0.366, 0.615]], dtype=float32)
        """
        require_moments("self", self, self.p, self.targets, "")
        dtype = self.count.dtype
        return fit_moments(
            moments=self,
            lam=read_lam(lam, dtype, self.targets if per_target else None),
            penalty=read_penalty(tikhonov, (self.p, self.p), dtype),
            per_target=bool(per_target),
            intercept=read_intercept(intercept),
        )

    def mse(self, fit: Fit) -> Array:
        """The mean squared error of `fit` here, noise included: `lam.shape + y.shape[1:]`.

        For the population's own fit it is the characteristic error (3.1).

        >>> ridge.Moments.from_samples(X[10:], y[10:]).mse(ridge.fit(X[:10], y[:10], 0.1))
        Array(0.045, dtype=float32)
        """
        mean, var = self.residual_moments(fit)
        return var + mean**2

    def residual_moments(self, fit: Fit) -> ResidualMoments:
        """Mean and variance of the residuals of `fit`, noise included (2.4).

        >>> moments = ridge.Moments.from_samples(X, y)
        >>> moments.residual_moments(moments.fit(0.1)).var
        Array(0.065, dtype=float32)
        """
        if not isinstance(fit, Fit):
            raise ValueError(f"fit must be a Fit, not {type(fit).__name__}")
        _, p, targets = fit.layout()
        require_moments("moments", self, p, targets, f"fit.coef has shape {fit.coef.shape}")
        return residual_moments_of(moments=self.astype(fit.coef.dtype), fit=fit)

    def residual_cov(self, fit: Fit, cov_y: ArrayLike) -> Array:
        """The residuals' covariance between targets (2.4): `lam.shape + (q, q)`.

        Moments keep only each target's own variance, so this takes the full `cov_y`, `(q, q)`,
        with the noise included.

        >>> moments = ridge.Moments.from_samples(X, Y)
        >>> moments.residual_cov(moments.fit(0.1), jnp.cov(Y.T, bias=True))
        Array([[ 0.029, -0.000,  0.001],
               [-0.000,  0.016, -0.001],
               [ 0.001, -0.001,  0.015]], dtype=float32)
        """
        grid, p, targets = fit.layout()
        require_moments("moments", self, p, targets, f"fit.coef has shape {fit.coef.shape}")
        cov_y = cast("cov_y", cov_y, fit.coef.dtype)
        require_shape("cov_y", cov_y.shape, [2 * targets], f"fit.coef has shape {fit.coef.shape}")
        cov = residual_cov_of(moments=self.astype(fit.coef.dtype), fit=fit, cov_y=cov_y)
        return cov.reshape(grid + 2 * targets)


def require_moments(
    name: str,
    value: object,
    p: int,
    targets: Shape,
    reason: str,
    batches: tuple[Shape, ...] = ((),),
) -> Moments:
    if not isinstance(value, Moments):
        raise ValueError(
            f"{name} must be Moments, not {type(value).__name__}: "
            "see Moments.from_samples, Moments.from_covariance or a model's moments()"
        )
    if value.count.shape not in batches:
        raise ValueError(
            f"{name} is a batch of Moments, of shape {value.count.shape}: use jax.vmap"
        )
    shape = (value.p, *value.targets)
    require_shape(f"{name}.cov_xy", shape, [(p, *targets)], reason)
    return value


@jax.jit(static_argnums=1)
def _covariance(root: Root, of: str) -> Array:
    """For any batch."""
    if root.rest.ndim > 1:
        return jax.vmap(lambda root: _covariance(root, of))(root)
    return root.covariance(of)


def _spoil(moments: Moments, good: Array) -> Moments:
    """Every use of moments goes through these."""
    centre_y, root, count = poison((moments.centre_y, moments.root, moments.count), good)
    return replace(moments, count=count, centre_y=centre_y, root=root)


def moments_of(X: Rows, y: Rows, weights: Array | None, noise_var: Array) -> Moments:
    (n, p), targets = X.values.shape, y.values.shape[1:]
    (x, centre_x), (columns, centre_y) = centring(X, weights), centring(y.as_matrix(), weights)
    count = jnp.asarray(n, centre_x.dtype) if weights is None else weights.sum()
    mass = None if weights is None else weights / jnp.where(count == 0, 1, count)
    root = Root(x.whole(), columns.whole(), jnp.zeros_like(centre_y[0]), mass)
    if not keeps_rows(n, p):
        root = reduce_rows(Stream(x, columns, mass), root, n if weights is None else 1)
    elif weights is None:
        root = root._replace(mass=jnp.full(n, 1 / n, count.dtype))
    if noise_var.ndim > len(targets):
        noise_var = weighted_mean(noise_var, weights)
    return Moments(count, centre_x, centre_y, root, jnp.broadcast_to(noise_var, targets))


_from_samples = checked(spoil=_spoil, witness=lambda x: x.root.y, may_be_empty=True)(moments_of)


@checked(
    spoil=_spoil,
    witness=lambda x: x.root.y,
    undefined="cov_x, cov_xy and var_y are not a covariance: together they must be symmetric "
    "and positive semi-definite, but they are indefinite or asymmetric beyond rounding",
)
def _from_covariance(
    mean_x: Array, cov_x: Array, mean_y: Array, cov_xy: Array, var_y: Array, noise_var: Array
) -> Moments:
    root_of = root_of_variances if cov_x.ndim == 1 else root_of_covariance
    root, valid = root_of(cov_x, cov_xy.reshape(len(cov_x), -1), var_y.reshape(-1))
    centres = centre_at(mean_x), centre_at(mean_y.reshape(-1))
    noise = jnp.broadcast_to(noise_var, var_y.shape)
    return _spoil(Moments(jnp.ones((), cov_x.dtype), *centres, root, noise), valid)

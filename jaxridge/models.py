"""Populations to draw training sets from.

A model is any object with `sample(key, n) -> (X, y, mean)`, `moments()` and `noise_var`, which
may be a function of `(X, mean)`. If it also has `draw(key) -> model`, `sweep` calls that first
for every draw. Those here are pytrees, so derivatives reach their parameters.
"""

import copy
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge import _centring
from jaxridge._arguments import require_targets
from jaxridge._autodiff import safe_sqrt
from jaxridge._basis_models import Additive, Multiplicative, Polynomial, Powers
from jaxridge._centring import centre_at
from jaxridge._checks import (
    as_array,
    checked,
    is_traced,
    poison,
    read_parameters,
    require_axes,
    require_count,
    require_shape,
)
from jaxridge._densities import Density, Normal, Uniform
from jaxridge._linalg import matmul
from jaxridge._moments import Moments
from jaxridge._offsets import exact_product, remainder_of, rows_near_origin
from jaxridge._products import gram
from jaxridge._results import hidden_field, pytree, set_fields
from jaxridge._root import Root, is_covariance
from jaxridge._sampling import covariance_root, with_noise

__all__ = [
    "Additive",
    "Density",
    "Linear",
    "Multiplicative",
    "Normal",
    "Polynomial",
    "Powers",
    "RandomFeatures",
    "Table",
    "Uniform",
]

# Within this many standard deviations of zero, an offset costs no digits worth saving.
_NEAR_ZERO = 16
# Under `jit`, so that its derivative rule is traced once.
_relu = jax.jit(jax.nn.relu)


def _read_linear(coef: Any, noise_var: Any, **others: Any) -> dict[str, Any]:
    values = read_parameters(coef=coef, noise_var=noise_var, **others)
    shape = values["coef"].shape
    require_axes("coef", shape, "p,", "p, q")
    require_shape(
        "noise_var", values["noise_var"].shape, [(), shape[1:]], f"coef has shape {shape}"
    )
    return values


@checked(undefined="cov_x is not a covariance: it is negative, indefinite or asymmetric")
def _root_of(cov_x: Array) -> Array:
    if cov_x.ndim == 1:
        return poison(safe_sqrt(cov_x), (cov_x >= 0).all())
    return poison(covariance_root(cov_x), is_covariance(cov_x))


def _deviations(key: Array, root: Array, n: int) -> Array:
    z = jax.random.normal(jax.random.split(key)[0], (n, len(root)), root.dtype)
    return z * root[None] if root.ndim == 1 else matmul(z, root)


@jax.jit(static_argnames="n")
def _sample_linear(
    key: Array, coef: Array, noise_var: Array, mean_x: Array, root: Array, n: int
) -> tuple[Array, Array, Array]:
    X = mean_x[None] + _deviations(key, root, n)
    return with_noise(jax.random.split(key)[1], X, matmul(X, coef), noise_var)


def _remainders_of_means(given: tuple[Any, Any], mean: Array, cov: Array) -> tuple | None:
    """What rounding took from the means of x and y, or None if x lies near zero anyway."""
    coef, mean_x = as_array("coef", given[0]), as_array("mean_x", given[1])
    x, y = np.zeros(len(coef)), np.zeros(coef.shape[1:])
    if not is_traced(mean_x):
        exact = np.broadcast_to(np.asarray(mean_x, float), len(coef))
        known = np.asarray(0 if is_traced(cov) else cov)
        variance = np.diagonal(known) if known.ndim == 2 else known
        if (np.abs(exact) <= _NEAR_ZERO * np.sqrt(variance)).all():
            return None
        x = exact - exact.astype(mean.dtype)
        if not is_traced(coef):
            wide = np.asarray(coef, float)
            y = exact @ (wide - wide.astype(mean.dtype))
    return jnp.asarray(x, mean.dtype), jnp.asarray(y, mean.dtype)


def _plain_tables(model: Any, key: Array, n: int) -> tuple[_centring.Table, _centring.Table]:
    X, _, mean = model.sample(key, n)
    return _centring.Table(X), _centring.Table(mean)


@pytree
class Linear:
    """Example A: y = coefᵀx + ε with x ~ N(`mean_x`, `cov_x`).

    `coef` is `(p,)` or `(p, q)`. `cov_x` is a scalar, a diagonal `(p,)` or a matrix `(p, p)`,
    and may be singular. `noise_var` is a scalar or `(q,)`.

    >>> ridge.models.Linear(jnp.ones(5), noise_var=0.1).sample(jax.random.key(0), n=30)[0].shape
    (30, 5)
    """

    coef: Array
    noise_var: Array
    mean_x: Array = hidden_field()
    root: Array = hidden_field()  # of cov_x: a diagonal, or upper triangular
    remainders: tuple[Array, Array] | None = hidden_field()

    def __init__(
        self, coef: Any, noise_var: Any = 0.0, *, cov_x: Any = 1.0, mean_x: Any = 0.0
    ) -> None:
        values = _read_linear(coef, noise_var, cov_x=cov_x, mean_x=mean_x)
        cov, mean, p = values.pop("cov_x"), values.pop("mean_x"), len(values["coef"])
        reason = f"coef has shape {values['coef'].shape}"
        require_shape("cov_x", cov.shape, [(), (p,), (p, p)], reason)
        require_shape("mean_x", mean.shape, [(), (p,)], reason)
        root = _root_of(cov_x=cov if cov.ndim else jnp.broadcast_to(cov, (p,)))
        set_fields(self, **values, mean_x=jnp.broadcast_to(mean, (p,)), root=root)
        set_fields(self, remainders=_remainders_of_means((coef, mean_x), mean, cov))

    def _centres(self) -> tuple[Array, Array]:
        """The means of x and of y, each in two parts."""
        if self.remainders is None:
            return centre_at(self.mean_x), centre_at(matmul(self.mean_x, self.coef))
        x, y = self.remainders
        centre_y = exact_product(self.mean_x, self.coef).at[1].add(matmul(x, self.coef) + y)
        return jnp.stack([self.mean_x, x]), centre_y

    def _sample_tables(self, key: Array, n: int) -> tuple[_centring.Table, _centring.Table]:
        """The `X` and `mean` of `sample`, with no digits lost to an offset."""
        if self.remainders is None or type(self).sample is not Linear.sample:
            return _plain_tables(self, key, n)
        X, (centre_x, centre_y) = _deviations(key, self.root, n), self._centres()
        return _centring.Table(X, centre_x), _centring.Table(matmul(X, self.coef), centre_y)

    def sample(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        """`X`, `(n, p)`, then `y` and `mean`, each `(n,)` or `(n, q)`.

        >>> model = ridge.models.Linear(jnp.ones(5), noise_var=0.1)
        >>> model.sample(key, 30)[0].shape
        (30, 5)
        """
        fields = self.coef, self.noise_var, self.mean_x, self.root
        return _sample_linear(key, *fields, require_count("n", n))

    @jax.jit
    def moments(self) -> Moments:
        """The population.

        >>> model = ridge.models.Linear(jnp.ones(5), noise_var=0.1)
        >>> model.moments().cov_x.shape
        (5, 5)
        """
        coef = self.coef.reshape(len(self.coef), -1)
        x = jnp.diag(self.root) if self.root.ndim == 1 else self.root
        root = Root(x, matmul(x, coef), 0 * coef[0], None, jnp.zeros_like(x), jnp.zeros_like(coef))
        centre_x, centre_y = self._centres()
        centres = centre_x, centre_y.reshape(2, -1)
        noise = jnp.broadcast_to(self.noise_var, self.coef.shape[1:])
        return Moments(poison(jnp.ones((), x.dtype), (noise >= 0).all()), *centres, root, noise)


@pytree
class RandomFeatures:
    """y = coefᵀu + ε with u ~ N(0, I), regressed on `width` features relu(wᵀu).

    `coef` is `(d,)` or `(d, q)`. The directions w are uniform on the unit sphere, and `draw`
    picks new ones, so in a `sweep` each draw has its own features and test moments.

    >>> model = ridge.models.RandomFeatures(jnp.ones(4), width=50, noise_var=0.1)
    >>> model.draw(jax.random.key(0)).moments().p
    50
    """

    coef: Array
    noise_var: Array
    directions: Array  # (d, width)

    def __init__(self, coef: Any, width: int, noise_var: Any = 0.0) -> None:
        values = _read_linear(coef, noise_var)
        shape = len(values["coef"]), require_count("width", width)
        directions = jax.random.normal(jax.random.key(0), shape, values["coef"].dtype)
        set_fields(self, **values, directions=directions)

    def draw(self, key: Array) -> "RandomFeatures":
        """The same model with new directions.

        >>> model = ridge.models.RandomFeatures(jnp.ones(4), width=50)
        >>> model.draw(key).directions.shape
        (4, 50)
        """
        directions = jax.random.normal(key, self.directions.shape, self.directions.dtype)
        return set_fields(copy.copy(self), directions=directions)

    def _unit_directions(self) -> Array:
        return self.directions / jnp.sqrt((self.directions**2).sum(0, keepdims=True))

    def sample(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        """`X`, `(n, p)`, then `y` and `mean`, each `(n,)` or `(n, q)`.

        >>> model = ridge.models.RandomFeatures(jnp.ones(4), width=50)
        >>> model.sample(key, 30)[0].shape
        (30, 50)
        """
        own_key, noise_key = jax.random.split(key)
        u = jax.random.normal(own_key, (require_count("n", n), len(self.coef)), self.coef.dtype)
        X = _relu(matmul(u, self._unit_directions()))
        return with_noise(noise_key, X, matmul(u, self.coef), self.noise_var)

    @jax.jit
    def moments(self) -> Moments:
        """The population, exactly: the features' covariance is the arc-cosine kernel.

        >>> model = ridge.models.RandomFeatures(jnp.ones(4), width=50)
        >>> model.moments().cov_x.shape
        (50, 50)
        """
        w = self._unit_directions()
        cosine = jnp.where(jnp.eye(w.shape[1], dtype=bool), 1, gram(w))
        aligned = jnp.abs(cosine) >= 1
        inner = jnp.where(aligned, 0, cosine)
        kernel = jnp.sqrt((1 - inner) * (1 + inner)) + (math.pi - jnp.arccos(inner)) * inner
        kernel = jnp.where(aligned, math.pi * jax.nn.relu(cosine), kernel)
        return Moments.from_covariance(
            mean_x=jnp.full_like(w[0], (2 * math.pi) ** -0.5),
            cov_x=(kernel - 1) / (2 * math.pi),
            mean_y=0 * self.coef[0],
            cov_xy=matmul(w.T, self.coef) / 2,
            var_y=(self.coef**2).sum(0),
            noise_var=self.noise_var,
        )


@pytree
class Table:
    """A table of data as the population: training sets are its rows, drawn with replacement.

    `X` is `(rows, p)`. `y`, `(rows,)` or `(rows, q)`, is taken as E[y | x]; `noise_var` is added.

    >>> ridge.models.Table(X, y).sample(jax.random.key(0), n=8)[0].shape
    (8, 5)
    """

    X: Array
    y: Array
    noise_var: Array
    # What rounding took from `X` and from `y`, where that is not small beside their spread.
    remainders: tuple[Array | None, Array | None] = hidden_field()

    def __init__(self, X: Any, y: Any, noise_var: Any = 0.0) -> None:
        values = read_parameters(X=X, y=y, noise_var=noise_var)
        shape = values["y"].shape
        require_axes("X", values["X"].shape, "n, p")
        require_targets("y", shape, values["X"].shape)
        require_shape(
            "noise_var", values["noise_var"].shape, [(), shape[1:]], f"y has shape {shape}"
        )
        dtype = values["X"].dtype
        remainders = remainder_of(as_array("X", X), dtype), remainder_of(as_array("y", y), dtype)
        set_fields(self, **values, remainders=remainders)

    def _rows(self, key: Array, n: int) -> Array:
        own_key = jax.random.split(key)[0]
        return jax.random.randint(own_key, (require_count("n", n),), 0, len(self.X), jnp.int32)

    def _tables(self, rows: Array | None = None) -> tuple[_centring.Table, _centring.Table]:
        x, y = self.remainders
        return rows_near_origin(self.X, x, rows), rows_near_origin(self.y, y, rows)

    def _sample_tables(self, key: Array, n: int) -> tuple[_centring.Table, _centring.Table]:
        """The `X` and `mean` of `sample`, with no digits lost to an offset."""
        if type(self).sample is not Table.sample:
            return _plain_tables(self, key, n)
        return self._tables(self._rows(key, n))

    def sample(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        """`X`, `(n, p)`, then `y` and `mean`, each `(n,)` or `(n, q)`.

        >>> model = ridge.models.Table(X, y)
        >>> model.sample(key, 30)[0].shape
        (30, 5)
        """
        rows, noise_key = self._rows(key, n), jax.random.split(key)[1]
        return with_noise(noise_key, self.X[rows], self.y[rows], self.noise_var)

    def moments(self) -> Moments:
        """The population.

        >>> model = ridge.models.Table(X, y)
        >>> model.moments().cov_x.shape
        (5, 5)
        """
        X, y = self._tables()
        moments = Moments.from_samples(X.values, y.values, noise_var=self.noise_var)
        centre_x, centre_y = (
            centre if origin is None else origin.reshape(centre.shape).at[1].add(centre.sum(0))
            for centre, origin in ((moments.centre_x, X.origin), (moments.centre_y, y.origin))
        )
        return replace(moments, centre_x=centre_x, centre_y=centre_y)

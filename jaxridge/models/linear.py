"""Gaussian x and a linear truth: the paper's Example A."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge._core.checks import (
    as_array,
    is_traced,
    poison,
    read_parameters,
    require_axes,
    require_count,
    require_shape,
)
from jaxridge._core.pytrees import hidden_field, pytree, set_fields
from jaxridge._core.types import ArrayLike, Inputs
from jaxridge._data.checked import checked
from jaxridge._data.diagonal import DiagonalRoot
from jaxridge._data.root import Root, is_covariance
from jaxridge._data.rows import Rows, centre_at
from jaxridge._estimates.moments import Moments
from jaxridge._estimates.sampling import covariance_root, with_noise
from jaxridge._linalg.arrays import weigh
from jaxridge._linalg.autodiff import safe_sqrt
from jaxridge._linalg.products import matmul
from jaxridge._sweeps.model import Sample, plain_sample
from jaxridge.models.offsets import exact_product

# Within this many standard deviations of zero, an offset costs no digits worth saving.
_NEAR_ZERO = 16


def read_linear(coef: ArrayLike, noise_var: ArrayLike, **others: ArrayLike) -> Inputs:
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


def _remainders_of_means(
    given: tuple[ArrayLike, ArrayLike], mean: Array, cov: Array
) -> tuple | None:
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


@pytree
class Linear:
    """Example A: y = coefᵀx + ε with x ~ N(`mean_x`, `cov_x`).

    `coef` is `(p,)` or `(p, q)`. `cov_x` is a scalar, a diagonal `(p,)` or a matrix `(p, p)`,
    and may be singular. `noise_var` is a scalar or `(q,)`.

    >>> ridge.models.Linear(jnp.ones(5), noise_var=0.1).sample(key, 3)[1]
    Array([-3.465, -0.586, -0.259], dtype=float32)
    """

    coef: Array
    noise_var: Array
    mean_x: Array = hidden_field()
    root: Array = hidden_field()  # of cov_x: a diagonal, or upper triangular
    remainders: tuple[Array, Array] | None = hidden_field()

    def __init__(
        self,
        coef: ArrayLike,
        noise_var: ArrayLike = 0.0,
        *,
        cov_x: ArrayLike = 1.0,
        mean_x: ArrayLike = 0.0,
    ) -> None:
        values = read_linear(coef, noise_var, cov_x=cov_x, mean_x=mean_x)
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

    def _training_sample(self, key: Array, n: int) -> Sample:
        if self.remainders is None or type(self).sample is not Linear.sample:
            return plain_sample(self, key, n)
        X, (centre_x, centre_y) = _deviations(key, self.root, n), self._centres()
        return Sample(Rows(X, centre_x), Rows(matmul(X, self.coef), centre_y), self.noise_var)

    def sample(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        """`X`, `(n, p)`, then `y` and `mean`, each `(n,)` or `(n, q)`.

        >>> model = ridge.models.Linear(jnp.ones(5), noise_var=0.1)
        >>> model.sample(key, 3)[1]
        Array([-3.465, -0.586, -0.259], dtype=float32)
        """
        fields = self.coef, self.noise_var, self.mean_x, self.root
        return _sample_linear(key, *fields, require_count("n", n))

    @jax.jit
    def moments(self) -> Moments:
        """The population.

        >>> model = ridge.models.Linear(jnp.ones(5), noise_var=0.1)
        >>> model.moments().cov_x[0]
        Array([1.000, 0.000, 0.000, 0.000, 0.000], dtype=float32)
        """
        coef = self.coef.reshape(len(self.coef), -1)
        x, tangents = self.root, (jnp.zeros_like(self.root), jnp.zeros_like(coef))
        if x.ndim == 2:
            root = Root(x, matmul(x, coef), 0 * coef[0], None, *tangents)
        else:
            root = DiagonalRoot(x, weigh(x, coef), 0 * coef[0], None, *tangents).dense_if_small()
        centre_x, centre_y = self._centres()
        centres = centre_x, centre_y.reshape(2, -1)
        noise = jnp.broadcast_to(self.noise_var, self.coef.shape[1:])
        return Moments(poison(jnp.ones((), x.dtype), (noise >= 0).all()), *centres, root, noise)

"""Random features."""

import copy
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxridge._core.checks import cast, require_count, require_shape, working_dtype
from jaxridge._core.pytrees import hidden_field, pytree, set_fields, static_field
from jaxridge._core.types import ArrayLike
from jaxridge._data.rows import Rows
from jaxridge._estimates.moments import Moments
from jaxridge._estimates.sampling import with_noise
from jaxridge._linalg.products import gram, matmul
from jaxridge._sweeps.model import Model, Sample, holds_rows_out, other_rows, training_sample
from jaxridge.models.densities import as_pytree_function
from jaxridge.models.linear import read_linear
from jaxridge.models.tabular import Table

# Unlike any seed that a user would pick for training rows.
_TEST_SEED = 0x7E57_5EED
# Under `jit`, so that its derivative rule is traced once.
_relu = jax.jit(jax.nn.relu)


@pytree
class RandomFeatures:
    """y = coefᵀu + ε with u ~ N(0, I), regressed on `width` features relu(wᵀu).

    `coef` is `(d,)` or `(d, q)`. The directions w are uniform on the unit sphere, and `draw`
    picks new ones, so in a `sweep` each draw has its own features and test moments.

    >>> model = ridge.models.RandomFeatures(jnp.ones(4), width=50, noise_var=0.1)
    >>> model.draw(jax.random.key(0)).moments().var_y
    Array(4.000, dtype=float32)
    """

    coef: Array
    noise_var: Array
    directions: Array  # (d, width)

    def __init__(self, coef: ArrayLike, width: int, noise_var: ArrayLike = 0.0) -> None:
        values = read_linear(coef, noise_var)
        shape = len(values["coef"]), require_count("width", width)
        directions = jax.random.normal(jax.random.key(0), shape, values["coef"].dtype)
        set_fields(self, **values, directions=directions)

    def draw(self, key: Array) -> "RandomFeatures":
        """The same model with new directions.

        >>> model = ridge.models.RandomFeatures(jnp.ones(4), width=50)
        >>> model.draw(key).directions[0, :3]
        Array([ 1.623,  2.025, -0.434], dtype=float32)
        """
        directions = jax.random.normal(key, self.directions.shape, self.directions.dtype)
        return set_fields(copy.copy(self), directions=directions)

    def _unit_directions(self) -> Array:
        return self.directions / jnp.sqrt((self.directions**2).sum(0, keepdims=True))

    def sample(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        """`X`, `(n, p)`, then `y` and `mean`, each `(n,)` or `(n, q)`.

        >>> model = ridge.models.RandomFeatures(jnp.ones(4), width=50)
        >>> model.sample(key, 3)[1]
        Array([-1.822, -0.584, -1.385], dtype=float32)
        """
        own_key, noise_key = jax.random.split(key)
        u = jax.random.normal(own_key, (require_count("n", n), len(self.coef)), self.coef.dtype)
        X = _relu(matmul(u, self._unit_directions()))
        return with_noise(noise_key, X, matmul(u, self.coef), self.noise_var)

    @jax.jit
    def moments(self) -> Moments:
        """The population, exactly: the features' covariance is the arc-cosine kernel.

        >>> model = ridge.models.RandomFeatures(jnp.ones(4), width=50)
        >>> model.moments().cov_x[0, :3]
        Array([ 0.341,  0.116, -0.132], dtype=float32)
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
class Features:
    """Random features of another model's x: `activation(x @ W) / √width`, with W ~ N(0, 1/d).

    Each draw of a sweep has its own W. There the first p features are scaled by 1/√p, as in a
    model of width p, so λ means the same at every p and the errors tend to those of a `Kernel`.

    Args:
        model: Any model with d columns, such as a `Table` or `Linear`.
        width: The number of features.
        activation: Applied to each entry. ReLU by default.
        by_width: Whether to scale by the width at all.
        test_rows: The test population is a table's own rows. For any other model it is a sample
            of this many, whose error is about 1/√`test_rows`.

    >>> features = ridge.models.Features(ridge.models.Table(X, y), width=40, activation=jnp.tanh)
    >>> ridge.sweep(key, features, n=10, ps=[2, 9, 40], lams=[1e-3], draws=20).median().test
    Array([[3.476],
           [0.603],
           [0.425]], dtype=float32)
    """

    model: Model
    directions: Array  # (d, width)
    activation: Callable[[Array], Array] = hidden_field()
    by_width: bool = static_field(repr=False)
    test_rows: int = static_field(repr=False)

    def __init__(
        self,
        model: Model,
        width: int,
        activation: Callable[[Array], Array] = _relu,
        *,
        by_width: bool = True,
        test_rows: int = 4096,
    ) -> None:
        if not hasattr(model, "sample"):
            raise ValueError(
                f"model must be a model, such as models.Table, not {type(model).__name__}"
            )
        rows = jax.eval_shape(lambda: model.sample(jax.random.key(0), 1)[0])
        shape, dtype = (rows.shape[1], require_count("width", width)), working_dtype(rows)
        set_fields(
            self,
            model=model,
            directions=jax.random.normal(jax.random.key(0), shape, dtype),
            activation=as_pytree_function("activation", activation),
            by_width=bool(by_width),
            test_rows=require_count("test_rows", test_rows),
        )

    @property
    def noise_var(self) -> ArrayLike:
        """That of `model`, unless it depends on the rows."""
        if callable(self.model.noise_var):
            raise ValueError("the noise depends on the rows before their features: ask .model")
        return self.model.noise_var

    @property
    def _holds_rows_out(self) -> bool:
        return holds_rows_out(self.model)

    @property
    def _full_width(self) -> int | None:
        return self.directions.shape[-1] if self.by_width else None

    def features(self, X: ArrayLike) -> Array:
        """The features `(m, width)` of rows `(m, d)`.

        >>> ridge.models.Features(ridge.models.Table(X, y), width=3).features(X[:1])
        Array([[0.000, 0.179, 0.000]], dtype=float32)
        """
        X, (d, width) = cast("X", X, self.directions.dtype), self.directions.shape
        require_shape("X", X.shape, [(*X.shape[:-1], d)], f"the model has {d} columns")
        values = self.activation(matmul(X, self.directions) / d**0.5)
        return values / width**0.5 if self.by_width else values

    def draw(self, key: Array) -> "Features":
        """The same model with new directions, on a new draw of `model` if it has one.

        >>> ridge.models.Features(ridge.models.Table(X, y), width=3).draw(key).directions[0]
        Array([ 1.004, -0.906, -0.748], dtype=float32)
        """
        key, inner = jax.random.split(key)
        model = self.model.draw(inner) if hasattr(self.model, "draw") else self.model
        directions = jax.random.normal(key, self.directions.shape, self.directions.dtype)
        return set_fields(copy.copy(self), model=model, directions=directions)

    def _of(self, sample: Sample) -> Sample:
        return sample._replace(X=Rows(self.features(sample.X.absolute())))

    def _training_sample(self, key: Array, n: int) -> Sample:
        return self._of(training_sample(self.model, key, n))

    def _population(self, n: int) -> Sample:
        if isinstance(self.model, Table):
            return self._of(self.model._rows())
        if isinstance(self.model, Features):
            return self._of(self.model._population(n))
        return self._training_sample(jax.random.key(_TEST_SEED), n)

    def _other_rows(self, key: Array, n: int) -> Sample:
        return self._of(other_rows(self.model, key, n))

    def sample(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        """The features `(n, width)` of a sample of `model`, then its `y` and `mean`.

        >>> ridge.models.Features(ridge.models.Table(X, y), width=3).sample(key, 1)[0]
        Array([[0.290, 0.000, 0.203]], dtype=float32)
        """
        X, y, mean = self.model.sample(key, n)
        return self.features(X), y, mean

    def moments(self) -> Moments:
        """Those of a whole table, or of `test_rows` rows that are always the same.

        >>> ridge.models.Features(ridge.models.Table(X, y), width=3).moments().mean_x
        Array([0.126, 0.160, 0.267], dtype=float32)
        """
        return self._population(self.test_rows).moments()

"""A table of data as a population."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxridge._core.checks import (
    as_array,
    read_parameters,
    require_axes,
    require_count,
    require_shape,
)
from jaxridge._core.pytrees import hidden_field, pytree, set_fields, static_field
from jaxridge._core.types import ArrayLike
from jaxridge._data.arguments import require_targets
from jaxridge._estimates.moments import Moments
from jaxridge._estimates.sampling import with_noise
from jaxridge._sweeps.model import Sample, plain_sample
from jaxridge.models.offsets import remainder_of, rows_near_origin


@pytree
class Table:
    """A table of data: training sets are some of its rows, and a sweep tests on the others.

    Args:
        X: `(rows, p)`.
        y: `(rows,)` or `(rows, q)`, taken as E[y | x].
        noise_var: Noise on top of `y`: a scalar or `(q,)`.
        replace: Whether rows are drawn with replacement. A sweep then tests on the whole table,
            training rows included, so a wide model's error reads lower than on new data.

    >>> ridge.models.Table(X, y).sample(key, n=3)[1]
    Array([-3.049, -1.545,  0.254], dtype=float32)
    """

    X: Array
    y: Array
    noise_var: Array
    # What rounding took from `X` and from `y`, where that is not small beside their spread.
    remainders: tuple[Array | None, Array | None] = hidden_field()
    replace: bool = static_field()

    def __init__(
        self, X: ArrayLike, y: ArrayLike, noise_var: ArrayLike = 0.0, replace: bool = False
    ) -> None:
        values = read_parameters(X=X, y=y, noise_var=noise_var)
        shape = values["y"].shape
        require_axes("X", values["X"].shape, "n, p")
        require_targets("y", shape, values["X"].shape)
        require_shape(
            "noise_var", values["noise_var"].shape, [(), shape[1:]], f"y has shape {shape}"
        )
        dtype = values["X"].dtype
        remainders = remainder_of(as_array("X", X), dtype), remainder_of(as_array("y", y), dtype)
        set_fields(self, **values, remainders=remainders, replace=bool(replace))

    @property
    def _holds_rows_out(self) -> bool:
        return not self.replace and type(self).sample is Table.sample

    def _order(self, key: Array, n: int) -> Array:
        """It starts with the n training rows. Without replacement, the others follow."""
        key, n, rows = jax.random.split(key)[0], require_count("n", n), len(self.X)
        if self.replace:
            return jax.random.randint(key, (n,), 0, rows, jnp.int32)
        if n > rows:
            raise ValueError(f"n is {n}, but the table has only {rows} rows: see replace=True")
        return jax.random.permutation(key, jnp.arange(rows, dtype=jnp.int32))

    def _rows(self, rows: Array | None = None) -> Sample:
        x, y = self.remainders
        X, mean = rows_near_origin(self.X, x, rows), rows_near_origin(self.y, y, rows)
        return Sample(X, mean, self.noise_var)

    def _training_sample(self, key: Array, n: int) -> Sample:
        if type(self).sample is not Table.sample:
            return plain_sample(self, key, n)
        return self._rows(self._order(key, n)[:n])

    def _other_rows(self, key: Array, n: int) -> Sample:
        if n == len(self.X):
            raise ValueError(f"n is {n}, which leaves no row of the table to test on: pass test=")
        return self._rows(self._order(key, n)[n:])

    def sample(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        """`X`, `(n, p)`, then `y` and `mean`, each `(n,)` or `(n, q)`.

        >>> ridge.models.Table(X, y, noise_var=1).sample(key, 3)[1]
        Array([-5.491, -3.581,  0.459], dtype=float32)
        """
        rows, noise_key = self._order(key, n)[:n], jax.random.split(key)[1]
        return with_noise(noise_key, self.X[rows], self.y[rows], self.noise_var)

    def moments(self) -> Moments:
        """Those of the whole table.

        >>> ridge.models.Table(X, y).moments().var_y
        Array(5.633, dtype=float32)
        """
        return self._rows().moments()

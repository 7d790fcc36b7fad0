"""A design and its options."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge._core.pytrees import pytree, static_field
from jaxridge._core.types import Inputs, Shape
from jaxridge._data.penalty import Penalty
from jaxridge._data.rows import Rows, centred, centring
from jaxridge._data.stream import Stream


@pytree
class Problem:
    """A design and its options, not yet factored."""

    X: Rows
    weights: Array | None
    penalty: Penalty
    intercept: str = static_field()
    # Whether X is a kernel matrix, whose columns then stand for its rows.
    is_kernel: bool = static_field(default=False)

    @property
    def shape(self) -> Shape:
        return self.X.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.X.values.dtype

    @property
    def centres(self) -> bool:
        return self.intercept != "none"

    @property
    def dual(self) -> bool:
        """Whether to work with the n×n side."""
        n, p = self.shape
        return self.is_kernel or (self.penalty.is_diagonal and p > n - self.centres > 0)

    def total_weight(self) -> Array:
        return (
            jnp.asarray(self.shape[0], self.dtype) if self.weights is None else self.weights.sum()
        )

    def centred(self) -> tuple[Array, Array]:
        return centred(self.X, self.weights, self.centres)

    def stream(self, y: Rows | None = None) -> tuple[Stream, Array, Array]:
        """The centred rows, with `y` as columns beside them, and the centres of both."""
        targets = Rows(self.X.values[:, :0]) if y is None else y.as_matrix()
        x, centre_x = centring(self.X, self.weights, self.centres)
        columns, centre_y = centring(targets, self.weights, self.centres)
        return Stream(x, columns, self.weights), centre_x, centre_y

    def checked_inputs(self) -> Inputs:
        return {"K" if self.is_kernel else "X": self.X, "weights": self.weights, "": self.penalty}

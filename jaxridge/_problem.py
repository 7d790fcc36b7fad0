"""A design and its options."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxridge._centring import Table, centred, centring
from jaxridge._checks import Shape
from jaxridge._linalg import weigh
from jaxridge._results import pytree, static_field
from jaxridge._stream import Stream


@pytree
class Problem:
    """A design and its options, not yet factored."""

    X: Table
    weights: Array | None
    tikhonov: Array | None
    intercept: str = static_field()
    # Whether Γ is known to be diagonal without zeros.
    all_penalised: bool = static_field()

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
        diagonal = self.tikhonov is None or self.tikhonov.ndim == 1
        return diagonal and p > n - self.centres > 0

    def total_weight(self) -> Array:
        return (
            jnp.asarray(self.shape[0], self.dtype) if self.weights is None else self.weights.sum()
        )

    def centred(self) -> tuple[Array, Array]:
        return centred(self.X, self.weights, self.centres)

    def stream(self, y: Table | None = None) -> tuple[Stream, Array, Array]:
        """The centred rows, with `y` as columns beside them, and the centres of both."""
        targets = Table(self.X.values[:, :0]) if y is None else y.as_matrix()
        x, centre_x = centring(self.X, self.weights, self.centres)
        columns, centre_y = centring(targets, self.weights, self.centres)
        return Stream(x, columns, self.weights), centre_x, centre_y

    def take(self, y: Table, rows: Array, padded: bool = True) -> tuple["Problem", Table]:
        """These rows of the design and of `y`. If they are `padded`, a −1 gets weight zero."""
        X, y = (table._replace(values=table.values[rows]) for table in (self.X, y))
        weights = None if self.weights is None else self.weights[rows]
        if padded:
            weights = weigh(weights, (rows >= 0).astype(self.dtype))
        return replace(self, X=X, weights=weights), y

    def checked_inputs(self) -> dict[str, Any]:
        return {"X": self.X, "weights": self.weights, "tikhonov": self.tikhonov}

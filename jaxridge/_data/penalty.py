"""The Γ of the penalty ‖Γb‖²."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxridge._core.checks import as_array, cast, is_traced
from jaxridge._core.pytrees import pytree, static_field
from jaxridge._core.types import ArrayLike, PyTree, Shape
from jaxridge._linalg.arrays import weigh
from jaxridge._linalg.products import gram, matmul


@pytree
class Penalty:
    """The identity, a multiple `(1,)` of it, a diagonal `(p,)` or a matrix `(k, p)`."""

    gamma: Array | None = None
    # Whether Γ is diagonal without zeros, so that dividing the columns by it removes it. None if
    # that depends on traced values.
    divides: bool | None = static_field(default=True)

    def checked_inputs(self) -> dict[str, PyTree]:
        return {"tikhonov": self.gamma}

    @property
    def is_diagonal(self) -> bool:
        return self.gamma is None or self.gamma.ndim == 1

    def apply(self, coef: Array) -> Array:
        """Γ coef."""
        if self.gamma is None or self.gamma.ndim == 1:
            return weigh(self.gamma, coef)
        return matmul(self.gamma, coef)

    def transposed(self) -> "Penalty":
        return self if self.gamma is None else replace(self, gamma=self.gamma.T)

    def matrix(self, p: int, dtype: DTypeLike) -> Array:
        if self.gamma is None or self.gamma.ndim == 1:
            return self.apply(jnp.eye(p, dtype=dtype))
        return self.gamma

    def gram(self, p: int, dtype: DTypeLike) -> Array:
        """ΓᵀΓ."""
        matrix = self.matrix(p, dtype)
        return self.apply(matrix) if self.is_diagonal else gram(matrix)

    def divisor(self) -> tuple[Array | None, Array | bool]:
        """A diagonal Γ with ones for its zeros, and whether it had none."""
        if self.gamma is None or self.divides:
            return self.gamma, True
        return jnp.where(self.gamma == 0, 1, self.gamma), (self.gamma != 0).all()


def read_penalty(tikhonov: ArrayLike | None, x_shape: Shape, dtype: np.dtype) -> Penalty:
    if tikhonov is None:
        return Penalty()
    p, gamma = x_shape[-1], as_array("tikhonov", tikhonov)
    if gamma.ndim not in (1, 2) or gamma.shape[-1] != p or gamma.size == 0:
        raise ValueError(
            f"tikhonov has shape {gamma.shape}, but X has shape {x_shape}, "
            f"so it must be a diagonal ({p},) or a matrix (k, {p})"
        )
    divides = None if gamma.ndim == 1 else False
    if gamma.ndim == 1 and not is_traced(gamma):
        divides = bool((np.abs(np.asarray(gamma)) >= np.finfo(dtype).tiny).all())
    return Penalty(cast("tikhonov", gamma, dtype), divides)

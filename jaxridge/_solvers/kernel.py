"""The dual factorisation of a given kernel matrix, whose coefficients are Wα themselves."""

import jax.numpy as jnp
from jax import Array

from jaxridge._core.pytrees import pytree
from jaxridge._data.stream import Stream
from jaxridge._linalg import lapack
from jaxridge._linalg.arrays import epsilon, weigh
from jaxridge._linalg.autodiff import graft
from jaxridge._solvers.basis import Factored, plain_basis
from jaxridge._solvers.dual import DualDesign, back_to_rows, dual_coefficients, reduced_kernel


def from_kernel(centres: bool, eps: float, stream: Stream) -> Factored:
    """For a kernel whose entries are rounded to `eps`."""
    rows, weights = stream.x.whole(), stream.weights
    K = reduced_kernel(rows, weights, centres)
    squares, vectors = lapack.eigh(K)
    squares, vectors = squares[::-1], vectors[:, ::-1]
    # What eigh, and the rounding of K before it was centred, can make of a null direction.
    largest = weigh(weights, jnp.diagonal(stream.x.values)).max()
    entries = len(K) ** 0.5 * largest
    noise = jnp.maximum(4 * epsilon(K) * (squares[0] + entries) + eps * entries, -2 * squares[-1])
    values = jnp.sqrt(jnp.where(squares > noise, squares, 0))
    basis = plain_basis(vectors, values, vectors, jnp.asarray(100 * eps, K.dtype), None)
    right = dual_coefficients(basis, weights, centres)
    return back_to_rows(basis._replace(right=right), rows, weights, centres), None


@pytree
class KernelDesign(DualDesign):
    """`right` keeps its null directions: they are part of α, and derivatives in K read them."""

    def _coefficients_of(self, weighted_alpha: Array) -> Array:
        return self._over_penalty(weighted_alpha)

    def seen(self, coordinates: Array) -> Array:
        return graft(coordinates * self.basis.alive[None], coordinates)

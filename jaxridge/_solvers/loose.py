"""Derivatives of a dual basis whose diagonal Γ leaves some columns free, or nearly so.

Each direction pairs coefficients b with multipliers α such that Γ²b = XᵀWα. As the data move, α
stays and b follows. For a loose column that would divide by a γ² that is zero, or too small for
the rounding in XᵀWα, so there b stays and α follows.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._core.branching import fall_back
from jaxridge._linalg.arrays import weigh
from jaxridge._linalg.autodiff import derivative_only
from jaxridge._linalg.pencil import Pencil
from jaxridge._linalg.products import gram, matmul
from jaxridge._solvers.basis import Basis

# A series that falls by 4 a term has reached double precision after 2⁵ terms.
_SQUARINGS = 5


class Columns(NamedTuple):
    """The columns of a wide design with a diagonal Γ."""

    rows: Array
    weights: Array | None
    diagonal: Array
    basis: Basis

    def unseen(self) -> Array:
        """The share of each coefficient's axis that the rows miss, or 0 if it is free: `(p,)`."""
        diagonal, basis = lax.stop_gradient((self.diagonal, self.basis))
        values = jnp.where(basis.inverse_values > 0, 1 / basis.inverse_values, 0)
        seen = ((weigh(diagonal, basis.right) * values[None]) ** 2).sum(1)
        return jnp.where(diagonal == 0, 0, 1 - seen)

    def loose(self) -> Array:
        """At most k penalised columns pass this test, and together they miss under a quarter."""
        return self.unseen() < 1 / (4 * len(self.basis.alive))

    def reciprocals(self, without: Array) -> Array:
        """Γ⁻¹, with zeros in these columns."""
        return jnp.where(without, 0, 1 / jnp.where(without, 1, self.diagonal))

    def multipliers(self, target: Array) -> Array:
        """An α, `(n, c)`, for which XᵀWα equals `target` in the loose columns."""
        right, _, solve = self._system()
        return solve(matmul(right.T, target))

    def drift(self) -> Array:
        """Zero, `(n, k)`, with the derivatives of the basis's own multipliers."""

        def moving() -> Array:
            right, coupling, solve = self._system()
            pulled = coupling * lax.stop_gradient(self.basis.inverse_squares)[None]
            return solve(derivative_only(gram(weigh(self.diagonal, right)) - pulled))

        def still() -> Array:
            return jnp.zeros((len(self.rows), len(self.basis.alive)), self.rows.dtype)

        return derivative_only(fall_back(self.loose().any(), jax.checkpoint(moving), still))

    def _system(self) -> tuple[Array, Array, Callable[[Array], Array]]:
        """The loose rows of `right`, what XᵀW makes of `left` along them, and the way back."""
        left, right = lax.stop_gradient((self.basis.left, self.basis.right))
        assert left is not None
        right = jnp.where(self.loose()[:, None], right, 0)
        coupling = matmul(weigh(self.weights, matmul(self.rows, right)).T, left)
        undo = _inverse_on_range(lax.stop_gradient(coupling))
        ones = jnp.ones((1, len(undo), 1), undo.dtype)
        identity = Pencil(matmul(undo, coupling), jnp.zeros_like(undo), 0 * ones[:, :1], ones)
        return right, coupling, lambda B: matmul(left, identity.solve(matmul(undo, B))[0])


def _inverse_on_range(A: Array) -> Array:
    """Neumann's series, for an A whose eigenvalues are 0 or within a quarter of 1."""
    identity = jnp.eye(len(A), dtype=A.dtype)

    def double(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, power = state
        return total + matmul(power, total), matmul(power, power)

    rest = identity - A
    return lax.fori_loop(1, _SQUARINGS, double, (identity + rest, matmul(rest, rest)))[0]

"""What every factorisation finds: a basis in which the problem is diagonal for every λ.

With Xc the centred rows, W the weights, a = nλ and the SVD √W Xc Γ⁻¹ = √W U S Vᵀ,

    coef = right diag(h) UᵀW y,    fitted = U diag(h) UᵀW y,    h = 1 / (alive + a/S²),

where `right` is Γ⁻¹V/S. Null directions stay in the basis, since derivatives move into them.
Nothing here is differentiated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxridge._data.penalty import Penalty
from jaxridge._linalg.arrays import pad_to, weigh
from jaxridge._linalg.products import matmul
from jaxridge._linalg.svd import (
    by_gram_matrix,
    by_reflections,
    by_two_gram_matrices,
    column_norms,
    is_single,
)


class Basis(NamedTuple):
    right: Array  # (p, k)
    # (n, k): U where alive. A dual basis keeps its null directions here too.
    # None in a primal one that leaves it to be computed as Xc·right.
    left: Array | None
    # (n, k): WU in a dual basis, where rows of weight zero make it more than that product.
    weighted: Array | None
    alive: Array  # (k,): 1, or 0 for a null direction
    # (k,): 1/S, or 0 for an unpenalised direction. It fits the type where its square may not.
    inverse_values: Array
    rounding: Array  # how far UᵀWU may be from diagonal
    free_logdet: Array  # of the unpenalised directions' Gram matrix
    # How many of the k directions neither the data nor the penalty constrains.
    undetermined: Array

    @property
    def inverse_squares(self) -> Array:
        return jnp.minimum(self.inverse_values**2, jnp.finfo(self.inverse_values.dtype).max)


class Projection(NamedTuple):
    """The data in a basis."""

    y: Array  # (k, q): UᵀWy
    x: Array  # (k, p): UᵀWX
    rest: Array  # (q,): the weighted sum of squares of y − U UᵀWy


# What a route gives. Only a primal one projects the data as it goes.
Factored = tuple[Basis, Projection | None]
# (Z, Γ, the data's rounding) -> the basis of rows Z of equal weight, and whether to trust it.
Decompose = Callable[[Array, Penalty, float], tuple[Basis, Array]]


def _reciprocals(values: Array) -> tuple[Array, Array]:
    """Which singular values are alive, and 1/value. Null directions borrow the smallest one."""
    alive = values > 0
    smallest = jnp.where(alive.any(), jnp.where(alive, values, jnp.inf).min(), 1)
    return alive.astype(values.dtype), 1 / jnp.where(alive, values, smallest)


def plain_basis(
    left: Array | None, values: Array, right: Array, rounding: Array, diagonal: Array | None
) -> Basis:
    """From the parts of an `Svd` of the rows, with their columns divided by a diagonal Γ."""
    alive, reciprocal = _reciprocals(values)
    right = weigh(None if diagonal is None else 1 / diagonal, right * reciprocal[None])
    zero = jnp.zeros((), alive.dtype)
    return Basis(right, left, None, alive, reciprocal, rounding, zero, zero)


def gram_basis(Z: Array, penalty: Penalty, eps: float) -> tuple[Basis, Array]:
    """A `Decompose` through the smaller Gram matrix in float64, for a diagonal Γ."""
    diagonal, divides = penalty.divisor()
    decompose = by_gram_matrix if is_single(eps) else by_two_gram_matrices
    svd, trusted = decompose(Z if diagonal is None else Z / diagonal[None], eps)
    return plain_basis(*svd, diagonal), trusted & divides


def svd_basis(Z: Array, penalty: Penalty, eps: float) -> tuple[Basis, Array]:
    """A `Decompose` through QR and an SVD, which serves every problem."""
    gamma, trusted = penalty.gamma, jnp.asarray(True)
    if gamma is None or penalty.divides:
        svd = by_reflections(Z if gamma is None else Z / gamma[None], eps)
        return plain_basis(*svd, gamma), trusted
    # The standard form: Γ becomes the identity, but for the directions that it leaves free.
    strengths, axes, norms = jnp.abs(gamma), None, column_norms(Z)
    if gamma.ndim == 2:
        _, strengths, axes, _ = by_reflections(pad_to(gamma, Z.shape[1]), eps)
        Z, norms = matmul(Z, axes), column_norms(norms[:, None] * axes)
    unit = jnp.where(strengths == 0, 1, 1 / strengths)
    basis = _with_free_columns(Z * unit[None], strengths == 0, norms * unit, eps)
    right = weigh(unit, basis.right)
    return basis._replace(right=right if axes is None else matmul(axes, right)), trusted


def _with_free_columns(Z: Array, free: Array, norms: Array, eps: float) -> Basis:
    """Fit the `free` columns first, and put the plain penalty on what is left of the others."""
    fixed = by_reflections(jnp.where(free[None], Z, 0), eps, jnp.where(free, norms, 0))
    fixed_alive, fixed_reciprocal = _reciprocals(fixed.values)
    fixed_left = fixed.left * fixed_alive[None]
    penalised = jnp.where(free[None], 0, Z)
    rest = penalised - matmul(fixed_left, matmul(fixed_left.T, penalised))
    rest -= matmul(fixed_left, matmul(fixed_left.T, rest))
    # The free directions go back in above all others, so one SVD keeps the two kinds apart.
    top = 2 * column_norms(column_norms(penalised)[:, None])[0]
    top = jnp.where(top > 0, top, 1)
    rest += top * matmul(fixed_left, fixed.right.T)
    svd = by_reflections(rest, eps, jnp.where(free, 0, norms))
    alive, reciprocal = _reciprocals(svd.values)
    is_free = svd.values > 0.75 * top
    right = jnp.where(free[:, None] | is_free[None], 0, svd.right * reciprocal[None])
    missing = matmul(fixed_left.T, svd.left * alive[None] - matmul(penalised, right))
    right += matmul(jnp.where(free[:, None], fixed.right, 0), weigh(fixed_reciprocal, missing))
    return Basis(
        right,
        svd.left,
        None,
        alive,
        jnp.where(is_free, 0, reciprocal),
        2 * svd.rounding,
        -2 * (fixed_alive * jnp.log(fixed_reciprocal)).sum(),
        free.astype(Z.dtype).sum() - fixed_alive.sum(),
    )


def split_targets(left: Array, weighted: Array, y: Array) -> tuple[Array, Array]:
    """y as `left @ along + outside`."""
    along = matmul(weighted.T, y)
    outside = y - matmul(left, along)
    # For few targets a second projection costs next to nothing, and gains tiny residuals a digit.
    if y.shape[1] > 16:
        return along, outside
    missed = matmul(weighted.T, outside)
    return along + missed, outside - matmul(left, missed)

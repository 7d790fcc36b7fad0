"""Find a basis in which a ridge problem is diagonal for every λ. Nothing here is differentiated.

With Xc the centred rows, W the weights and a = nλ, the basis gives

    coef = right diag(r) readᵀ y,   fitted = write diag(r) readᵀ y,   r = 1 / (alive + a·stiffness)

For the plain penalty and an SVD √W Xc = U S Vᵀ, `right` is V/S, `write` is U/√W, `read` is √W U
and `stiffness` is 1/S². Null directions stay in the basis, since derivatives move into them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxridge._branching import fall_back
from jaxridge._linalg import matmul, pad_to, sqrt_or_none, weigh
from jaxridge._products import gram
from jaxridge._svd import by_reflections, column_norms, decompose, reflect


class Basis(NamedTuple):
    right: Array  # (p, k)
    # (n, k): `write` where alive. A dual basis keeps its null directions here too.
    # None in a primal one that leaves it to be computed as Xc·right.
    span: Array | None
    # (n, k) in a dual basis. In a primal one it is W·write and not stored.
    read: Array | None
    alive: Array  # (k,): 1, or 0 for a null direction
    # (k,): 0 for an unpenalised direction. It fits the type where its square may not.
    root_stiffness: Array
    rounding: Array  # how far readᵀ write may be from diagonal
    free_logdet: Array  # of the unpenalised directions' Gram matrix
    # How many of the k directions neither the data nor the penalty constrains.
    undetermined: Array
    # readᵀ write, in a basis that is diagonal for a single λ alone. Otherwise it is diag(alive).
    gram: Array | None = None

    @property
    def stiffness(self) -> Array:
        return jnp.minimum(self.root_stiffness**2, jnp.finfo(self.root_stiffness.dtype).max)


def penalty_gram(tikhonov: Array | None, like: Array) -> Array:
    """ΓᵀΓ, with the shape and type of `like`."""
    if tikhonov is None:
        return jnp.eye(len(like), dtype=like.dtype)
    return jnp.diag(tikhonov**2) if tikhonov.ndim == 1 else gram(tikhonov)


def apply_tikhonov(tikhonov: Array | None, coef: Array) -> Array:
    return (
        weigh(tikhonov, coef) if tikhonov is None or tikhonov.ndim == 1 else matmul(tikhonov, coef)
    )


def primal_basis(
    rows: Array, weights: Array | None, tikhonov: Array | None, all_penalised: bool
) -> Basis:
    """p directions that span the coefficients."""
    n, p = rows.shape
    Z = pad_to(weigh(sqrt_or_none(weights), rows), p)
    if all_penalised:
        basis = plain_basis(
            *by_reflections(Z if tikhonov is None else Z / tikhonov[None]), tikhonov
        )
    else:
        assert tikhonov is not None
        basis = _basis_with_free_directions(Z, tikhonov)
    assert basis.span is not None
    left = basis.span[:n] * basis.alive[None]
    return basis._replace(span=_unweighted(left, rows, basis.right, weights))


def dual_basis(
    rows: Array, weights: Array | None, diagonal: Array | None, all_penalised: bool, centres: bool
) -> Basis:
    """One direction for each row, less the constant one that centring removes."""
    root = jnp.ones(len(rows), rows.dtype) if weights is None else jnp.sqrt(weights)
    Z, constant = weigh(sqrt_or_none(weights), rows), root / jnp.sqrt((root**2).sum())
    if centres:
        Z = reflect(constant, Z)[1:]
    if diagonal is None or all_penalised:
        basis = plain_basis(*decompose(Z if diagonal is None else Z / diagonal[None]), diagonal)
    else:
        # What free columns leave undetermined lies outside a dual basis.
        basis = _basis_with_free_directions(Z, diagonal)
        basis = basis._replace(undetermined=0 * basis.undetermined)
    assert basis.span is not None
    left = reflect(constant, jnp.pad(basis.span, ((1, 0), (0, 0)))) if centres else basis.span
    right = basis.right * basis.alive[None]
    if weights is None:
        return basis._replace(right=right, span=left, read=left)
    # If absent rows are all that is null, clear the rounding that derivatives would divide by λ.
    absent, null = weights == 0, basis.alive == 0
    left = jnp.where((absent.sum() == null.sum()) & (absent[:, None] != null[None]), 0, left)
    # Rows of weight zero are predicted but not read, which shears the basis.
    scale = jnp.where(weights > 0, root, 1)
    shear = jnp.where((weights > 0)[:, None], 0, matmul(rows, right))
    read = weigh(scale, left - matmul(left, matmul(shear.T, left)))
    return basis._replace(right=right, span=weigh(1 / scale, left) + shear, read=read)


def _unweighted(left: Array, rows: Array, right: Array, weights: Array | None) -> Array:
    if weights is None:
        return left
    counted = (weights > 0)[:, None]
    return jnp.where(counted, weigh(weights**-0.5, left), matmul(rows, right))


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


def _basis_with_free_directions(Z: Array, tikhonov: Array) -> Basis:
    """Reduce any Γ to the plain penalty on what is left of Z once Γ's null space is fitted."""
    p = Z.shape[1]
    if tikhonov.ndim == 1:
        strengths, axes = jnp.abs(tikhonov), None
    else:
        _, strengths, axes, _ = decompose(pad_to(tikhonov, p))
    free = strengths == 0
    unit = jnp.where(free, 1, 1 / strengths)
    standard = (Z if axes is None else matmul(Z, axes)) * unit[None]

    def with_free() -> Basis:
        norms = column_norms(Z)
        norms = unit * (norms if axes is None else column_norms(norms[:, None] * axes))
        fixed = by_reflections(jnp.where(free[None], standard, 0), jnp.where(free, norms, 0))
        fixed_alive, fixed_reciprocal = _reciprocals(fixed.values)
        fixed_left = fixed.left * fixed_alive[None]
        penalised = jnp.where(free[None], 0, standard)
        rest = penalised - matmul(fixed_left, matmul(fixed_left.T, penalised))
        rest -= matmul(fixed_left, matmul(fixed_left.T, rest))
        # The free directions go back in above all others, so one SVD keeps the two kinds apart.
        top = 2 * column_norms(column_norms(penalised)[:, None])[0]
        top = jnp.where(top > 0, top, 1)
        svd = by_reflections(
            rest + top * matmul(fixed_left, fixed.right.T), jnp.where(free, 0, norms)
        )
        alive, reciprocal = _reciprocals(svd.values)
        is_free = svd.values > 0.75 * top
        right = jnp.where(free[:, None] | is_free[None], 0, svd.right * reciprocal[None])
        left = svd.left * alive[None]
        missing = matmul(fixed_left.T, left - matmul(penalised, right))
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

    def without_free() -> Basis:
        return plain_basis(*decompose(standard), None)

    basis = fall_back(free.any(), with_free, without_free)
    right = weigh(unit, basis.right)
    return basis._replace(right=right if axes is None else matmul(axes, right))

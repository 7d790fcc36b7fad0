"""Values of a grid with hundreds of columns and few λ, where a CPU finds the updates too dear.

One QR of a design stacked on its virtual samples at a reference λ₀ gives columns C with
XᵀX + λΓᵀΓ = Uᵀ(ρI + (1 − ρ)CᵀC)U, where ρ = λ/λ₀. U is triangular, so this holds for every
leading block, and the middle matrix has condition at most max(ρ, 1/ρ) however bad X is.

Let w be a column made orthonormal to those before it under the middle matrix, q = Cw, and
f = FU⁻¹w for the test rows F. Adding it changes the residual operator T, and the map FG from
targets to test predictions, by

    T −= q qᵀ,    FG += f qᵀ.

An eigendecomposition of T at the reference makes the columns so far diagonal for every λ. A block
of b more then needs only a b×b Cholesky factor per λ, and the rest is matrix products.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.types import PyTree
from jaxridge._data.root import Root
from jaxridge._linalg import lapack
from jaxridge._linalg.arrays import pad_to
from jaxridge._linalg.products import einsum, matmul, outer
from jaxridge._sweeps.kernels.block_plan import BlockPlan, Windows
from jaxridge._sweeps.kernels.spectrum import Sums
from jaxridge._sweeps.kernels.triangle import Triangle

# By the size of the type: how far a pivot may fall, or the variance after its peak, and how much
# longer than the reference's root the columns may be if some direction is null.
_CANCELLATION = {4: 500, 8: 1e7}


class _Step(NamedTuple):
    """The columns so far and a block of further ones, in a basis that makes T diagonal."""

    shrinkage: Array  # (m,): T at the reference
    y: Array  # (q, m)
    C: Array  # (b, m)
    fitted: Array  # (r, m): FG at the reference
    F: Array  # (r, b)
    targets: Array  # (r, q)


def _row_sums(x: Array) -> Array:
    """XLA's CPU reductions are several times slower than a product."""
    return matmul(x, jnp.ones(x.shape[-1], x.dtype))


def _times(x: Array, matrix: Array) -> Array:
    """Over the last axis, as one product. `einsum` may choose to transpose the large operand."""
    return matmul(x.reshape(-1, x.shape[-1]), matrix).reshape(*x.shape[:-1], -1)


def _absorb(root: Array, block: Array, penalty: Array) -> tuple[Array, Array, Array]:
    """Add a block of columns at the reference, where T = root rootᵀ: its U, its C and the new root.

    This is the QR of [rootᵀ block, rootᵀ; penalty, 0] on its first columns only. Below its
    diagonal, U holds leftovers.
    """
    m, width = block.shape
    stacked = jnp.concatenate([matmul(block.T, root).T, jnp.diag(penalty)])
    packed, scales = lapack.qr_reflectors(stacked)
    above, diagonal = np.tri(*packed.shape) == 0, np.eye(*packed.shape, dtype=root.dtype)
    Vt = jnp.where(scales[:, None] == 0, 0, jnp.where(above, packed, diagonal))
    # The product of the reflections is I − V S⁻¹ Vᵀ.
    pivots = diagonal[:, :width] / jnp.where(scales == 0, 1, scales)[None]
    S = jnp.where(above[:, :width], outer(Vt), pivots)
    pushed = lapack.divide_upper(S, matmul(root, Vt[:, :m].T))
    rotated = pad_to(root, m, m + width) - matmul(pushed, Vt)
    return packed.T[:width], rotated[:, :width], rotated[:, width:]


def _diagonalise(size: int, rows: int, root: Array, columns: Array) -> tuple[Array, Array]:
    """The eigenpairs of T on its first `rows`. From `columns` on it is the identity."""
    # Those rows are set aside, or their size would cost the small eigenvalues their digits.
    touched = jnp.arange(size, dtype=columns.dtype) < columns
    T = outer(jnp.where(touched[:, None], root[:size], 0))
    aside = 2 * jnp.trace(T) + jnp.finfo(T.dtype).tiny ** 0.5
    values, vectors = lapack.eigh(T - jnp.diag(jnp.where(touched, 0, aside)))
    values = jnp.where(values < -aside / 2, 1, jnp.clip(values, 0, 1))
    rest = np.diag(np.arange(rows) >= size).astype(T.dtype)
    return jnp.pad(values, (0, rows - size), constant_values=1), pad_to(vectors, rows, rows) + rest


def _orthonormal_combinations(middle: Array) -> Array:
    """Rows W `(L, b, b)`, lower triangular, with W M Wᵀ = I for each M in `(b, b, L)`.

    Gauss–Jordan sweeps: row k holds −w in the columns before k, and then the pivot.
    """
    b = len(middle)
    identity = np.eye(b, dtype=middle.dtype)

    def sweep(state: PyTree, k: Array) -> tuple[PyTree, Array]:
        # Updating with the previous row keeps XLA's loop over λ vectorised.
        swept = state[0] - state[1][:, None] * state[2][None]
        row, unit = swept[k], jnp.asarray(identity)[k][:, None]
        return (swept, (row - unit) / swept[k, k][None], row - unit), row

    nothing = jnp.zeros_like(middle[0])
    rows = lax.scan(sweep, (middle, nothing, nothing), jnp.arange(b, dtype=np.uint32))[1]
    rows = rows.transpose(2, 0, 1)
    pivots = jnp.diagonal(rows, axis1=1, axis2=2)[..., None]
    return (identity[None] - np.tri(b, k=-1, dtype=middle.dtype)[None] * rows) * lax.rsqrt(pivots)


def _evaluate(step: _Step, rho: Array, groups: list[slice]) -> Sums:
    """After each column of the block, if any, for unit noise in the rows that it reaches."""
    _, y, C, fitted, F, targets = step
    b, shrunk = len(C), rho[:, None] * step.shrinkage[None]
    gain = 1 / (1 - step.shrinkage[None] + shrunk)
    shrinkage, passing, tau = shrunk * gain, rho[:, None] * gain, (1 - rho)[:, None]
    residuals = (shrinkage[:, None] * y[None])[:, :, None]
    misses = (targets.T[None] - _times(gain[:, None] * y[None], fitted.T))[:, :, None]
    energy = _row_sums(shrinkage**2)[None]
    variances = [matmul(gain**2, _row_sums(fitted[rows].T ** 2))[None] for rows in groups]

    def sums(residuals: Array, energy: Array, misses: Array, variances: list[Array]) -> Sums:
        parts = [residuals, *(misses[..., rows] for rows in groups)]
        train, *biases = (_row_sums(x**2).transpose(2, 0, 1) for x in parts)
        return Sums(train, energy[..., None], biases, [x[..., None] for x in variances])

    if b == 0:
        return sums(residuals, energy, misses, variances)
    middle = einsum("ijm,lm->ijl", C[:, None] * C[None], tau * passing)
    W = _orthonormal_combinations(middle + np.eye(b, dtype=rho.dtype)[..., None] * rho[None, None])
    z = _times(W, C)
    q, f = passing[:, None] * z, _times(W, F.T) - _times((tau * gain)[:, None] * z, fitted.T)
    # Column k meets each earlier one twice and itself once.
    so_far = np.tri(b, dtype=rho.dtype)
    meetings = (so_far + np.tri(b, k=-1, dtype=rho.dtype))[None] * matmul(q, q.mT)

    def noise(start: Array, vectors: Array, with_checkpoint: Array) -> Array:
        changes = _row_sums(meetings * matmul(vectors, vectors.mT))
        changes += 2 * _row_sums(with_checkpoint * q)
        return start + matmul(so_far, changes.T)

    moved = so_far[None, None] * einsum("lkm,qm->lqk", q, y)[:, :, None]
    return sums(
        residuals - einsum("lqsk,lkm->lqsm", moved, q),
        noise(energy, q, -shrinkage[:, None] * q),
        misses - einsum("lqsk,lkr->lqsr", moved, f),
        [
            noise(start, f[..., rows], gain[:, None] * _times(f[..., rows], fitted[rows]))
            for start, rows in zip(variances, groups, strict=True)
        ],
    )


def _at_reference(
    triangle: Triangle, test: Root, penalty: Array, rho: Array, blocks: BlockPlan
) -> tuple[Sums, Array]:
    (m, P), starts, limit = triangle.X.shape, np.array(blocks.starts), _CANCELLATION[rho.itemsize]
    points = len(test.x) - P
    groups = [slice(None)] if points == 1 else [slice(1, None), slice(1)]
    padded = [pad_to(x.T, P + blocks.width) for x in (triangle.X, test.x, penalty)]

    def cropped(
        size: int, reach: int, root: Array, C: Array, tested: PyTree, first: Array
    ) -> PyTree:
        """`_evaluate` on the rows that `reach` columns touch, of which `size` are decomposed."""
        rows, r = min(reach, m), points + reach
        shrinkage, vectors = _diagonalise(size, rows, root, first)
        fitted, F, targets = tested[0][:r, :rows], tested[1][:r], test.y[:r]
        if blocks.test_rows(reach) < reach:
            joined = jnp.concatenate([fitted, F, targets], 1)
            joined = jnp.concatenate([joined[:points], lapack.qr_triangle(joined[points:])])
            fitted, F, targets = jnp.split(joined, [rows, rows + blocks.width], 1)
        y, C, fitted = (matmul(x, vectors) for x in (triangle.y[:rows].T, C[:rows].T, fitted))
        sums = _evaluate(_Step(shrinkage, y, C, fitted, F, targets), rho, groups)
        outside = (triangle.y[rows:] ** 2).sum(0) + triangle.outside
        untested = (test.y[r:] ** 2).sum(0) + test.rest
        has_null = (shrinkage > 0.99).sum(dtype=first.dtype) + jnp.minimum(first, rows) > rows
        return has_null, sums._replace(
            train=sums.train + outside[None, None],
            noise=sums.noise + (triangle.dimensions - rows),
            biases=[sums.biases[0] + untested[None, None], *sums.biases[1:]],
        )

    def advance(carry: tuple[Array, Array], step: tuple[PyTree, ...]) -> tuple[PyTree, PyTree]:
        (root, fitted), (first, real, shape) = carry, step
        X, F, penalty = (lax.dynamic_slice_in_dim(x, first, blocks.width).T for x in padded)
        X, F = jnp.where(real[None], X, 0), jnp.where(real[None], F, 0)
        U, C, new_root = _absorb(root, X, jnp.where(real, penalty, 1))
        F = lapack.divide_upper(U, F - matmul(fitted, X))
        new_fitted = fitted + matmul(F, C.T)
        operands = root, C, (fitted, F), first
        if not blocks.borders:
            operands = (
                new_root,
                C[:, :0],
                (new_fitted, F[:, :0]),
                first + real.sum(dtype=first.dtype),
            )
        branches = [partial(cropped, *blocks.padded_size(last)) for last in blocks.shapes]
        if shapes.max() == len(branches):
            skipped = jax.eval_shape(branches[0], *operands)
            branches.append(partial(lambda *_: jax.tree.map(jnp.zeros_like, skipped)))
        has_null, sums = lax.switch(shape, branches, *operands)
        squares = (X**2).sum(0) / limit**2
        sound = (jnp.diagonal(U) ** 2 > squares).all() & ~(
            has_null & ((squares > penalty**2) & (penalty != 0)).any()
        )
        return (new_root, new_fitted), (sums, sound)

    initial = jnp.eye(m, dtype=rho.dtype), jnp.zeros((len(test.x), m), rho.dtype)
    real = np.arange(blocks.width)[None] < np.diff([*starts, P])[:, None]
    shapes = blocks.shape_of_each_block().astype(np.int32)
    sums, sound = lax.scan(advance, initial, (starts.astype(np.uint32), real, shapes))[1]
    # The variance is a running sum within each block.
    peaked = [(x > limit * x[:, -1:]).any() for x in sums.variances]
    picks = blocks.block_of_each_p()
    if blocks.borders:
        picks = np.flatnonzero(real)[np.array(blocks.plan.ps) - 1]
    sums = jax.tree.map(lambda x: lax.collapse(x, 0, 2)[picks], sums)
    return sums, ~sound.all() | jnp.stack(peaked).any()


def by_blocks(
    triangle: Triangle,
    test: Root,
    diagonal: Array | None,
    intercept: str,
    blocks: BlockPlan,
    windows: Windows,
) -> tuple[Sums, Array]:
    """Sums for each p and λ, and whether rounding may have spoilt them."""
    gamma = jnp.ones_like(triangle.X[0]) if diagonal is None else diagonal

    def one(window: tuple[Array, Array]) -> tuple[Sums, Array]:
        return _at_reference(triangle, test, jnp.sqrt(window[0]) * gamma, window[1], blocks)

    sums, doubtful = lax.map(one, (windows.references, windows.ratios))
    sums = jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 1, 3)[:, windows.places], sums)
    # The first test row's prediction may include the training mean, and the origin's does.
    n, means = triangle.dimensions + int(intercept != "none"), [int(intercept == "fit"), 1]
    variances = [(jnp.maximum(x, 0) + means[i]) / n for i, x in enumerate(sums.variances)]
    sums = sums._replace(noise=jnp.maximum(sums.noise, 0) / n, variances=variances)
    return sums, doubtful.any() | ~jnp.isfinite(sum(x.sum() for x in jax.tree.leaves(sums)))

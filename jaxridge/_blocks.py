"""The grid kernel for many columns: add them in blocks, each from a spectral checkpoint.

An eigendecomposition of T at the anchor (see `_anchors`) makes the columns so far diagonal for
every λ. A block of b more columns then needs only a b×b Cholesky factor per λ; the rest is
matrix products. Only the n×n side is ever decomposed, so wide designs cost no more.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge import _solvers
from jaxridge._anchors import Nested, Totals, lost_pivot, lost_to_peak
from jaxridge._linalg import einsum, matmul, pad_to
from jaxridge._plan import Plan
from jaxridge._products import gram, outer
from jaxridge._svd import by_reflections, column_norms


class Checkpoint(NamedTuple):
    """The columns so far, in the basis `vectors` of the rows, which makes T diagonal."""

    vectors: Array  # (m, m)
    fitted: Array  # (r, m): FG = fitted diag(gain)
    gain: Array  # (L, m)
    leak: Array  # (L, m): T


class _Block(NamedTuple):
    C: Array  # (m, b)
    F: Array  # (r, b)


def _row_sums(x: Array) -> Array:
    """XLA's CPU reductions are several times slower than a product."""
    return matmul(x, jnp.ones(x.shape[-1], x.dtype))


def _times(x: Array, matrix: Array) -> Array:
    """Over the last axis, as one product. `einsum` may choose to transpose the large operand."""
    return matmul(x.reshape(-1, x.shape[-1]), matrix).reshape(*x.shape[:-1], -1)


def _fewer_test_rows(nested: Nested, fitted: Array, block: _Block) -> tuple[Nested, Array, _Block]:
    """Rotate the test rows into as many as the checkpoint, the block and the targets span."""
    points, joined = nested.points, jnp.concatenate([fitted, block.F, nested.t], 1)
    joined = jnp.concatenate([joined[:points], _solvers.qr_triangle(joined[points:])])
    fitted, F, t = jnp.split(joined, np.cumsum([fitted.shape[1], block.F.shape[1]]), 1)
    return nested._replace(t=t), fitted, block._replace(F=F)


def _absorb(root: Array, block: Array, penalty: Array) -> tuple[Array, Array, Array]:
    """Add a block of columns at the anchor, where T = root rootᵀ: its U, its C and the new root.

    This is the QR of [rootᵀ block, rootᵀ; penalty, 0] on its first columns only. Below its
    diagonal, U holds leftovers.
    """
    m, width = block.shape
    packed, scales = _solvers.qr_reflectors(
        jnp.concatenate([matmul(block.T, root).T, jnp.diag(penalty)])
    )
    above, diagonal = np.tri(*packed.shape) == 0, np.eye(*packed.shape, dtype=root.dtype)
    Vt = jnp.where(scales[:, None] == 0, 0, jnp.where(above, packed, diagonal))
    # The product of the reflections is I − V S⁻¹ Vᵀ.
    S = jnp.where(
        above[:, :width], outer(Vt), diagonal[:, :width] / jnp.where(scales == 0, 1, scales)[None]
    )
    pushed = _solvers.divide_upper(S, matmul(root, Vt[:, :m].T))
    rotated = pad_to(root, m, m + width) - matmul(pushed, Vt)
    return packed.T[:width], rotated[:, :width], rotated[:, width:]


def _diagonalise(size: int, rows: int, root: Array, columns: Array) -> tuple[Array, Array]:
    """The eigenpairs of T on its first `rows`. From `columns` on it is the identity."""
    # Those rows are set aside, or their size would cost the small eigenvalues their digits.
    touched = jnp.arange(size, dtype=columns.dtype) < columns
    T = outer(jnp.where(touched[:, None], root[:size], 0))
    aside = 2 * jnp.trace(T) + jnp.finfo(T.dtype).tiny ** 0.5
    values, vectors = _solvers.eigh(T - jnp.diag(jnp.where(touched, 0, aside)))
    values = jnp.where(values < -aside / 2, 1, jnp.clip(values, 0, 1))
    rest = np.diag(np.arange(rows) >= size).astype(T.dtype)
    return jnp.pad(values, (0, rows - size), constant_values=1), pad_to(vectors, rows, rows) + rest


def _orthonormal_combinations(middle: Array) -> Array:
    """Rows W `(L, b, b)`, lower triangular, with W M Wᵀ = I for each M in `(b, b, L)`.

    Gauss–Jordan sweeps: row k holds −w in the columns before k, and then the pivot.
    """
    b = len(middle)
    identity = np.eye(b, dtype=middle.dtype)

    def sweep(
        state: tuple[Array, Array, Array], k: Array
    ) -> tuple[tuple[Array, Array, Array], Array]:
        # Updating with the previous row keeps XLA's loop over λ vectorised.
        swept = state[0] - state[1][:, None] * state[2][None]
        row, unit = swept[k], jnp.asarray(identity)[k][:, None]
        return (swept, (row - unit) / swept[k, k][None], row - unit), row

    nothing = jnp.zeros_like(middle[0])
    rows = lax.scan(sweep, (middle, nothing, nothing), jnp.arange(b, dtype=np.uint32))[1]
    rows = rows.transpose(2, 0, 1)
    pivots = jnp.diagonal(rows, axis1=1, axis2=2)[..., None]
    return (identity[None] - np.tri(b, k=-1, dtype=middle.dtype)[None] * rows) * lax.rsqrt(pivots)


def evaluate(
    nested: Nested, before: Checkpoint, rho: Array | None = None, block: _Block | None = None
) -> Totals:
    """Totals at a checkpoint, and after each column of the `block` that follows it."""
    vectors, fitted, gain, leak = before
    y, groups, targets = matmul(nested.y.T, vectors), nested.groups(), nested.targets
    noise = None if nested.noise is None else matmul(vectors.T, matmul(nested.noise, vectors))
    residuals = (leak[:, None] * y[None])[:, :, None]
    misses = (nested.t.T[None] - _times(gain[:, None] * y[None], fitted.T))[:, :, None]
    if noise is None:
        energy = _row_sums(leak**2)[:, None]
        variances = [matmul(gain**2, _row_sums(fitted[rows].T ** 2))[:, None] for rows in groups]
    else:
        energy = matmul(leak**2, jnp.diagonal(noise))[:, None]
        variances = [
            _row_sums(matmul(gain, gram(fitted[rows]) * noise) * gain)[:, None] for rows in groups
        ]

    if block is not None and rho is not None:
        C, b = matmul(block.C.T, vectors), block.C.shape[1]
        passing, tau = rho[:, None] * gain, (1 - rho)[:, None]
        middle = einsum("ijm,lm->ijl", C[:, None] * C[None], tau * passing)
        W = _orthonormal_combinations(
            middle + np.eye(b, dtype=rho.dtype)[..., None] * rho[None, None]
        )
        z = _times(W, C)
        q = passing[:, None] * z
        f = _times(W, block.F.T) - _times((tau * gain)[:, None] * z, fitted.T)
        noisy_q = q if noise is None else _times(q, noise)
        # Column k meets each earlier one twice and itself once.
        meetings = (np.tri(b) + np.tri(b, k=-1)).astype(rho.dtype)[None] * matmul(noisy_q, q.mT)
        so_far = np.tri(b + 1, b, k=-1, dtype=rho.dtype)

        def accumulate(start: Array, vectors: Array, with_checkpoint: Array) -> Array:
            within = _row_sums(meetings * matmul(vectors, vectors.mT))
            changes = within + 2 * _row_sums(with_checkpoint * noisy_q)
            return start + matmul(changes, so_far.T)

        energy = accumulate(energy, q, -leak[:, None] * q)
        variances = [
            accumulate(start, f[..., rows], gain[:, None] * _times(f[..., rows], fitted[rows]))
            for start, rows in zip(variances, groups, strict=True)
        ]
        moved = so_far[None, None] * einsum("lkm,qm->lqk", q, y)[:, :, None]
        residuals -= einsum("lqsk,lkm->lqsm", moved, q)
        misses -= einsum("lqsk,lkr->lqsr", moved, f)

    bias = jnp.stack([_row_sums(misses[:, :targets, :, rows] ** 2).T for rows in groups], 1)
    variance = jnp.stack([x.T for x in variances], 1)
    return Totals(
        _row_sums(residuals[:, :targets] ** 2).T,
        energy.T,
        bias,
        variance,
        misses[:, targets:, :, 0].T,
    )


def by_blocks(nested: Nested, plan: Plan, anchor: Array, rho: Array) -> tuple[Totals, Array]:
    """Totals for each p of the plan."""
    m, starts = len(nested.X), np.array(plan.starts)
    shapes, shape_of_block = plan.shapes, plan.shape_of_each_block()
    padded = [
        pad_to(x.T, plan.columns + plan.width)
        for x in (nested.X, nested.F, jnp.sqrt(anchor) * nested.gamma)
    ]

    @partial(jax.jit, static_argnums=(0, 1))
    def cropped(
        size: int, reach: int, root: Array, fitted: Array, block: _Block, first: Array
    ) -> Totals:
        """`evaluate` on the rows that `reach` columns touch, of which `size` are decomposed."""
        part, residual, bias = nested.leading(reach)
        rows, test_rows = len(part.y), len(part.t)
        anchor_leak, vectors = _diagonalise(size, rows, root, first)
        leaked = rho[:, None] * anchor_leak[None]
        gain = 1 / (1 - anchor_leak[None] + leaked)
        fitted, block = fitted[:test_rows, :rows], _Block(block.C[:rows], block.F[:test_rows])
        if plan.test_rows(reach) < reach:
            part, fitted, block = _fewer_test_rows(part, fitted, block)
        before = Checkpoint(vectors, matmul(fitted, vectors), gain, leaked * gain)
        found = evaluate(part, before, rho, block if plan.borders else None)
        return found._replace(
            residual=found.residual + residual[None, :, None],
            energy=found.energy + nested.noise_diagonal()[rows:].sum(),
            bias=found.bias + bias[None, ..., None],
        )

    def advance(
        carry: tuple[Array, Array], step: tuple[Any, ...]
    ) -> tuple[tuple[Array, Array], tuple[Totals, Array]]:
        (root, fitted), (first, real, shape) = carry, step
        X, F, penalty = (lax.dynamic_slice_in_dim(x, first, plan.width).T for x in padded)
        X, F = jnp.where(real[None], X, 0), jnp.where(real[None], F, 0)
        U, C, new_root = _absorb(root, X, jnp.where(real, penalty, 1))
        block = _Block(C, _solvers.divide_upper(U, F - matmul(fitted, X)))
        branches = [partial(cropped, *plan.padded_size(last)) for last in shapes]
        operands = root, fitted, block, first
        if shape_of_block.max() == len(shapes):
            skipped = jax.eval_shape(branches[0], *operands)
            branches.append(partial(lambda *_: jax.tree.map(jnp.zeros_like, skipped)))
        found = lax.switch(shape, branches, *operands)
        return (new_root, fitted + matmul(block.F, C.T)), (found, lost_pivot(U, X))

    initial = jnp.eye(m, dtype=rho.dtype), jnp.zeros((len(nested.F), m), rho.dtype)
    real = np.arange(plan.width)[None] < np.diff([*starts, plan.columns])[:, None]
    found, spoilt = lax.scan(advance, initial, (starts.astype(np.uint32), real, shape_of_block))[1]
    blocks = plan.block_of_each_p()
    picks = blocks * found.energy.shape[1] + np.array(plan.ps) - starts[blocks]
    chosen = jax.tree.map(lambda x: lax.collapse(x, 0, 2)[picks], found)
    return chosen, spoilt.any() | lost_to_peak(found.variance.swapaxes(0, 1))


def by_svd(nested: Nested, ps: tuple[int, ...], a: Array) -> Totals:
    """A checkpoint at every p, each from its own SVD: slow, but right down to λ = 0."""
    X, F = nested.X / nested.gamma[None], nested.F / nested.gamma[None]
    norms = column_norms(X)

    def one(p: Array) -> Totals:
        kept = jnp.arange(len(norms), dtype=p.dtype) < p
        left, values, right, _ = by_reflections(
            jnp.where(kept[None], X, 0), jnp.where(kept, norms, 0)
        )
        alive, total = (values > 0)[None], values[None] ** 2 + a[:, None]
        gain = jnp.where(alive, values[None] / total, 0)
        leak = jnp.where(alive, a[:, None] / total, 1)
        fitted = matmul(F, jnp.where(kept[:, None], right, 0))
        return evaluate(nested, Checkpoint(left, fitted, gain, leak))

    return jax.tree.map(lambda x: x[:, 0], lax.map(one, np.array(ps, np.int32)))

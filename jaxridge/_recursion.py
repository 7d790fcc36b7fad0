"""The grid kernel for few columns: add them one at a time to an inverse, for all λ at once.

If R inverts the leading block of the middle matrix (see `_anchors`), the next column gives
w = eₖ − R m and a pivot δ, and R += w wᵀ/δ. λ is the last axis of every array, so each
operation is a long vector or a matrix product, and the loop has no solver call.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge import _solvers
from jaxridge._anchors import Nested, Totals, lost_pivot, lost_to_peak
from jaxridge._linalg import einsum, matmul, pad_to


class _State(NamedTuple):
    inverse: Array  # (b, b, L): R, short of the last column's term
    last: Array  # (b, L): that column's w
    scaled_last: Array  # (b, L): w/δ
    residuals: Array  # (m, q, L)
    misses: Array  # (r, q, L): the test targets less FG y


def _dot(x: Array, y: Array) -> Array:
    """Over the first axis. XLA's CPU reductions are several times slower than this."""
    terms = [a * b for a, b in zip(jnp.unstack(x), jnp.unstack(y), strict=True)]
    return sum(terms[1:], terms[0])


def _add_columns(state: _State, first: int, nested: Nested, rho: Array) -> tuple[_State, Array]:
    """Each step reports rows of length L: the changes in energy and variance, then the rest."""
    C, y, F, _, _, noise = nested
    (m, b), tau, targets = C.shape, (1 - rho)[None], nested.targets
    couplings, shared = matmul(C.T, C), jnp.concatenate([C, F, matmul(y.T, C)])

    def step(state: _State, column: tuple[Array, Any]) -> tuple[_State, Array]:
        coupling, unit = column
        # Updating with the previous column keeps XLA from recomputing w for every entry of R.
        R = state.inverse + state.scaled_last[:, None] * state.last[None]
        pulled = matmul(coupling, R.reshape(b, -1)).reshape(b, -1)
        w = unit[:, None] - tau * pulled
        q, f, along = jnp.split(matmul(shared, w), [m, m + len(F)])
        share = 1 / (rho + tau[0] * _dot(coupling[:, None], w))
        # Cᵀq on the earlier columns is ρ·pulled, since w is orthogonal to them.
        overlap = rho[None] * pulled
        noisy_q = q if noise is None else matmul(noise, q)
        v = _dot(R, (overlap if noise is None else matmul(C.T, noisy_q))[:, None])
        size, energy = _dot(q, q), _dot(q, noisy_q)
        lost = share * (2 * (energy - _dot(overlap, v)) - share * size * energy)
        grown = 2 * matmul(F, v) + (share * energy)[None] * f
        moved = (share[None] * along)[None]
        residuals, misses = state.residuals - q[:, None] * moved, state.misses - f[:, None] * moved
        report = [
            -lost[None],
            *((share * _dot(f[rows], grown[rows]))[None] for rows in nested.groups()),
            _dot(residuals, residuals)[:targets],
            *(_dot(misses[rows], misses[rows])[:targets] for rows in nested.groups()),
            misses[0, targets:],
        ]
        return _State(R, w, share[None] * w, residuals, misses), jnp.concatenate(report)

    return lax.scan(step, state, (couplings[first:], np.eye(b, dtype=C.dtype)[first:]))


def by_recursion(
    nested: Nested, stages: tuple[int, ...], anchor: Array, rho: Array
) -> tuple[Totals, Array]:
    """Totals for every p. Arrays grow through `stages`, as early columns reach only early rows."""
    X, points, targets, lanes = nested.X, nested.points, nested.targets, len(rho)
    Q, U = _solvers.qr(jnp.concatenate([X, jnp.diag(jnp.sqrt(anchor) * nested.gamma)]))
    nested = nested._replace(X=Q[: len(X)], F=_solvers.divide_upper(U, nested.F))

    def extend(old: Array, targets: Array) -> Array:
        new = targets[len(old) :, :, None]
        return jnp.concatenate([old, jnp.broadcast_to(new, (*new.shape[:2], lanes))])

    shapes = (0, 0), (0,), (0,), (0, nested.y.shape[1]), (0, nested.y.shape[1])
    state, reports = _State(*(jnp.zeros((*shape, lanes), rho.dtype) for shape in shapes)), []
    for first, size in zip((0, *stages), stages, strict=False):
        part, residual, bias = nested.leading(size)
        state = _State(
            pad_to(state.inverse, size, size),
            pad_to(state.last, size),
            pad_to(state.scaled_last, size),
            extend(state.residuals, part.y),
            extend(state.misses, part.t),
        )
        state, report = _add_columns(state, first, part, rho)
        unreached = jnp.pad(jnp.concatenate([residual, bias.ravel()]), (1 + points, 0))
        reports.append(report + pad_to(unreached, report.shape[1])[None, :, None])
    changes, residual, bias, with_mean = jnp.split(
        jnp.concatenate(reports), np.cumsum([1 + points, targets, points * targets]), axis=1
    )
    sums = einsum("kj,jgl->kgl", np.tri(len(changes), dtype=rho.dtype), changes)
    energy, variance = sums[:, 0] + nested.noise_diagonal().sum(), sums[:, 1:]
    found = Totals(residual, energy, bias.reshape(-1, points, targets, lanes), variance, with_mean)
    return found, lost_pivot(U, X) | lost_to_peak(variance)

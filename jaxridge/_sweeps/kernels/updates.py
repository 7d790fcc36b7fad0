"""The SVD of a triangle's first p columns for every p, by one rank-one update a column.

If XXᵀ = U diag(d) Uᵀ, a further column x makes it U (diag(d) + zzᵀ) Uᵀ with z = Uᵀx. All that is
held in the basis U then turns by the eigenvectors of the middle matrix. That is the same on both
sides of p = n. Nothing here is differentiated.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.branching import set_row, tied_to
from jaxridge._core.types import PyTree
from jaxridge._linalg.arrays import epsilon, pad_to
from jaxridge._linalg.folding import fold, foldable, stored
from jaxridge._linalg.products import matmul
from jaxridge._linalg.secular import add_outer_product
from jaxridge._linalg.svd import column_norms
from jaxridge._sweeps.kernels.triangle import Factors, Triangle

# The longest column is given this length, which leaves room for the squares of tiny gaps.
_LENGTH = 2.0**45
# Unpenalised columns this far from dependent are told apart from the penalised ones.
_FREE_CONDITION = 30
# A direction is null below this many roundings, and this many more times √p.
_ROUNDINGS, _ROUNDINGS_GROWTH = 3, 0.5


class _State(NamedTuple):
    squares: Array  # (m,): d, descending
    # (m,): d times the squared length of the columns that make up each direction, over _LENGTH².
    # A direction is null if those cancel to rounding.
    sources: Array
    inverse: Array  # (m,): _LENGTH/√d, or 0 for a null direction
    # In the basis U: test points, a slot for each column, y, and perhaps the identity. Slot j holds
    # column j until it is added, and from then on row j of F Xᵀ, which was zero before.
    rows: Array
    converged: Array


class _Columns(NamedTuple):
    """Divided by Γ and by `unit`, so that the longest has length 1."""

    X: Array
    F: Array
    lengths: Array  # a zero column counts as the shortest
    unit: Array
    # How many of the first p are unpenalised, and the length that marks their directions.
    free: tuple[Array, Array] | None


def _standardise(X: Array, F: Array, diagonal: Array | None) -> _Columns:
    norms, free = column_norms(X), None
    if diagonal is not None:
        # An unpenalised column is the limit of a long one, to the square of their ratio.
        is_free = diagonal == 0
        others = column_norms(jnp.where(is_free, 0, norms / diagonal)[:, None])[0]
        long = jnp.where(others > 0, others, 1) * 10 * epsilon(X) ** -0.5
        gamma = jnp.where(is_free, jnp.where(norms > 0, norms / long, 1), jnp.abs(diagonal))
        X, F, norms = X / gamma[None], F / gamma[None], norms / gamma
    unit = jnp.where(norms.max() > 0, norms.max(), 1)
    if diagonal is not None:
        free = jnp.cumsum(is_free, dtype=jnp.int32), long / unit / _FREE_CONDITION
    lengths = jnp.where(norms > 0, norms, jnp.where(norms > 0, norms, unit).min()) / unit
    return _Columns(X / unit, F / unit, lengths, unit, free)


class _Walk(NamedTuple):
    """What stays the same from column to column."""

    triangle: Triangle
    columns: _Columns
    test_columns: Array  # (P, slots)
    points: int
    with_left: bool

    @property
    def slots(self) -> np.ndarray:
        """The column that each of the state's rows stands for."""
        return np.arange(self.test_columns.shape[1], dtype=np.int32) - self.points

    def add_column(self, j: Array, state: _State) -> _State:
        def at(x: PyTree, place: Array = j) -> Array:
            return lax.dynamic_index_in_dim(x, place, 0, False, allow_negative_indices=False)

        (rank, P), m, dtype = self.triangle.X.shape, len(state.squares), state.squares.dtype
        rounding, shortest = epsilon(state.squares) * _LENGTH, self.columns.lengths.min()
        live = jnp.arange(m, dtype=np.int32) < jnp.minimum(j + 1, rank)
        z, length = at(state.rows, self.points + j), at(self.columns.lengths)
        # What a dependent column leaves in the null directions is rounding, which could swamp a
        # short column. No z may be zero, but within a rounding of its column it is free.
        null = state.inverse == 0
        cleared = null & ((jnp.where(null, z, 0) ** 2).sum() < (4 * rounding * length) ** 2)
        least = rounding / 8 * jnp.where(cleared, shortest, length)
        z = jnp.where(live, jnp.where((jnp.abs(z) < least) | cleared, least, z), 0)
        values, vectors, along, converged = add_outer_product(state.squares, z)

        norms, sources = fold([vectors**2, vectors**2 * state.sources[:, None]])
        scale = lax.rsqrt(norms)
        turned = jnp.where((self.slots == j)[:, None], 0, matmul(state.rows, vectors))
        # Null directions stay apart from each other and from zero.
        floor = (rounding / 8 * shortest) ** 2 * np.linspace(2, 1, m, False, dtype=dtype)
        squares = jnp.where(live, jnp.maximum(values, floor), 0)
        sources = sources * scale**2 + (along * scale * length) ** 2
        made_of = jnp.maximum(sources / jnp.maximum(squares, 1e-30), shortest**2)
        noise = (rounding * (_ROUNDINGS + _ROUNDINGS_GROWTH * np.sqrt(np.arange(1, P + 1)))) ** 2
        alive = squares > at(noise.astype(dtype)) * made_of
        return _State(
            squares,
            sources,
            _LENGTH * lax.rsqrt(jnp.where(alive, squares, np.inf)),
            (turned + at(self.test_columns)[:, None] * along[None]) * scale[None],
            state.converged & converged,
        )

    def factors(self, state: _State, p: Array, reach: int) -> tuple[Factors, Array]:
        """For a p up to `reach`, and whether its unpenalised directions were all found."""
        inverse, free, targets = state.inverse, self.columns.free, self.triangle.y
        alive, sound = inverse > 0, jnp.asarray(True)
        roots = jnp.minimum(inverse / self.columns.unit, jnp.finfo(inverse.dtype).max)
        if free is not None:
            is_free = alive & (inverse * free[1] < 1)
            roots, sound = (
                jnp.where(is_free, 0, roots),
                is_free.sum(dtype=np.int32) == free[0][p - 1],
            )
        y, left = jnp.split(state.rows[self.points + len(self.test_columns) :], [targets.shape[1]])
        unreached = (jnp.where(alive[None], 0, y) ** 2).sum(1) + (targets[len(alive) :] ** 2).sum(0)
        r = foldable(self.points + reach)
        tested = state.rows[:r] * (inverse / _LENGTH * inverse)[None]
        return Factors(
            alive.astype(inverse.dtype),
            stored(roots),
            stored(jnp.where(alive[:, None], y.T, 0)),
            unreached,
            jnp.where((self.slots[:r] < p)[:, None], tested, 0),
            jnp.where(alive[None], left, 0) if self.with_left else None,
        ), sound

    def run_stage(
        self,
        visit: Callable[[Factors, Array], PyTree],
        steps: np.ndarray,
        state: _State,
        found: PyTree,
    ) -> tuple[_State, PyTree]:
        """Each step is the last p, the next one, and its row of `found`: at first a row count."""

        @jax.jit
        def read(state: _State, p: Array) -> tuple[PyTree, Array]:
            factors, sound = self.factors(state, p, int(steps[-1, 1]))
            return visit(factors, p), sound

        def advance(
            carry: tuple[_State, PyTree], step: PyTree
        ) -> tuple[tuple[_State, PyTree], None]:
            if (steps[:, 1] - steps[:, 0] == 1).all():
                state = self.add_column(step[0], carry[0])
            else:
                state = lax.fori_loop(step[0], step[1], self.add_column, carry[0])
            new, sound = read(state, step[1])
            # Written in place, so that a batch of draws need not be joined and transposed.
            found = jax.tree.map(partial(set_row, step[2]), carry[1], new)
            return (state._replace(converged=state.converged & sound), found), None

        if isinstance(found, int):
            found = _room_for(read.eval_shape(state, steps[0, 1])[0], found)
        return lax.scan(advance, tied_to((state, self.test_columns), (state, found)), steps)[0]


def _room_for(shapes: PyTree, count: int) -> PyTree:
    """Each array has a filling of its own, or XLA would make one and copy it."""
    fillings = itertools.count()
    return jax.tree.map(lambda x: jnp.full((count, *x.shape), next(fillings), x.dtype), shapes)


def by_updates(
    triangle: Triangle,
    F: Array,
    diagonal: Array | None,
    stages: tuple[tuple[int, ...], ...],
    visit: Callable[[Factors, Array], PyTree],
    with_left: bool,
) -> tuple[PyTree, Array]:
    """Stack `visit(factors, p)` over the ascending p of all `stages`, and say whether to doubt it.

    The test rows F are single points, then a triangle. Arrays grow from stage to stage.
    """
    (rank, P), columns = triangle.X.shape, _standardise(triangle.X, F, diagonal)
    blocks = [jnp.zeros((len(F) - P, rank), F.dtype), _LENGTH * columns.X.T, triangle.y.T]
    blocks += [jnp.eye(rank, dtype=F.dtype)] * with_left
    unturned = pad_to(jnp.concatenate(blocks), 0, foldable(rank))
    walk = _Walk(triangle, columns, pad_to(columns.F, len(unturned)).T, len(F) - P, with_left)

    empty, sizes = jnp.zeros(0, F.dtype), sum(stages, ())
    state, found = _State(empty, empty, empty, unturned[:, :0], jnp.asarray(True)), len(sizes)
    spans = np.array([(0, *sizes[:-1]), sizes, range(len(sizes))], np.int32).T
    for steps in np.split(spans, np.cumsum([*map(len, stages)])[:-1]):
        m = foldable(min(int(steps[-1, 1]), rank))
        rows = jnp.concatenate([state.rows, unturned[:, len(state.squares) : m]], 1)
        state = _State._make([*(pad_to(x, m) for x in state[:3]), rows, state.converged])
        state, found = walk.run_stage(visit, steps, state, found)
    in_range = columns.lengths.min() > jnp.finfo(F.dtype).tiny ** 0.25
    return found, ~(state.converged & in_range & jnp.isfinite(state.rows.sum()))

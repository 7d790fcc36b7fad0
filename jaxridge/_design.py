"""A factored design: a frozen basis, with the derivatives of the data grafted back on."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._autodiff import graft
from jaxridge._basis import (
    Basis,
    apply_tikhonov,
    basis_for_one_penalty,
    dual_basis,
    primal_basis,
)
from jaxridge._centring import Table, centred, to_table, weighted_mean
from jaxridge._checks import as_array, checked, poison
from jaxridge._inverse import Inverse, diagonal_of
from jaxridge._linalg import epsilon, matmul, weigh
from jaxridge._problem import FIT, Problem, read_intercept, read_problem, require_targets
from jaxridge._products import apply, gram, outer
from jaxridge._results import pytree, static_field


class Maps(NamedTuple):
    """The matrices of `_basis`, and the pencil in that basis, all differentiable."""

    right: Array
    write: Array
    read: Array
    gram: Array
    penalty: Array
    # In a dual basis the residuals are a·escape·x, without cancellation.
    escape: Array | None


@pytree
class Design:
    """A design factored by `factor`. Pass it in place of `X`; it is a pytree.

    >>> ridge.factor(X)
    Design(n=20, p=5, intercept='fit', float32)
    """

    # Its X holds the centred rows, with their centre as the origin.
    problem: Problem
    basis: Basis
    # The n of nλ; NaN marks a design made from bad values.
    total: Array
    # Zero, with derivatives of XᵀX that the rows do not carry.
    slack: Array | None = None
    # Whether the basis is diagonal for every λ, rather than for the one it was made for.
    spectral: bool = static_field(default=True)

    def __repr__(self) -> str:
        *_, n, p = self.problem.shape
        return f"Design(n={n}, p={p}, intercept={self.problem.intercept!r}, {self.problem.dtype})"

    def checked_inputs(self) -> dict[str, Any]:
        return {"X": self.total}

    @property
    def rows(self) -> Array:
        return self.problem.X.values

    @property
    def centre(self) -> Array:
        assert self.problem.X.origin is not None
        return self.problem.X.origin

    @property
    def weights(self) -> Array | None:
        return self.problem.weights

    @property
    def shape(self) -> tuple[int, ...]:
        return self.problem.shape

    @property
    def intercept(self) -> str:
        return self.problem.intercept

    def shares(self) -> Array:
        """Each row's share of the mean that is subtracted, `(n,)`."""
        ones = jnp.ones(len(self.rows), self.rows.dtype)
        return weigh(self.weights, ones) * (int(self.problem.centres) / self.total)

    def centred_targets(self, y: Table) -> tuple[Array, Array]:
        """y as centred columns, and their centre."""
        return centred(y.as_matrix(), self.weights, self.problem.centres)

    def maps(self) -> Maps:
        basis, weights, tikhonov = (
            lax.stop_gradient(self.basis),
            self.weights,
            self.problem.tikhonov,
        )
        if basis.read is None:
            right, escape = basis.right, None
            write = graft(basis.span, matmul(self.rows, right))
            read = weigh(weights, write)
            penalty = gram(apply_tikhonov(tikhonov, right))
        else:
            # coef = Γ⁻²XᵀW (XΓ⁻²XᵀW + a)⁻¹ y, which unlike a form in √W is smooth at weight zero.
            escape, read = basis.span * basis.stiffness[None], basis.read
            if weights is not None and self.problem.centres:
                escape -= weighted_mean(escape, weights)[None]
                read -= (weights / weights.sum())[:, None] * read.sum(0)[None]
            right = matmul(self.rows.T, weigh(weights, escape))
            right = graft(basis.right, weigh(None if tikhonov is None else tikhonov**-2, right))
            write = graft(basis.span * basis.alive[None], matmul(self.rows, right))
            penalty = matmul(read.T, escape)
        data = outer(write.T) if read is write else matmul(read.T, write)
        if self.slack is not None:
            data += matmul(right.T, matmul(self.slack, right))
        data, penalty = (
            self.known_diagonal(basis.alive, data),
            self.known_diagonal(basis.stiffness, penalty),
        )
        return Maps(right, write, read, data, penalty, escape)

    def known_diagonal(self, diagonal: Array, matrix: Array) -> Array:
        """`matrix`, which a spectral basis makes diagonal, without the cost of its value."""
        return graft(jnp.diag(diagonal), matrix) if self.spectral else matrix

    def noise_gram(self, maps: Maps, noise: Array | None) -> Array:
        """The covariance of readᵀy, for independent noise of these variances, or of 1."""
        if noise is not None or self.weights is not None:
            return matmul(maps.read.T, weigh(noise, maps.read))
        return (
            maps.gram
            if maps.escape is None
            else self.known_diagonal(jnp.ones_like(self.basis.alive), gram(maps.read))
        )

    def write_gram(self, maps: Maps) -> Array:
        """writeᵀ W write."""
        if maps.escape is None:
            return maps.gram
        return self.known_diagonal(
            self.basis.alive, matmul(maps.write.T, weigh(self.weights, maps.write))
        )

    def inverse(self, maps: Maps, a: Array) -> Inverse:
        alive, stiffness = self.basis.alive[None, :, None], self.basis.stiffness[None, :, None]
        diagonal = lax.stop_gradient(alive + a * stiffness)
        # λ = 0 is the limit from above, which leaves null directions out.
        diagonal = jnp.where(diagonal < epsilon(a) ** 2, 0, 1 / diagonal)
        return Inverse(maps.gram, maps.penalty, a, diagonal)

    def is_singular(self, a: Array) -> Array:
        """Whether XᵀWX + aΓᵀΓ is, for each `a`."""
        if self.basis.read is not None:
            return a == 0
        null_stiffness = jnp.where(self.basis.alive == 0, self.basis.stiffness, jnp.nan)
        return (a * jnp.nanmin(null_stiffness) < epsilon(a) ** 2) | (self.basis.undetermined > 0)

    def _outside(self, B: Array) -> Array:
        """The part of B that only the penalty acts on, in a dual basis."""
        right, tikhonov = self.basis.right, self.problem.tikhonov
        for _ in range(2):
            along = weigh(1 / self.basis.stiffness, matmul(right.T, B))
            B -= weigh(tikhonov, weigh(tikhonov, matmul(right, along)))
        return B

    def resolve(self, a: Array, B: Array) -> Array:
        """(XᵀWX + aΓᵀΓ)⁻¹ B as `(L, p, c)`; NaN where that matrix is singular."""
        maps = self.maps()
        inverse = self.inverse(maps, a)
        result = apply(maps.right, inverse.solve(matmul(maps.right.T, B)))
        if maps.escape is not None:
            softness = None if self.problem.tikhonov is None else self.problem.tikhonov**-2
            soft = weigh(softness, B)
            fitted = inverse.solve(matmul(maps.read.T, matmul(self.rows, soft)))
            smooth = (soft[None] - apply(maps.right, fitted)) / a
            result = graft(result + weigh(softness, self._outside(B))[None] / a, smooth)
        return poison(result, ~self.is_singular(a))

    def resolvent_form(self, a: Array, x: Array) -> Array:
        """xᵀ(XᵀWX + aΓᵀΓ)⁻¹x for each of the m rows of x, as a sum of squares `(L, m)`."""
        maps = self.maps()
        inverse, along = self.inverse(maps, a), matmul(x, maps.right)
        inside = diagonal_of(inverse, along, along)
        if maps.escape is None:
            return inside
        softness = None if self.problem.tikhonov is None else self.problem.tikhonov**-2
        soft = weigh(softness, x.T)
        fitted = diagonal_of(inverse, along, matmul(matmul(self.rows, soft).T, maps.read))
        outside = weigh(softness, self._outside(x.T) ** 2).sum(0)[None]
        return graft(inside + outside / a[:, 0], ((x.T * soft).sum(0)[None] - fitted) / a[:, 0])


def _cholesky_pays(n: int, p: int) -> bool:
    """For a single λ it saves an eigendecomposition, but costs one more product with the rows."""
    return p >= 48 and n < 8 * p


def factored(source: Problem | Design, lam: Array | None = None) -> Design:
    """Factor unless that is done. A single `lam` permits a basis that serves it alone."""
    if isinstance(source, Design):
        return source
    rows, centre = source.centred()
    total = source.total_weight()
    frozen = lax.stop_gradient((rows, source.weights, source.tikhonov))
    spectral = True
    if source.dual:
        basis = dual_basis(*frozen, source.centres)
        if source.tikhonov is not None:
            total = poison(total, (source.tikhonov != 0).all())
    elif lam is not None and lam.size == 1 and _cholesky_pays(*source.shape):
        a = lax.stop_gradient(total * lam.reshape(()))
        basis, spectral = basis_for_one_penalty(*frozen, source.all_penalised, a), False
    else:
        basis = primal_basis(*frozen, source.all_penalised)
    problem = Problem(
        Table(rows, centre), source.weights, source.tikhonov, source.intercept, source.all_penalised
    )
    return Design(problem, basis, total, None, spectral)


def read_source(
    X: Any, intercept: str, weights: Any, tikhonov: Any, *data: Any
) -> tuple[Problem | Design, Problem]:
    """What to compute from, and the problem that describes it."""
    if not isinstance(X, Design):
        problem = read_problem(X, intercept, weights, tikhonov, *data)
        return problem, problem
    other_intercept = intercept is not FIT and read_intercept(intercept) != X.problem.intercept
    if weights is not None or tikhonov is not None or other_intercept:
        raise ValueError("X is already factored: give intercept, weights and tikhonov to factor()")
    if len(X.problem.shape) != 2:
        raise ValueError(f"X is a batch of designs, of shape {X.problem.shape}: use jax.vmap")
    return X, X.problem


def read_regression(
    X: Any, name: str, y: Any, intercept: str, weights: Any, tikhonov: Any
) -> tuple[Problem | Design, Table]:
    y = as_array(name, y)
    source, problem = read_source(X, intercept, weights, tikhonov, y)
    require_targets(name, y.shape, problem.shape)
    return source, to_table(y, problem.dtype, problem.centres, problem.weights)


def factor(X: Any, *, intercept: str = FIT, weights: Any = None, tikhonov: Any = None) -> Design:
    """Factor a design once, to reuse it across calls and optimiser steps.

    `X` is `(n, p)`. Every function that takes such an `X` takes the result in its place, with
    the options given here. Derivatives flow through it to `X`, `weights` and `tikhonov`.

    >>> design = ridge.factor(X)
    >>> ridge.loo(design, y, jnp.array([0.01, 1.0])).shape
    (2,)
    """
    return _factor(X=read_source(X, intercept, weights, tikhonov)[0])


@checked(spoil=lambda design, good: replace(design, total=poison(design.total, good)))
def _factor(X: Problem | Design) -> Design:
    return factored(X)

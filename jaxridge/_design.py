"""A factored design: a frozen basis, with the derivatives of the data grafted back on."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxridge._autodiff import graft
from jaxridge._basis import Basis, apply_tikhonov
from jaxridge._centring import weighted_mean
from jaxridge._checks import poison
from jaxridge._cholesky import worth_a_gram_matrix
from jaxridge._inverse import Inverse, diagonal_of
from jaxridge._linalg import epsilon, matmul, power_of_two, weigh
from jaxridge._loose import Columns
from jaxridge._problem import Problem
from jaxridge._products import apply, gram
from jaxridge._results import pytree
from jaxridge._units import times_square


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
    # Zero, with the derivatives that loose columns give to `Maps.escape`.
    drift: Array | None = None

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
        """That of the `X` that was factored.

        >>> ridge.factor(X).shape
        (20, 5)
        """
        return self.problem.shape

    @property
    def intercept(self) -> str:
        """The convention that it was factored under.

        >>> ridge.factor(X, intercept="none").intercept
        'none'
        """
        return self.problem.intercept

    @property
    def spectral(self) -> bool:
        """Whether the basis is diagonal for every λ, rather than for the one it was made for."""
        return self.basis.gram is None

    @property
    def reusable(self) -> bool:
        """Whether the basis serves every function at every λ."""
        return self.spectral and self.basis.span is not None

    @property
    def columns(self) -> Columns | None:
        """None unless some could be loose."""
        tikhonov = self.problem.tikhonov
        if tikhonov is None or len(tikhonov) == 1 or not self.problem.dual:
            return None
        return Columns(self.rows, self.weights, tikhonov, self.basis)

    @property
    def _is_long(self) -> bool:
        """Whether derivatives are cheaper through the rows than through `write` and `read`."""
        n, p = self.shape
        return n >= 3 * p and worth_a_gram_matrix(n, p)

    def read(self, y: Array) -> Array:
        """readᵀy, `(k, q)`."""
        maps = self.maps()
        along = matmul(maps.read.T, y)
        if not self._is_long:
            return along
        return graft(along, matmul(maps.right.T, matmul(weigh(self.weights, y).T, self.rows).T))

    def write(self, x: Array) -> Array:
        """write·x for `(L, k, q)`, accurate enough for derivatives."""
        maps = self.maps()
        return apply(self.rows, apply(maps.right, x)) if self._is_long else apply(maps.write, x)

    def slimmed(self) -> "Design":
        """Without the n×k part of a primal basis, for a result that seldom needs it."""
        return self if self.problem.dual else replace(self, basis=self.basis._replace(span=None))

    def at(self, lam: Array, count: Array | int | None = None) -> tuple["Design", Array]:
        """The same problem with Γ in the units of X, and its a = `count`·λ, by default nλ.

        Neither a nor the stiffness then leaves the range of the type. No Γ becomes one of shape
        `(1,)`, so this design is for its own methods and not for a result to hand out.
        """
        roots, tikhonov = self.basis.root_stiffness, self.problem.tikhonov
        least = jnp.where(roots > 0, roots, roots.max()).min()
        scale = power_of_two(jnp.sqrt(least) * jnp.sqrt(roots.max()))
        tikhonov = (jnp.ones(1, lam.dtype) if tikhonov is None else tikhonov) / scale
        design = replace(
            self,
            problem=replace(self.problem, tikhonov=tikhonov),
            basis=self.basis._replace(root_stiffness=roots / scale),
            drift=None if self.drift is None else self.drift / scale / scale,
        )
        return design, (self.total if count is None else count) * times_square(lam, scale)

    def shares(self) -> Array:
        """Each row's share of the mean that is subtracted, `(n,)`."""
        ones = jnp.ones(len(self.rows), self.rows.dtype)
        return weigh(self.weights, ones) * (int(self.problem.centres) / self.total)

    def maps(self) -> Maps:
        basis, weights = lax.stop_gradient(self.basis), self.weights
        tikhonov = self.problem.tikhonov
        if basis.read is None:
            right, escape = basis.right, None
            write = matmul(self.rows, right)
            if basis.span is not None:
                write = graft(basis.span, write)
            read = weigh(weights, write)
            penalty = gram(apply_tikhonov(tikhonov, right))
        else:
            assert basis.span is not None
            # coef = Γ⁻²XᵀW (XΓ⁻²XᵀW + a)⁻¹ y, which unlike a form in √W is smooth at weight zero.
            escape, read = basis.span * basis.stiffness[None], basis.read
            if self.drift is not None:
                escape += self.drift
            if weights is not None and self.problem.centres:
                escape -= weighted_mean(escape, weights)[None]
                read -= (weights / weights.sum())[:, None] * read.sum(0)[None]
            right = matmul(self.rows.T, weigh(weights, escape))
            right = graft(basis.right, self._soften(right))
            write = graft(basis.span * basis.alive[None], matmul(self.rows, right))
            if not self.problem.all_penalised:
                # As in a primal basis, so that the pencil's determinant holds their Gram matrix's.
                free = (basis.stiffness == 0)[None]
                read = graft(read, jnp.where(free, weigh(weights, write), read))
            penalty = matmul(read.T, escape)
        if self._is_long:
            rows = self.rows
            data = gram(rows) if weights is None else matmul(rows.T, weigh(weights, rows))
            data = matmul(right.T, matmul(data, right))
        else:
            data = gram(write) if read is write else matmul(read.T, write)
        if self.slack is not None:
            data += matmul(right.T, matmul(self.slack, right))
        data = graft(jnp.diag(basis.alive) if basis.gram is None else basis.gram, data)
        penalty = self.known_diagonal(basis.stiffness, penalty)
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
            if self.problem.tikhonov is None or self.problem.all_penalised:
                return a == 0
            undetermined = (self.problem.tikhonov == 0).sum() > (
                self.basis.root_stiffness == 0
            ).sum()
            return (a == 0) | undetermined
        null_stiffness = jnp.where(self.basis.alive == 0, self.basis.stiffness, jnp.nan)
        return (a * jnp.nanmin(null_stiffness) < epsilon(a) ** 2) | (self.basis.undetermined > 0)

    def _soften(self, B: Array, finely: bool = False) -> Array:
        """Γ⁻²B in a dual basis, without loose columns or, `finely`, those free to rounding."""
        columns, tikhonov = self.columns, self.problem.tikhonov
        if columns is not None:
            without = columns.unseen() < self.basis.rounding if finely else columns.loose()
            return times_square(B, columns.reciprocals(without)[:, None])
        return B if tikhonov is None else times_square(B, 1 / tikhonov[:, None])

    def _loadings(self) -> Array:
        """XᵀW·write in a dual basis, frozen. Where penalised, Γ²·right gives all its digits."""
        basis, tikhonov = self.basis, self.problem.tikhonov
        loadings = weigh(tikhonov, weigh(tikhonov, basis.right) / basis.stiffness[None])
        if self.problem.all_penalised:
            return loadings
        assert basis.span is not None
        free = matmul(self.rows.T, weigh(self.weights, basis.span))
        return jnp.where((basis.stiffness == 0)[None], free, loadings)

    def _outside(self, B: Array) -> tuple[Array, Array]:
        """The part of B that only the penalty acts on in a dual basis, and Γ⁻² times that part."""
        right, loadings = self.basis.right, self._loadings()
        for _ in range(2):
            B -= matmul(loadings, matmul(right.T, B))
        return B, self._soften(B, finely=True)

    def _softened(self, maps: Maps, B: Array) -> tuple[Array, Array, Array | None]:
        """A smooth u with Γ²u − XᵀWα = B, then readᵀXu and readᵀα. Only loose columns need α."""
        columns, along = self.columns, None
        if columns is not None:
            multipliers = -columns.multipliers(B)
            B += matmul(self.rows.T, weigh(self.weights, multipliers))
            along = matmul(maps.read.T, multipliers)
        soft = self._soften(B)
        return soft, matmul(maps.read.T, matmul(self.rows, soft)), along

    def resolve(self, a: Array, B: Array) -> Array:
        """(XᵀWX + aΓᵀΓ)⁻¹ B as `(L, p, c)`; NaN where that matrix is singular."""
        maps = self.maps()
        inverse = self.inverse(maps, a)
        result = inverse.between(maps.right, matmul(maps.right.T, B))
        if maps.escape is not None:
            soft, fitted, along = self._softened(maps, B)
            outside, fitted = self._outside(B)[1], fitted[None]
            if along is not None:
                fitted += a * along[None]
                outside -= matmul(self.basis.right, matmul(self._loadings().T, outside))
            smooth = (soft[None] - apply(maps.right, inverse.solve(fitted))) / a
            result = graft(result + outside[None] / a, smooth)
        return poison(result, ~self.is_singular(a))

    def resolvent_form(self, a: Array, x: Array) -> Array:
        """xᵀ(XᵀWX + aΓᵀΓ)⁻¹x for each of the m rows of x, as a sum of squares `(L, m)`."""
        maps = self.maps()
        inverse, left = self.inverse(maps, a), matmul(x, maps.right)
        inside = diagonal_of(inverse, left, left)
        if maps.escape is None:
            return inside
        soft, fitted, along = self._softened(maps, x.T)
        smooth = ((x.T * soft).sum(0)[None] - diagonal_of(inverse, left, fitted.T)) / a[:, 0]
        if along is not None:
            smooth -= diagonal_of(inverse, left, along.T)
        outside = jnp.multiply(*self._outside(x.T)).sum(0)[None]
        return graft(inside + outside / a[:, 0], smooth)

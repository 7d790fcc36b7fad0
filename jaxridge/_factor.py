"""Factor a design, alone or together with its targets."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxridge._arguments import FIT, read_intercept, read_problem, require_targets
from jaxridge._autodiff import graft
from jaxridge._basis import dual_basis
from jaxridge._centring import Table, to_table
from jaxridge._checks import as_array, checked, is_traced, poison
from jaxridge._design import Design
from jaxridge._gram_basis import Projection, primal_projection
from jaxridge._problem import Problem
from jaxridge._stream import Stream
from jaxridge._units import too_small_to_square

_ROWS_FOR_UNITS = 32

# Set while a loss of a single number is traced, which is then evaluated many times.
searching = jax.make_user_context(False)


class Regression(NamedTuple):
    """A design and its targets."""

    design: Design
    y: Array  # (n, q), centred
    centre_y: Array
    # Frozen values that came with the basis, which save going back to the rows.
    projection: Projection | None

    def along(self) -> Array:
        """readᵀy, `(k, q)`."""
        along = self.design.read(self.y)
        return along if self.projection is None else graft(self.projection.y, along)

    def at(self, lam: Array, count: Array | int | None = None) -> tuple["Regression", Array]:
        """See `Design.at`."""
        design, a = self.design.at(lam, count)
        return self._replace(design=design), a

    def loadings(self) -> Array:
        """readᵀX, `(k, p)`."""
        loadings = self.design.read(self.design.rows)
        return loadings if self.projection is None else graft(self.projection.x, loadings)


def underflows(stream: Stream) -> Array:
    """Whether its Gram matrix would, to judge by a few rows."""
    values = stream.x.values
    few = stream.x._replace(values=values[:: -(-len(values) // _ROWS_FOR_UNITS)]).whole()
    return too_small_to_square(few)


def regress(source: Problem | Design, y: Table | None, lam: Array | None = None) -> Regression:
    """Factor unless that is done. A single `lam` permits a basis that serves it alone."""
    if isinstance(source, Design) and not source.reusable:
        regression = regress(source.problem, y, lam)
        return regression._replace(design=replace(regression.design, total=source.total))
    if isinstance(source, Design):
        stream, _, centre_y = source.problem.stream(y)
        return Regression(source, stream.y.whole(), centre_y, None)
    stream, centre_x, centre_y = source.stream(y)
    rows, total, projection = stream.x.whole(), source.total_weight(), None
    if source.dual:
        frozen = lax.stop_gradient((rows, source.weights, source.tikhonov))
        basis = dual_basis(*frozen, source.all_penalised, source.centres)
    else:
        a = None
        if lam is not None and lam.size == 1:
            a = total * lam.reshape(())
            extreme = underflows(stream) | too_small_to_square(lax.rsqrt(a))
            if source.tikhonov is not None:
                extreme |= too_small_to_square(source.tikhonov)
            # No Cholesky factor passes for accurate with an infinite penalty.
            a = jnp.where(extreme, jnp.inf, a)
        data, tikhonov, a = lax.stop_gradient((stream, source.tikhonov, a))
        basis, projection = primal_projection(data, tikhonov, source.all_penalised, a)
    design = Design(replace(source, X=Table(rows, centre_x)), basis, total)
    if design.columns is not None:
        design = replace(design, drift=design.columns.drift())
    return Regression(design, stream.y.whole(), centre_y, projection)


def factored(source: Problem | Design, lam: Array | None = None) -> Design:
    return regress(source, None, lam).design


def kept_in_result(design: Design, lam: Array) -> Design:
    """Slimmed, and marked as bad if the input was, which `checked` says through `lam` alone."""
    return replace(design.slimmed(), total=poison(design.total, ~jnp.isnan(lam).all()))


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


def suited_to(source: Problem | Design, lam: Any) -> Problem | Design:
    """In a search over λ, factored for every λ in steps that do not depend on it."""
    return _factor(X=source) if searching.value and is_traced(lam) else source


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
    design = factored(X)
    if isinstance(X, Design):
        return design
    # Centring spreads an outlier's rounding over its column, which leave-one-out must get past.
    rows = design.problem.X._replace(given=X.X.unaltered())
    return replace(design, problem=replace(design.problem, X=rows))

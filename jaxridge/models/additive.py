"""A function of a scalar ξ, approximated in a basis: the paper's Examples B and C."""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxridge._core.checks import is_traced, read_parameters, require_count, require_shape
from jaxridge._core.pytrees import hidden_field, pytree, set_fields, static_field
from jaxridge._core.types import ArrayLike
from jaxridge._estimates.moments import Moments
from jaxridge._estimates.sampling import with_noise
from jaxridge.models.densities import Law, Refinable, Uniform, as_pytree_function
from jaxridge.models.panels import Edges
from jaxridge.models.quadrature import Function, Rule, concretely, resolve, standardise

_standardised = jax.jit(standardise)
# Under `Uniform`, powers up to this over the width of a panel are integrated to rounding.
_DEGREE_PER_PANEL = 8
# Powers of √2 up to this one leave room in float32.
_MODEST_DEGREE = 64


@jax.jit
def _magnitude(powers: "Powers", nodes: Array, weights: Array) -> Array:
    """The largest ξ that has any weight, or a power of two near it, which divides exactly."""
    largest = lax.stop_gradient(jnp.where(weights > 0, jnp.abs(nodes), 0).max())
    nearest = jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest * 0.5**0.5)[1])
    return nearest if powers.degree <= _MODEST_DEGREE else largest


def _read_xi(xi: ArrayLike, like: Array) -> Array:
    xi = jnp.asarray(xi, like.dtype)
    require_shape("xi", xi.shape, [(xi.size,)], "ξ is a scalar")
    return xi


class _InBasis:
    """No `jit` here takes the model, or it would remember what `f` and `basis` once did."""

    f: Function
    basis: Function
    density: Any
    edges: Edges  # of the panels that resolved the model when it was made

    def _fill(
        self, f: Function, basis: Function, density: Law | None, **scalars: ArrayLike
    ) -> None:
        density = Uniform() if density is None else density
        values = read_parameters(**scalars)
        for name, value in values.items():
            require_shape(name, value.shape, [()], "y is a scalar")
        functions = dict(f=as_pytree_function("f", f), basis=as_pytree_function("basis", basis))
        edges = density._edges() if isinstance(density, Refinable) else ()
        set_fields(self, **values, **functions, density=density, edges=edges)
        # Now, since the model may be traced when it is used. Any fault is reported then.
        for given in (dict(f=self.f), {}) if edges else ():
            with suppress(Exception):
                rule = resolve(self.density, edges, basis=self._scaled_basis(), **given)
                if not is_traced(rule.error) and rule.converged():
                    set_fields(self, edges=rule.edges)
                    return

    def _scaled_basis(self) -> Function:
        """The basis, up to a factor for each column that keeps powers from overflowing."""
        unit = None
        if type(self.basis) is Powers:
            with concretely():
                density = self.density
                rule = density._unchecked(self.edges) if self.edges else density.quadrature()
                unit = _magnitude(self.basis, *rule)

        def basis(xi: Array) -> Array:
            values = self.basis(xi) if unit is None else _powers_in(unit, self.basis, xi)
            if values.ndim != 2 or len(values) != len(xi):
                raise ValueError(
                    f"basis must map shape (n,) to (n, p), not {xi.shape} to {values.shape}"
                )
            return values

        return basis

    def _rule(self, density: Any, **functions: Function) -> Rule:
        if not isinstance(density, Refinable):
            nodes, weights = density.quadrature()
            return Rule((), nodes, weights, [fn(nodes) for fn in functions.values()], 0)
        edges = self.edges if density is self.density else density._edges()
        return resolve(density, edges, **functions).checked(" or ".join(functions))

    def features(self, xi: ArrayLike) -> Array:
        """The basis at `xi`, `(n,)`, standardised under the training density (2.36): `(n, p)`.

        >>> ridge.models.Polynomial(jnp.exp, 3, 0.1).features(jnp.array([-1.0, 0.5]))
        Array([[-1.732,  2.236, -2.646],
               [ 0.866, -0.280,  0.331]], dtype=float32)
        """
        if (
            type(self.basis) is Powers
            and type(self.density) is Uniform
            and self.basis.degree * np.diff(self.edges).max() <= _DEGREE_PER_PANEL
        ):
            xi = _read_xi(xi, self.density.low)
            return _standardised_powers(self.basis, xi, *self.density._unchecked(self.edges))
        basis = self._scaled_basis()
        rule = self._rule(self.density, basis=basis)
        return _standardised(basis(_read_xi(xi, rule.nodes)), rule.values[0], rule.weights)

    def _draw_rows(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        own_key, noise_key = jax.random.split(key)
        xi = self.density.sample(own_key, require_count("n", n))
        return self.features(xi), self.f(xi), noise_key

    def _nodes(
        self, support: tuple[ArrayLike, ArrayLike] | None, density: Law | None
    ) -> tuple[Array, Array, Array]:
        if support is not None and density is not None:
            raise ValueError("give support or density, not both")
        if support is not None:
            low, high = support
            with concretely():
                density = Uniform(low, high, panels=getattr(self.density, "panels", 32))
        basis = self._scaled_basis()
        if density is None:
            train = test = self._rule(self.density, basis=basis, f=self.f)
        else:
            train = self._rule(self.density, basis=basis)
            dtype = train.nodes.dtype
            test = self._rule(
                density,
                basis=lambda xi: basis(xi.astype(dtype)),
                f=lambda xi: self.f(xi.astype(dtype)),
            )
        X, mean = _rows(test.values, test.weights, train.values[0], train.weights)
        return X, mean, test.weights


@jax.jit
def _powers_in(unit: Array, powers: "Powers", xi: Array) -> Array:
    return powers(xi / unit)


@jax.jit
def _standardised_powers(powers: "Powers", xi: Array, nodes: Array, weights: Array) -> Array:
    unit = _magnitude(powers, nodes, weights)
    return standardise(powers(xi / unit), powers(nodes / unit), weights)


@jax.jit
def _rows(
    values: list[Array], weights: Array, at_nodes: Array, train_weights: Array
) -> tuple[Array, Array]:
    X, mean = (x.astype(train_weights.dtype) for x in values)
    return jnp.where(weights[:, None] == 0, 0, standardise(X, at_nodes, train_weights)), mean


@pytree
class Additive(_InBasis):
    """Example B: y = f(ξ) + ε, regressed on standardised functions of ξ.

    `basis` maps ξ of shape `(n,)` to `(n, p)`. `density` is `Uniform(-1, 1)` unless given: a
    `Normal`, a `Density`, or any pytree with their `sample` and `quadrature`.

    Integrals are refined until they converge, and raise if they do not. Under a trace they keep
    the panels chosen when the model was made, cut at up to 16 jumps, and are NaN if those are
    too few.

    >>> def waves(xi):
    ...     return jnp.sin(xi[:, None] * jnp.array([[1.0, 2.0]]))
    >>> ridge.models.Additive(jnp.tanh, waves, 0.1, density=ridge.models.Normal()).moments().var_y
    Array(0.394, dtype=float32)
    """

    f: Function = hidden_field()
    basis: Function = hidden_field()
    noise_var: Array
    density: Any
    edges: Edges = static_field(repr=False)

    def __init__(
        self, f: Function, basis: Function, noise_var: ArrayLike, *, density: Law | None = None
    ) -> None:
        self._fill(f, basis, density, noise_var=noise_var)

    def sample(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        """`(X, y, mean)` of shapes `(n, p)`, `(n,)` and `(n,)`.

        >>> ridge.models.Polynomial(jnp.exp, 3, 0.1).sample(key, 3)[1]
        Array([ 1.211, -0.114,  0.644], dtype=float32)
        """
        X, mean, noise_key = self._draw_rows(key, n)
        return with_noise(noise_key, X, mean, self.noise_var)

    def moments(
        self, support: tuple[ArrayLike, ArrayLike] | None = None, *, density: Law | None = None
    ) -> Moments:
        """The population, or that with ξ uniform on `support`, or with another `density`.

        The features keep their training standardisation (3.40).

        >>> ridge.models.Polynomial(jnp.exp, 3, 0.1).moments(support=(1, 2)).mean_x
        Array([2.598, 6.708, 9.922], dtype=float32)
        """
        X, mean, weights = self._nodes(support, density)
        return Moments.from_samples(X, mean, weights=weights, noise_var=self.noise_var)


@pytree
class Powers:
    """The basis ξ, ξ², …, ξ^degree.

    >>> ridge.models.Powers(3)(jnp.array([2.0]))
    Array([[2.000, 4.000, 8.000]], dtype=float32)
    """

    degree: int = static_field()

    @jax.jit
    def __call__(self, xi: Array) -> Array:
        return jnp.cumprod(jnp.broadcast_to(xi[:, None], (len(xi), self.degree)), axis=1)


@pytree
class Polynomial(Additive):
    """Section 3.4: `Additive` with the powers of ξ up to `degree`.

    >>> ridge.models.Polynomial(jnp.exp, degree=20, noise_var=0.1)
    Polynomial(noise_var=0.1, density=Uniform(low=-1, high=1))
    """

    def __init__(
        self, f: Function, degree: int, noise_var: ArrayLike, *, density: Law | None = None
    ) -> None:
        degree = require_count("degree", degree)
        density = Uniform(panels=max(32, degree // 2)) if density is None else density
        super().__init__(f, Powers(degree), noise_var, density=density)


@pytree
class Multiplicative(_InBasis):
    """Example C: y = f(ξ)·ε with ε ~ N(`factor_mean`, `factor_var`), so noise differs by row.

    The other arguments are those of `Additive`.

    >>> model = ridge.models.Multiplicative(jnp.exp, ridge.models.Powers(3), 0.25)
    >>> X, y, mean = model.sample(jax.random.key(0), n=30)
    >>> model.noise_var(X, mean)[:3]
    Array([0.983, 0.070, 0.084], dtype=float32)
    """

    f: Function = hidden_field()
    basis: Function = hidden_field()
    factor_var: Array
    factor_mean: Array
    density: Any
    edges: Edges = static_field(repr=False)

    def __init__(
        self,
        f: Function,
        basis: Function,
        factor_var: ArrayLike,
        *,
        factor_mean: ArrayLike = 1.0,
        density: Law | None = None,
    ) -> None:
        if not is_traced(factor_mean) and np.array_equal(factor_mean, 0):
            raise ValueError("factor_mean must not be zero: a row's noise is read from its mean")
        self._fill(f, basis, density, factor_var=factor_var, factor_mean=factor_mean)

    def noise_var(self, X: Array, mean: Array) -> Array:
        """Each row's noise variance, f(ξ)² · `factor_var` (2.46): `(n,)`.

        >>> model = ridge.models.Multiplicative(jnp.exp, ridge.models.Powers(3), 0.25)
        >>> model.noise_var(X[:2, :3], jnp.array([1.0, 2.0])).tolist()
        [0.25, 1.0]
        """
        return self.factor_var * (mean / self.factor_mean) ** 2

    def sample(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        """As `Additive.sample`.

        >>> model = ridge.models.Multiplicative(jnp.exp, ridge.models.Powers(3), 0.25)
        >>> model.sample(key, 3)[1]
        Array([-0.439, -0.009,  0.639], dtype=float32)
        """
        X, values, noise_key = self._draw_rows(key, n)
        mean = self.factor_mean * values
        return with_noise(noise_key, X, mean, self.noise_var(X, mean))

    def moments(
        self, support: tuple[ArrayLike, ArrayLike] | None = None, *, density: Law | None = None
    ) -> Moments:
        """As `Additive.moments`.

        >>> model = ridge.models.Multiplicative(jnp.exp, ridge.models.Powers(3), 0.25)
        >>> model.moments().cov_x[0, ::2]
        Array([1.000, 0.917], dtype=float32)
        """
        X, values, weights = self._nodes(support, density)
        mean = self.factor_mean * values
        return Moments.from_samples(X, mean, weights=weights, noise_var=self.noise_var(X, mean))

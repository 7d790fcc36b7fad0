"""Laws of a scalar ξ that can be sampled and integrated over."""

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxridge._core.checks import is_traced, poison, read_parameters, require_count, require_shape
from jaxridge._core.pytrees import hidden_field, pytree, set_fields, static_field
from jaxridge._core.types import AnyArray, ArrayLike, Inputs
from jaxridge.models.panels import Edges, Points, even_cells, even_edges, points_in
from jaxridge.models.quadrature import Rule, concretely, normalised, resolve

# Far enough out for the moments of ξ⁸⁰. Models that need more extend it.
_NORMAL_REACH = 14.0
_SAMPLING_CELLS = 2**14
# Even cells are sampled from if no probability is off by more than this.
_SAMPLING_ERROR = 2e-4


def as_pytree_function(name: str, fn: Callable[..., Array]) -> Callable[..., Array]:
    """A callable that is a pytree already keeps its parameters as leaves."""
    if not callable(fn):
        raise ValueError(f"{name} must be a function, not {type(fn).__name__}")
    return Partial(fn) if jax.tree_util.all_leaves([fn]) else fn


@jax.jit
def _inside(points: Points, low: Array, high: Array) -> Array:
    """Nodes that never round to an end, where a function may be infinite."""
    nodes = points.between(low, high)
    frozen, low, high = lax.stop_gradient((nodes, low, high))
    return nodes + (jnp.clip(frozen, jnp.nextafter(low, high), jnp.nextafter(high, low)) - frozen)


@jax.jit
def _normal_at(points: Points, mass: Array, mean: Array, std: Array) -> tuple[Array, Array]:
    z = _NORMAL_REACH * (points.anchor + points.offset)
    return mean + std * z, normalised(mass, jnp.exp(-(z**2) / 2))


class Law(Protocol):
    """A law of ξ. It must be a pytree."""

    def sample(self, key: Array, n: int) -> Array:
        """`(n,)`."""

    def quadrature(self) -> tuple[Array, Array]:
        """Nodes, and weights that sum to one."""


class Refinable:
    """A law that can be integrated on any panels."""

    panels: int
    _bounded = True

    @property
    def _dtype(self) -> np.dtype:
        return jax.tree.leaves(self)[-1].dtype

    def _edges(self) -> Edges:
        return even_edges(self.panels)

    def _at(self, points: Points, mass: AnyArray) -> tuple[Array, AnyArray]:
        raise NotImplementedError

    def _unchecked(self, edges: Edges) -> tuple[Array, AnyArray]:
        nodes, weights = self._at(*points_in(edges, 0, self._dtype))
        return nodes, weights.ravel()


def _read_scalars(**given: ArrayLike) -> Inputs:
    values = read_parameters(**given)
    for name, value in values.items():
        require_shape(name, value.shape, [()], "ξ is a scalar")
    return values


def _read_interval(low: ArrayLike, high: ArrayLike, panels: int) -> Inputs:
    ends = _read_scalars(low=low, high=high)
    if not is_traced((low, high)) and not np.asarray(low) < np.asarray(high):
        raise ValueError(f"the support {low, high} is empty: low must be less than high")
    return dict(ends, panels=require_count("panels", panels))


@pytree
class Uniform(Refinable):
    """ξ uniform on [low, high], integrated with 16 nodes in each of `panels` pieces.

    A model halves those panels wherever its functions need it.

    >>> nodes, weights = ridge.models.Uniform(0, 2).quadrature()
    >>> print(f"{weights @ nodes:.4f}")
    1.0000
    """

    low: Array
    high: Array
    panels: int = static_field(repr=False)

    def __init__(self, low: ArrayLike = -1.0, high: ArrayLike = 1.0, *, panels: int = 32) -> None:
        set_fields(self, **_read_interval(low, high, panels))

    def sample(self, key: Array, n: int) -> Array:
        """n draws of ξ, `(n,)`.

        >>> ridge.models.Uniform(0, 2).sample(key, 3)
        Array([1.895, 1.957, 0.665], dtype=float32)
        """
        return self.low + (self.high - self.low) * jax.random.uniform(key, (n,), self.low.dtype)

    def quadrature(self) -> tuple[Array, Array]:
        """Nodes, and weights that sum to one: `(16 · panels,)` each.

        >>> ridge.models.Uniform(0, 2).quadrature()[0][-3:]
        Array([1.996, 1.998, 2.000], dtype=float32)
        """
        return jax.device_put(self._unchecked(self._edges()))

    def _at(self, points: Points, mass: AnyArray) -> tuple[Array, AnyArray]:
        return _inside(points, self.low, self.high), mass


@pytree
class Normal(Refinable):
    """ξ normal, integrated over 14 standard deviations either way, or more if a model needs it.

    >>> nodes, weights = ridge.models.Normal(0, 2).quadrature()
    >>> print(f"{weights @ nodes**2:.4f}")
    4.0000
    """

    mean: Array
    std: Array
    panels: int = static_field(repr=False)
    _bounded = False

    def __init__(self, mean: ArrayLike = 0.0, std: ArrayLike = 1.0, *, panels: int = 56) -> None:
        set_fields(
            self, **_read_scalars(mean=mean, std=std), panels=require_count("panels", panels)
        )

    def sample(self, key: Array, n: int) -> Array:
        """n draws of ξ, `(n,)`.

        >>> ridge.models.Normal(0, 2).sample(key, 3)
        Array([ 3.245,  4.051, -0.867], dtype=float32)
        """
        return self.mean + self.std * jax.random.normal(key, (n,), self.mean.dtype)

    def quadrature(self) -> tuple[Array, Array]:
        """Nodes, and weights that sum to one: `(16 · panels,)` each.

        >>> ridge.models.Normal(0, 2).quadrature()[0][-3:]
        Array([27.933, 27.972, 27.995], dtype=float32)
        """
        return jax.device_put(self._unchecked(self._edges()))

    def _at(self, points: Points, mass: AnyArray) -> tuple[Array, AnyArray]:
        return _normal_at(points, mass, self.mean, self.std)


@jax.jit
def _middles(edges: Array) -> Array:
    return edges[1:] / 2 + edges[:-1] / 2


@jax.jit
def _cumulative(heights: Array, widths: Array) -> Array:
    heights = heights.astype(widths.dtype)
    below = jnp.pad(jnp.cumsum(heights / lax.stop_gradient(heights.max()) * widths), (1, 0))
    return below / below[-1]


@jax.jit(static_argnames="n")
def _draw(key: Array, even: tuple, fine: tuple | None, converged: Array, n: int) -> Array:
    """Invert a distribution function, given as `(edges, cumulative)` on even and on fine cells."""
    u = jax.random.uniform(key, (n,), even[0].dtype)
    xi = jnp.interp(u, *even[::-1])
    if fine is not None:
        # By position in the support, since `interp` takes very short steps for none.
        span = even[0][-1] - even[0][0]
        error = jnp.abs(jnp.interp(fine[0] / span, even[0] / span, even[1]) - fine[1])
        xi = jnp.where((error <= _SAMPLING_ERROR).all(), xi, jnp.interp(u, *fine[::-1]))
    smooth = (jnp.abs(jnp.diff(even[1], 2)) <= 8 * _SAMPLING_ERROR).all()
    return poison(xi, converged | smooth)


@pytree
class Density(Refinable):
    """ξ with any density on [low, high]; `pdf` need not be normalised.

    The `panels` are halved wherever `pdf` needs it. Samples come from a histogram of the density
    with 16,384 even cells, or with cells that follow the panels if those are too coarse.

    >>> nodes, weights = ridge.models.Density(lambda xi: xi, 0, 3).quadrature()
    >>> print(f"{weights @ nodes:.4f}")
    2.0000
    """

    pdf: Callable[[Array], Array] = hidden_field()
    low: Array
    high: Array
    panels: int = static_field(repr=False)
    edges: Edges = static_field(repr=False)

    def __init__(
        self, pdf: Callable[[Array], Array], low: ArrayLike, high: ArrayLike, *, panels: int = 32
    ) -> None:
        set_fields(self, pdf=as_pytree_function("pdf", pdf), **_read_interval(low, high, panels))
        set_fields(self, edges=even_edges(panels))
        # Now, since the density may be traced when it is used. Any fault is reported then.
        with suppress(Exception):
            if (rule := self._rule()).converged():
                set_fields(self, edges=rule.edges)

    def _edges(self) -> Edges:
        return self.edges

    def _at(self, points: Points, mass: AnyArray) -> tuple[Array, AnyArray]:
        nodes = _inside(points, self.low, self.high)
        return nodes, normalised(mass, self._heights(nodes))

    def _heights(self, xi: Array) -> Array:
        return jnp.broadcast_to(self.pdf(xi), xi.shape)

    def _rule(self) -> Rule:
        return resolve(self, self.edges, f=lambda xi: xi)

    def _histogram(self, edges: Edges, cells: int) -> tuple[Array, Array]:
        """The ends of the cells, and the probability below each."""
        points, widths = even_cells(edges, cells, self.low.dtype)
        xi = points.between(self.low, self.high)
        return xi, _cumulative(self._heights(_middles(xi)), widths)

    def sample(self, key: Array, n: int) -> Array:
        """n draws of ξ, `(n,)`.

        >>> ridge.models.Density(jnp.exp, 0, 3).sample(key, 3)
        Array([2.949, 2.979, 1.994], dtype=float32)
        """
        rule = self._rule()
        if not is_traced(rule.error):
            rule.checked("pdf")
        with concretely():
            even = self._histogram((-1, 1), _SAMPLING_CELLS)
            narrow = np.diff(rule.edges).min() < 2 / 32
            fine = self._histogram(rule.edges, 4 * _SAMPLING_CELLS) if narrow else None
        return _draw(key, even, fine, rule.converged(), n)

    def quadrature(self) -> tuple[Array, Array]:
        """Nodes, and weights that sum to one: `(16 · panels,)` each, or more if `pdf` needs them.

        >>> ridge.models.Density(jnp.exp, 0, 3).quadrature()[0][-3:]
        Array([2.994, 2.997, 3.000], dtype=float32)
        """
        rule = self._rule().checked("pdf")
        return jax.device_put((rule.nodes, rule.weights))

"""Laws of a scalar ξ that can be sampled and integrated over."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxridge._checks import is_traced, read_parameters, require_count, require_shape
from jaxridge._results import hidden_field, pytree, set_fields, static_field

_NODES_PER_PANEL = 16
# Far enough out for the moments of ξ⁸⁰.
_NORMAL_REACH = 14.0
_SAMPLING_CELLS = 2**14


def as_pytree_function(name: str, fn: Any) -> Callable[..., Array]:
    """A callable that is a pytree already keeps its parameters as leaves."""
    if not callable(fn):
        raise ValueError(f"{name} must be a function, not {type(fn).__name__}")
    return Partial(fn) if jax.tree_util.all_leaves([fn]) else fn


@jax.jit(static_argnums=(2, 3))
def _panels(low: Any, high: Any, panels: int, dtype: Any) -> tuple[Array, Array]:
    """Composite Gauss–Legendre, which also copes with a kink. The weights sum to one."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES_PER_PANEL)
    centred = ((2 * np.arange(panels)[:, None] + 1 + nodes) / panels - 1).ravel()
    mass = jnp.asarray(np.tile(weights, panels) / (2 * panels), dtype)
    return (low + high) / 2 + (high - low) / 2 * jnp.asarray(centred, dtype), mass


def _read_scalars(**given: Any) -> dict[str, Any]:
    values = read_parameters(**given)
    for name, value in values.items():
        require_shape(name, value.shape, [()], "ξ is a scalar")
    return values


def _read_interval(low: Any, high: Any, panels: int) -> dict[str, Any]:
    ends = _read_scalars(low=low, high=high)
    if not is_traced((low, high)) and not low < high:
        raise ValueError(f"the support ({low}, {high}) is empty: low must be less than high")
    return dict(ends, panels=require_count("panels", panels))


@pytree
class Uniform:
    """ξ uniform on [low, high], integrated with 16 nodes in each of `panels` pieces.

    >>> nodes, weights = ridge.models.Uniform(0, 2).quadrature()
    >>> print(f"{weights @ nodes:.4f}")
    1.0000
    """

    low: Array
    high: Array
    panels: int = static_field(repr=False)

    def __init__(self, low: Any = -1.0, high: Any = 1.0, *, panels: int = 32) -> None:
        set_fields(self, **_read_interval(low, high, panels))

    def sample(self, key: Array, n: int) -> Array:
        """n draws of ξ, `(n,)`.

        >>> ridge.models.Uniform(0, 2).sample(key, 30).shape
        (30,)
        """
        return self.low + (self.high - self.low) * jax.random.uniform(key, (n,), self.low.dtype)

    def quadrature(self) -> tuple[Array, Array]:
        """Nodes, and weights that sum to one: `(16 · panels,)` each.

        >>> ridge.models.Uniform(0, 2).quadrature()[0].shape
        (512,)
        """
        return _panels(self.low, self.high, self.panels, self.low.dtype)


@pytree
class Normal:
    """ξ normal, integrated over 14 standard deviations either way.

    >>> nodes, weights = ridge.models.Normal(0, 2).quadrature()
    >>> print(f"{weights @ nodes**2:.4f}")
    4.0000
    """

    mean: Array
    std: Array
    panels: int = static_field(repr=False)

    def __init__(self, mean: Any = 0.0, std: Any = 1.0, *, panels: int = 56) -> None:
        set_fields(
            self, **_read_scalars(mean=mean, std=std), panels=require_count("panels", panels)
        )

    def sample(self, key: Array, n: int) -> Array:
        """n draws of ξ, `(n,)`.

        >>> ridge.models.Normal(0, 2).sample(key, 30).shape
        (30,)
        """
        return self.mean + self.std * jax.random.normal(key, (n,), self.mean.dtype)

    def quadrature(self) -> tuple[Array, Array]:
        """Nodes, and weights that sum to one: `(16 · panels,)` each.

        >>> ridge.models.Normal(0, 2).quadrature()[0].shape
        (896,)
        """
        z, weights = _panels(-_NORMAL_REACH, _NORMAL_REACH, self.panels, self.mean.dtype)
        weights *= jnp.exp(-(z**2) / 2)
        return self.mean + self.std * z, weights / weights.sum()


@pytree
class Density:
    """ξ with any density on [low, high]; `pdf` need not be normalised.

    Samples come from a histogram of the density with 16,384 cells.

    >>> nodes, weights = ridge.models.Density(lambda xi: xi, 0, 3).quadrature()
    >>> print(f"{weights @ nodes:.4f}")
    2.0000
    """

    pdf: Callable[[Array], Array] = hidden_field()
    low: Array
    high: Array
    panels: int = static_field(repr=False)

    def __init__(
        self, pdf: Callable[[Array], Array], low: Any, high: Any, *, panels: int = 32
    ) -> None:
        set_fields(self, pdf=as_pytree_function("pdf", pdf), **_read_interval(low, high, panels))

    def sample(self, key: Array, n: int) -> Array:
        """n draws of ξ, `(n,)`.

        >>> ridge.models.Density(jnp.exp, 0, 3).sample(key, 30).shape
        (30,)
        """
        edges = jnp.linspace(self.low, self.high, _SAMPLING_CELLS + 1)
        cumulative = jnp.pad(jnp.cumsum(self.pdf((edges[1:] + edges[:-1]) / 2)), (1, 0))
        return jnp.interp(
            jax.random.uniform(key, (n,), edges.dtype), cumulative / cumulative[-1], edges
        )

    def quadrature(self) -> tuple[Array, Array]:
        """Nodes, and weights that sum to one: `(16 · panels,)` each.

        >>> ridge.models.Density(jnp.exp, 0, 3).quadrature()[0].shape
        (512,)
        """
        nodes, weights = _panels(self.low, self.high, self.panels, self.low.dtype)
        weights *= self.pdf(nodes)
        return nodes, weights / weights.sum()

"""Draw a model's training sets as the inputs of a grid."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxridge._arguments import read_noise, require_targets
from jaxridge._cells import Inputs
from jaxridge._centring import Table
from jaxridge._checks import as_array, require_axes, require_count, working_dtype
from jaxridge._devices import compile_stage, stage
from jaxridge._moments import require_moments

_MOST_DRAWS = 2**31 - 1


def read_draws(draws: Any) -> range:
    if not isinstance(draws, range):
        draws = range(require_count("draws", draws, 0))
    if draws and not 0 <= min(draws[0], draws[-1]) <= max(draws[0], draws[-1]) < _MOST_DRAWS:
        raise ValueError(
            f"draws must be numbered from 0 to {_MOST_DRAWS - 1:,}, not {draws}; "
            "use further keys for more"
        )
    return draws


def read_key(key: Any) -> Array:
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(jnp.asarray(key))
    if not (
        isinstance(key, jax.Array)
        and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        and key.shape == ()
    ):
        raise ValueError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}")
    return key


class _Recipe(NamedTuple):
    """What is static about drawing."""

    structure: Any
    constants: tuple[tuple[int, Any], ...]  # the model's leaves that are not numbers
    n: int
    # None if all draws share a test population; otherwise it maps a drawn model to its own.
    test: Callable[[Any], Any] | None


def _own_moments(model: Any) -> Any:
    return model.moments()


def _draw(numbers: Array, arguments: tuple[Array, dict[int, Any]], recipe: _Recipe) -> Inputs:
    key, leaves = arguments[0], {**arguments[1], **dict(recipe.constants)}

    def one(number: Array) -> Inputs:
        model = recipe.structure.unflatten([leaves[i] for i in range(len(leaves))])
        own_key = jax.random.fold_in(key, number)
        if hasattr(model, "draw"):
            model_key, own_key = jax.random.split(own_key)
            model = model.draw(model_key)
        X, _, mean = model.sample(own_key, recipe.n)
        X, mean = as_array("X", X), as_array("mean", mean)
        require_axes("X", X.shape, "n, p")
        if len(X) != recipe.n:
            raise ValueError(f"model.sample gave X of shape {X.shape}, but n is {recipe.n}")
        require_targets("mean", mean.shape, X.shape)
        dtype = working_dtype(X, mean)
        noise = model.noise_var(X, mean) if callable(model.noise_var) else model.noise_var
        inputs = dict(
            X=Table(X.astype(dtype)),
            mean=Table(mean.astype(dtype)),
            noise_var=read_noise(noise, "mean", mean.shape, dtype),
        )
        if recipe.test is not None:
            test = recipe.test(model)
            reason = f"X has shape {X.shape} and mean {mean.shape}"
            require_moments("test", test, X.shape[1], mean.shape[1:], reason)
            inputs["test"] = test.astype(dtype)
        return inputs

    return jax.vmap(one)(numbers)


class Sampler(NamedTuple):
    key: Array
    leaves: dict[int, Any]
    recipe: _Recipe
    # An object that is no pytree may change between calls, so its code is not kept.
    cacheable: bool

    def compiled(self, mesh: Mesh | None, eager: bool) -> Callable[[Any, Array], Inputs]:
        draw = (stage if self.cacheable and eager else compile_stage)(
            _draw, mesh, self.recipe, eager
        )
        return lambda numbers, key: draw(numbers, (key, self.leaves))

    def outline(self) -> tuple[Inputs, Any]:
        """The shapes of one draw, and everything that it depends on."""
        draw = (stage if self.cacheable else compile_stage)(_draw, None, self.recipe, False)
        traced = draw.trace(np.zeros(1, np.int32), (self.key, self.leaves))  # type: ignore[attr-defined]
        return traced.out_info, (self.key, self.leaves, traced.jaxpr.consts)


def read_model(key: Any, model: Any, n: Any, test: Any) -> tuple[Sampler, Any]:
    """Also the test population, unless each draw has its own."""
    needs = (
        ["draw"]
        if hasattr(model, "draw")
        else ["sample", "noise_var"] + ["moments"] * (test is None)
    )
    if missing := [name for name in needs if not hasattr(model, name)]:
        raise ValueError(
            f"model lacks {' and '.join(missing)}: see jaxridge.models for what it needs"
        )
    if test is None:
        test = _own_moments
    per_draw = callable(test) and hasattr(model, "draw")
    leaves, structure = jax.tree.flatten(model)
    numbers = {
        i: x
        for i, x in enumerate(leaves)
        if isinstance(x, jax.Array | np.ndarray | np.floating | float)
    }
    constants = tuple((i, x) for i, x in enumerate(leaves) if i not in numbers)
    recipe = _Recipe(structure, constants, require_count("n", n), test if per_draw else None)
    cacheable = all(
        isinstance(x, int | str) or type(x).__name__ == "function" for _, x in constants
    )
    sampler = Sampler(read_key(key), numbers, recipe, cacheable)
    return sampler, None if per_draw else test(model) if callable(test) else test

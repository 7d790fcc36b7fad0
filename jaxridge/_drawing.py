"""Draw a model's training sets as the inputs of a grid."""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import methodcaller
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxridge._arguments import read_noise, require_targets
from jaxridge._centring import Table
from jaxridge._checks import as_array, require_axes, require_count, working_dtype
from jaxridge._devices import make_stage
from jaxridge._draws import Inputs
from jaxridge._moments import require_moments
from jaxridge._program import Program, trace

_MOST_DRAWS = 2**31 - 1
_SAMPLERS_KEPT = 16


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


def _draw_one(model: Any, key: Array, n: int, own_test: Callable[[Any], Any] | None) -> Inputs:
    if hasattr(model, "draw"):
        model_key, key = jax.random.split(key)
        model = model.draw(model_key)
    if hasattr(model, "_sample_tables"):
        tables = model._sample_tables(key, n)
    else:
        X, _, mean = model.sample(key, n)
        tables = Table(as_array("X", X)), Table(as_array("mean", mean))
    X, mean = (table.absolute() for table in tables)
    require_axes("X", X.shape, "n, p")
    if len(X) != n:
        raise ValueError(f"model.sample gave X of shape {X.shape}, but n is {n}")
    require_targets("mean", mean.shape, X.shape)
    dtype = working_dtype(X, mean)
    noise = model.noise_var(X, mean) if callable(model.noise_var) else model.noise_var
    inputs = dict(zip(("X", "mean"), jax.tree.map(lambda x: x.astype(dtype), tables), strict=True))
    inputs["noise_var"] = read_noise(noise, "mean", mean.shape, dtype)
    if own_test is not None:
        test, reason = own_test(model), f"X has shape {X.shape} and mean {mean.shape}"
        require_moments("test", test, X.shape[1], mean.shape[1:], reason)
        inputs["test"] = test.astype(dtype)
    return inputs


def _draw(numbers: Array, arguments: tuple[Array, list, Any], program: Program) -> Inputs:
    key, consts, leaves = arguments
    return jax.vmap(lambda i: program(consts, jax.random.fold_in(key, i), leaves))(numbers)


_sampling_stage = lru_cache(maxsize=_SAMPLERS_KEPT)(partial(make_stage, _draw))


class Sampler(NamedTuple):
    """A model's draw as it was traced, and the arrays that it reads."""

    program: Program
    key: Array
    consts: list
    leaves: dict[int, Any]

    @property
    def arguments(self) -> tuple[Array, list, Any]:
        return self.key, self.consts, self.leaves

    def stage(self, mesh: Mesh | None) -> Any:
        """Maps the draws' numbers and `arguments` to their inputs."""
        return _sampling_stage(mesh, self.program)

    def outline(self) -> Inputs:
        """The shapes of a batch of one draw."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), self.program.out
        )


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
    key, n = read_key(key), require_count("n", n)
    test = methodcaller("moments") if test is None else test
    per_draw = callable(test) and hasattr(model, "draw")
    leaves, structure = jax.tree.flatten(model)

    def draw(key: Array, numbers: dict[int, Any]) -> Inputs:
        rebuilt = jax.tree.unflatten(structure, [numbers.get(i, x) for i, x in enumerate(leaves)])
        return _draw_one(rebuilt, key, n, test if per_draw else None)

    # As arguments, a pytree's Python numbers can change without a new compilation, as arrays can.
    numbers = {i: x for i, x in enumerate(leaves) if isinstance(x, np.floating | float)}
    program, consts = trace(draw, key, numbers)
    sampler = Sampler(program, key, consts, numbers)
    return sampler, None if per_draw else test(model) if callable(test) else test

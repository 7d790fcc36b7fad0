"""Draw a model's training sets as the inputs of a grid."""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import methodcaller
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxridge._core.checks import require_axes, require_count, working_dtype
from jaxridge._core.program import Program, trace_program
from jaxridge._core.types import Inputs, PyTree
from jaxridge._data.arguments import read_noise, require_targets
from jaxridge._estimates.moments import Moments, require_moments
from jaxridge._sweeps.model import Model, TestLike, holds_rows_out, other_rows, training_sample
from jaxridge._sweeps.running.devices import make_stage

_MOST_DRAWS = 2**31 - 1
_SAMPLERS_KEPT = 16


def read_draws(draws: int | range) -> range:
    if not isinstance(draws, range):
        draws = range(require_count("draws", draws, 0))
    if draws and not 0 <= min(draws[0], draws[-1]) <= max(draws[0], draws[-1]) < _MOST_DRAWS:
        raise ValueError(
            f"draws must be numbered from 0 to {_MOST_DRAWS - 1:,}, not {draws}; "
            "use further keys for more"
        )
    return draws


def read_key(key: Array) -> Array:
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(jnp.asarray(key))
    if not (
        isinstance(key, jax.Array)
        and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        and key.shape == ()
    ):
        raise ValueError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}")
    return key


def _draw_one(
    model: Model, key: Array, n: int, own_test: Callable[[Model], Moments] | None, held_out: bool
) -> Inputs:
    if hasattr(model, "draw"):
        model_key, key = jax.random.split(key)
        model = model.draw(model_key)
    X, mean, noise = training_sample(model, key, n)
    require_axes("X", X.shape, "n, p")
    if X.shape[0] != n:
        raise ValueError(f"model.sample gave X of shape {X.shape}, but n is {n}")
    require_targets("mean", mean.shape, X.shape)
    dtype = working_dtype(X.values, mean.values)
    inputs: Inputs = jax.tree.map(lambda x: x.astype(dtype), dict(X=X, mean=mean))
    inputs["noise_var"] = read_noise(noise, "mean", mean.shape, dtype)
    if held_out or own_test is not None:
        test = other_rows(model, key, n).moments() if own_test is None else own_test(model)
        reason = f"X has shape {X.shape} and mean {mean.shape}"
        require_moments("test", test, X.shape[1], mean.shape[1:], reason)
        inputs["test"] = test.astype(dtype)
    return inputs


def _draw(numbers: Array, arguments: tuple[Array, list, PyTree], program: Program) -> Inputs:
    key, consts, leaves = arguments
    return jax.vmap(lambda i: program(consts, jax.random.fold_in(key, i), leaves))(numbers)


_sampling_stage = lru_cache(maxsize=_SAMPLERS_KEPT)(partial(make_stage, _draw))


class Sampler(NamedTuple):
    """A model's draw as it was traced, and the arrays that it reads."""

    program: Program
    key: Array
    consts: list
    leaves: dict[int, PyTree]

    @property
    def arguments(self) -> tuple[Array, list, PyTree]:
        return self.key, self.consts, self.leaves

    def stage(self, mesh: Mesh | None) -> jax.stages.Wrapped:
        """Maps the draws' numbers and `arguments` to their inputs."""
        return _sampling_stage(mesh, self.program)

    def outline(self) -> Inputs:
        """The shapes of a batch of one draw."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), self.program.out
        )


def read_model(key: Array, model: Model, n: int | None, test: TestLike) -> tuple[Sampler, object]:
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
    held_out = test is None and holds_rows_out(model)
    test_of = methodcaller("moments") if test is None else test if callable(test) else None
    own_test = test_of if hasattr(model, "draw") and not held_out else None
    leaves, structure = jax.tree.flatten(model)

    def draw(key: Array, numbers: dict[int, PyTree]) -> Inputs:
        rebuilt = jax.tree.unflatten(structure, [numbers.get(i, x) for i, x in enumerate(leaves)])
        return _draw_one(rebuilt, key, n, own_test, held_out)

    # As arguments, a pytree's Python numbers can change without a new compilation, as arrays can.
    numbers = {i: x for i, x in enumerate(leaves) if isinstance(x, np.floating | float)}
    program, consts = trace_program(draw, key, numbers)
    sampler = Sampler(program, key, consts, numbers)
    return sampler, None if held_out or own_test else test_of(model) if test_of else test

"""The wrapper of every public function's compiled core."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from jaxridge._core.checks import is_traced, poison, require_values, values_are_good
from jaxridge._core.fallbacks import Deepening
from jaxridge._core.sharding import on_any_mesh
from jaxridge._core.types import Inputs, PyTree
from jaxridge._data.absent import (
    counted_on_host,
    map_rows,
    may_have_absent_rows,
    remember_rows,
    weights_of,
    without_absent_rows,
)


def _first_array(result: PyTree) -> Array:
    return jax.tree.leaves(result)[0]


def checked[T](
    *static: str,
    undefined: str | None = None,
    shown: str | None = None,
    spoil: Callable[[PyTree, Array], PyTree] = poison,
    witness: Callable[[PyTree], Array] = _first_array,
    may_be_empty: bool = False,
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Jit a function of keyword arguments, so that bad values raise, or under a trace give NaN.

    The test runs on the device beside the work; the host looks for the cause only if it fails.
    Rows of weight zero reach neither the test nor the function, except as `Rows.unaltered()`.

    Args:
        static: The arguments that are not arrays.
        undefined: The error for NaN from good concrete input.
        shown: An input whose bad values all reach the result, which is tested in its place.
        spoil: Puts NaN into the result. Where there is a `lam` it enters through that instead,
            so that a bad entry of a grid spoils only itself.
        witness: The part of the result that is NaN if a fallback was left out.
        may_be_empty: Whether the test on the device passes `weights` that are all zero.
    """

    def decorate(core: Callable[..., T]) -> Callable[..., T]:
        def arrays_of(inputs: Inputs) -> Inputs:
            return {name: x for name, x in inputs.items() if name not in (*static, "masked")}

        def run(inputs: Inputs) -> tuple[T, Array, Array]:
            inputs = without_absent_rows(inputs) if inputs.pop("masked") else inputs
            arrays = arrays_of(inputs)
            lam = arrays.pop("lam", None)
            if may_be_empty and arrays["weights"] is not None:
                arrays["weights"] = jnp.where(arrays["weights"] == 0, 1, arrays["weights"])
            if lam is None:
                result = core(**inputs)
                good = values_are_good(**(arrays | {shown: result} if shown else arrays))
                result = spoil(result, good)
            else:
                each = values_are_good(**arrays) & jnp.isfinite(lam) & (lam >= 0)
                result, good = core(**{**inputs, "lam": poison(lam, each)}), each.all()
            if undefined:
                good &= values_are_good(result=result)
            return remember_rows(result, inputs), good, witness(result)

        def run_anywhere(inputs: Inputs) -> tuple[T, Array, Array]:
            return on_any_mesh(lambda arrays: run(inputs | arrays))(arrays_of(inputs))

        compiled = Deepening(run_anywhere, (*static, "masked"))

        @functools.wraps(core)
        def call(**inputs: PyTree) -> T:
            masked, arrays = may_have_absent_rows(inputs), arrays_of(inputs)

            def diagnose() -> None:
                weights = weights_of(inputs) if masked else None
                require_values(**map_rows(lambda _, rows: counted_on_host(rows, weights), arrays))

            result, good = compiled(inputs | {"masked": masked}, diagnose)
            if not (isinstance(good, Tracer) or good or is_traced(arrays)):
                raise ValueError(undefined or "the input is too large for its precision")
            return result

        return call

    return decorate

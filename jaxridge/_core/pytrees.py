"""What all results and models share: they are frozen pytrees that print as a short summary."""

import dataclasses
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import numpy as np


def static_field(**options: Any) -> Any:
    """Part of a pytree's structure rather than a leaf."""
    return dataclasses.field(metadata={"role": "static"}, **options)


def hidden_field(**options: Any) -> Any:
    """A leaf that the summary leaves out."""
    return dataclasses.field(repr=False, **options)


def label_field(default: None = None) -> Any:
    """Neither leaf nor structure, so a transformation resets it rather than maps or compares it."""
    return dataclasses.field(default=default, repr=False, metadata={"role": "label"})


def has_value(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic) and not isinstance(x, jax.core.Tracer)


def describe(value: Any) -> str:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return repr(value)
    if value.shape == () and has_value(value) and isinstance(value.dtype, np.dtype):
        return f"{value.item():.6g}" if value.dtype.kind == "f" else str(value.item())
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"


def summary(self: Any, *names: str) -> str:
    names = names or tuple(field.name for field in dataclasses.fields(self) if field.repr)
    listed = ", ".join(f"{name}={describe(getattr(self, name))}" for name in names)
    return f"{type(self).__name__}({listed})"


def _or_summary(own_repr: Callable[[Any], str]) -> Callable[[Any], str]:
    """JAX also fills pytrees with shapes, axes or None, which a class's own form may not read."""

    def either(self: Any) -> str:
        try:
            return own_repr(self)
        except (AttributeError, IndexError, TypeError, ValueError):
            return summary(self)

    return either


def set_fields[T](instance: T, **values: object) -> T:
    """Fill a frozen instance, from its own `__init__`."""
    vars(instance).update(values)
    return instance


@dataclass_transform(
    frozen_default=True, field_specifiers=(hidden_field, static_field, label_field)
)
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree, printed by `summary` unless it says how.

    An `__init__` of its own, which checks its arguments, is not run when JAX rebuilds it.
    """
    own_init = "__init__" in vars(cls)
    printer: Any = summary if cls.__repr__ is object.__repr__ else _or_summary(cls.__repr__)
    cls.__repr__ = printer  # type: ignore[method-assign]
    made: Any = dataclasses.dataclass(frozen=True, repr=False, eq=False, init=not own_init)(cls)
    leaves, static, labels = (
        [field.name for field in dataclasses.fields(made) if field.metadata.get("role") == role]
        for role in (None, "static", "label")
    )
    if not own_init:
        return jax.tree_util.register_dataclass(made, leaves, static, labels)

    def flatten(x: T) -> tuple[list, tuple]:
        keyed = [(jax.tree_util.GetAttrKey(name), getattr(x, name)) for name in leaves]
        return keyed, tuple(getattr(x, name) for name in static)

    def rebuild(structure: Any, values: Any) -> T:
        return set_fields(
            object.__new__(made), **dict(zip(static + leaves, (*structure, *values), strict=True))
        )

    jax.tree_util.register_pytree_with_keys(made, flatten, rebuild)
    return made

"""What all results share: they are frozen pytrees that print as a short summary."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxridge._checks import static_field

T = TypeVar("T")


def describe(value: Any) -> str:
    if not isinstance(value, jax.Array | np.ndarray):
        return repr(value)
    if value.ndim == 0 and not isinstance(value, jax.core.Tracer):
        return f"{value.item():.6g}" if value.dtype.kind == "f" else str(value.item())
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"


def summary(self: Any, *names: str) -> str:
    names = names or tuple(field.name for field in dataclasses.fields(self) if field.repr)
    listed = ", ".join(f"{name}={describe(getattr(self, name))}" for name in names)
    return f"{type(self).__name__}({listed})"


def hidden_field(**options: Any) -> Any:
    """A leaf that the summary leaves out."""
    return dataclasses.field(repr=False, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(hidden_field, static_field))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree, printed by `summary` unless it says how."""
    if "__repr__" not in vars(cls):
        cls.__repr__ = summary  # type: ignore[method-assign]
    return jax.tree_util.register_dataclass(
        dataclasses.dataclass(frozen=True, repr=False, eq=False)(cls)
    )

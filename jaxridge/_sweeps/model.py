"""What a sweep asks of a model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import NamedTuple, Protocol

from jax import Array

from jaxridge._core.checks import as_array
from jaxridge._core.types import ArrayLike
from jaxridge._data.rows import Rows
from jaxridge._estimates.moments import Moments


class Model(Protocol):
    """A population to draw training sets from.

    It may also have `draw(key) -> Model`, which a sweep calls first for every draw.
    """

    @property
    def noise_var(self) -> ArrayLike | Callable[[Array, Array], ArrayLike]:
        """A scalar, one per target, or a function of `(X, mean)`."""

    def sample(self, key: Array, n: int) -> tuple[Array, Array, Array]:
        """`X`, `y` and `mean`, which is E[y | x] at the rows."""

    def moments(self) -> Moments:
        """The population."""


class Sample(NamedTuple):
    """Rows without their noise, and with no digits lost to an offset."""

    X: Rows
    mean: Rows
    noise_var: ArrayLike

    def moments(self) -> Moments:
        found = Moments.from_samples(self.X.values, self.mean.values, noise_var=self.noise_var)
        centre_x, centre_y = (
            centre if origin is None else origin.reshape(centre.shape).at[1].add(centre.sum(0))
            for centre, origin in (
                (found.centre_x, self.X.origin),
                (found.centre_y, self.mean.origin),
            )
        )
        return replace(found, centre_x=centre_x, centre_y=centre_y)


def plain_sample(model: Model, key: Array, n: int) -> Sample:
    X, _, mean = model.sample(key, n)
    X, mean = as_array("X", X), as_array("mean", mean)
    noise = model.noise_var(X, mean) if callable(model.noise_var) else model.noise_var
    return Sample(Rows(X), Rows(mean), noise)


def training_sample(model: Model, key: Array, n: int) -> Sample:
    """The rows of `model.sample`. This package's models may have a more exact way to them."""
    return getattr(model, "_training_sample", partial(plain_sample, model))(key, n)


def holds_rows_out(model: Model) -> bool:
    """Whether a sweep tests on its `other_rows` by default."""
    return getattr(model, "_holds_rows_out", False)


def other_rows(model: Model, key: Array, n: int) -> Sample:
    """Those that `training_sample` leaves, for a model that `holds_rows_out`."""
    return methodcaller("_other_rows", key, n)(model)


def full_width(model: Model) -> int | None:
    """If its first p columns are to be scaled as a model of width p would be, its own width."""
    return getattr(model, "_full_width", None)


# A population, a function from the drawn model to one, or None for the model's own.
type TestLike = Moments | Callable[[Model], Moments] | None

"""Read any result as a table over (n, p, λ), and lay axes out for it."""

from typing import NamedTuple, Self

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from jaxridge._core.types import ArrayLike, Shape
from jaxridge._risk.errors import Errors
from jaxridge._sweeps.results import GridErrors
from jaxridge._sweeps.summary import Summary
from jaxridge._sweeps.tally import Tally

AXIS_NAMES = {"p": "number of features p", "n": "training rows n", "p/n": "p / n", "lam": "λ"}


def axes_or_new(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


class Landscape(NamedTuple):
    """A result and its labels. An n or a p of 0 is not known."""

    result: Errors | Summary
    ns: np.ndarray
    ps: np.ndarray
    lams: np.ndarray

    @classmethod
    def of(cls, result: Errors | Summary, lams: ArrayLike | None, n: int | None = None) -> Self:
        if not isinstance(result, Errors | Summary):
            raise ValueError(
                f"result must come from errors, a sweep or its summary, not {type(result).__name__}"
            )
        if not isinstance(result, GridErrors | Summary):
            return cls(result, np.zeros(1), np.zeros(1), read_grid_of_lams(lams, result.test.shape))
        own = result.lams if isinstance(result, Summary) else result.labelled_lams(lams)
        ns = result.ns or [result.n or n or 0]
        return cls(result, np.array(ns), np.array(result.ps), np.asarray(own, float))

    @property
    def draws(self) -> int:
        """How many there still are."""
        if isinstance(self.result, Summary):
            return int(self.result.test.count)
        return len(self.result.test) if "draw" in getattr(self.result, "dims", ()) else 1

    def _table(self, values: ArrayLike, leading: int) -> np.ndarray:
        shape = leading, len(self.ns), len(self.ps), len(self.lams), -1
        return np.asarray(values, float).reshape(shape).sum(-1)

    def like(self, other: Errors, name: str) -> np.ndarray:
        """A field of errors without draws on the same grid, `(n, p, λ)`."""
        size = (
            self.result.test.min.size
            if isinstance(self.result, Summary)
            else self.result.test.size // self.draws
        )
        if not isinstance(other, Errors) or other.test.size != size:
            raise ValueError("theory must be asymptotic_errors on the result's own n, ps and lams")
        return self._table(getattr(other, name), 1)[0]

    def mean(self, name: str) -> np.ndarray:
        field = getattr(self.result, name)
        return self._table(
            field.mean
            if isinstance(field, Tally)
            else np.mean(field, 0)
            if self.draws > 1
            else field,
            1,
        )[0]

    def quantiles(self, name: str, q: list[float]) -> np.ndarray:
        field = getattr(self.result, name)
        if not isinstance(self.result, Summary):
            return np.quantile(self._table(field, self.draws), q, axis=0)
        if "target" in self.result.dims:
            raise ValueError(
                "a summary's quantiles cannot be summed over targets: use statistic='mean', band=0"
            )
        return self._table(field.quantile(q), len(q))

    def central(self, name: str, statistic: str) -> np.ndarray:
        if statistic not in ("mean", "median"):
            raise ValueError(f"statistic must be 'mean' or 'median', not {statistic!r}")
        return self.mean(name) if statistic == "mean" else self.quantiles(name, [0.5])[0]

    def described(self, statistic: str) -> str:
        """How the draws were reduced, if they were."""
        if self.draws > 1:
            return f"{statistic} of {self.draws:,} draws"
        own, draws = (getattr(self.result, name, None) for name in ("statistic", "draws"))
        return f"{own} of {len(draws):,} draws" if own and draws else ""

    def place(self, name: str, value: float | None) -> int:
        """Of an n or a p, or of the λ nearest to `value`."""
        values = getattr(self, name + "s")
        if value is None and len(values) > 1:
            raise ValueError(
                f"the result has {len(values)} values of {name}: choose one with {name}="
            )
        if value is None:
            return 0
        if name == "lam":
            gaps = np.abs(np.log(np.maximum(values, 1e-300)) - np.log(max(value, 1e-300)))
            return int(gaps.argmin())
        if value not in values:
            raise ValueError(f"{name} is {value}, but the result has {name} in {values.tolist()}")
        return values.tolist().index(value)


class Line(NamedTuple):
    """One line through a table of cells."""

    x: np.ndarray
    places: tuple  # in a table's last three axes; the one for λ is kept unless it is x
    along: str
    title: str
    interpolation: float | None  # the x at which p = n

    @classmethod
    def through(
        cls, cells: Landscape, x: str | None, n: int | None, p: int | None, has_lam: bool
    ) -> Self:
        given = dict(n=n, p=p, lam=0 if has_lam else None)
        free = [
            name for name, at in given.items() if at is None and len(getattr(cells, name + "s")) > 1
        ]
        if x not in (None, *AXIS_NAMES):
            raise ValueError(f"x must be one of {list(AXIS_NAMES)}, not {x!r}")
        along = x if x in given else (free or ["p" if has_lam else "lam"])[0]
        if len(free) > 1 and x is None:
            raise ValueError(f"the result varies in {' and '.join(free)}: fix all of them but one")
        if given[along] is not None and along != "lam" and len(getattr(cells, along + "s")) > 1:
            raise ValueError(f"{along} is fixed, which leaves nothing to put on the axis")
        order = np.argsort(getattr(cells, along + "s"))
        row, column = (order if name == along else cells.place(name, given[name]) for name in "np")
        ns, ps = cells.ns[row], cells.ps[column]
        if x == "p/n" and not np.all(ns):
            raise ValueError("this result lost its n in a JAX transformation: pass n=")
        values = ps / ns if x == "p/n" else getattr(cells, along + "s")[order]
        fixed = [
            f"{name} = {size:,}" for name, size in (("n", ns), ("p", ps)) if name != along and size
        ]
        meets = dict(n=ps, p=ns, lam=None)[along] if x != "p/n" else 1
        inside = meets is not None and values.min() < meets < values.max()
        places = row, column, order if along == "lam" else slice(None)
        return cls(
            values,
            places,
            x or along,
            ", ".join(fixed),
            np.asarray(meets).item() if inside else None,
        )

    def label(self, ax: Axes, title: str = "") -> None:
        ax.set(xlabel=AXIS_NAMES[self.along], title=", ".join(filter(None, [self.title, title])))
        if self.along == "lam":
            scale_for_lams(ax, self.x)
        elif is_geometric(self.x):
            ax.set_xscale("log")
            plain_log_ticks(ax.xaxis, self.x.min(), self.x.max())
        elif self.along != "p/n":
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        if self.interpolation is not None and all(x.get_label() != "p = n" for x in ax.lines):
            ax.axvline(self.interpolation, color="0.5", lw=0.8, ls=":", label="p = n", zorder=0)


def read_grid_of_lams(lams: ArrayLike | None, shape: Shape) -> np.ndarray:
    if lams is None or np.ndim(lams) != 1 or np.shape(lams) != shape[:1]:
        raise ValueError(
            f"pass lams=, the grid of λ that leads the result's shape {shape}"
            + ("" if lams is None else f", not one of shape {np.shape(lams)}")
        )
    return np.asarray(lams, float)


def scale_for_lams(ax: Axes, lams: np.ndarray) -> None:
    if lams.min() > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=lams[lams > 0].min(initial=1))
    ax.set_xlabel("λ")


def is_geometric(sizes: np.ndarray) -> bool:
    """Whether a log axis spreads them more evenly."""
    sizes = np.unique(sizes)
    if len(sizes) < 3 or sizes[0] <= 0:
        return False
    linear, logarithmic = (np.diff(x).max() / np.ptp(x) for x in (sizes, np.log(sizes)))
    return logarithmic < linear


def plain_log_ticks(axis: Axis, low: float, high: float) -> None:
    """Plain numbers, of which there are a few however short the range is."""
    decades = np.log10(high / low)
    steps = (1,) if decades > 2.5 else (1, 2, 5) if decades > 1 else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps) if decades > 0.5 else MaxNLocator(5))
    axis.set_minor_formatter(NullFormatter())
    if low > 1e-4 and high < 1e6:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))

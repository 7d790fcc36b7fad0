"""Errors along one line through a grid."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from jaxridge._core.types import ArrayLike
from jaxridge._risk.errors import Errors
from jaxridge._sweeps.summary import Summary
from jaxridge.plot.cells import Landscape, Line, axes_or_new, plain_log_ticks

_NAMES = {"train": "training error", "test": "test error"}
# A training error this far below the test error is on its way to zero, and leaves the plot.
_DEEPEST_TRAINING = 30


def _finish(ax: Axes, tests: list[np.ndarray], described: str) -> Axes:
    """The test errors, and what `ax` showed before, set the lower limit."""
    shown = np.concatenate([np.ravel(x) for x in tests])
    shown = shown[np.isfinite(shown) & (shown > 0)]
    ax.set(yscale="log", ylabel=", ".join(filter(None, ["mean squared error", described])))
    if len(shown):
        floor = min(shown.min() / _DEEPEST_TRAINING, getattr(ax, "_jaxridge_floor", np.inf))
        vars(ax)["_jaxridge_floor"] = floor
        ax.autoscale(axis="y")
        if ax.get_ylim()[0] < floor:
            ax.set_ylim(floor, 1.5 * ax.dataLim.ymax)
        plain_log_ticks(ax.yaxis, *ax.get_ylim())
    ax.legend(fontsize="small")
    return ax


def _columns(cells: Landscape, lam: object, test: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """The name of each curve, and its place among the λ at every point of `test`, `(x, λ)`."""
    curves = []
    for value in lam if isinstance(lam, list | tuple) else np.ravel(np.array(lam, object)):
        if isinstance(value, str) and value != "best":
            raise ValueError(f"lam may hold numbers and 'best', not {value!r}")
        if isinstance(value, str):
            curves.append(("best λ", np.nanargmin(test, 1)))
        else:
            place = cells.place("lam", None if value is None else float(value))
            curves.append((f"λ = {cells.lams[place]:.3g}", np.full(len(test), place)))
    return curves


def error_curves(
    result: Errors | Summary,
    *,
    p: int | None = None,
    lam: ArrayLike | Sequence[float | str] | None = None,
    n: int | None = None,
    x: str | None = None,
    lams: ArrayLike | None = None,
    statistic: str = "median",
    train: bool | None = None,
    theory: Errors | None = None,
    band: float = 0.8,
    spread: ArrayLike | None = None,
    label: str | None = None,
    color: ColorType | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Errors against whichever of n, p and λ is left free. Geometric sizes get a log axis.

    Args:
        result: A sweep, its mean, median or summary, or `errors` over `lams`.
        p: The model size to show.
        lam: The nearest λ is shown. A list gives a curve each, and `"best"` is the envelope of
            the lowest test error on the grid.
        n: The number of rows to show.
        x: `"n"`, `"p"`, `"p/n"` or `"lam"`.
        lams: The grid of λ, if the result does not carry it.
        statistic: `"median"` or `"mean"` over the draws.
        train: Whether to show the training error too. By default only beside a single curve.
        theory: `asymptotic_errors` on the same grid, drawn as lines through the result's points.
        band: The central share of the draws to shade, or 0 for none.
        spread: `error_spread` of one target, to shade one standard deviation over the noise.
        label: For the legend, as in matplotlib.
        color: As in matplotlib. By default each curve takes the next of the cycle.

    >>> result = ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4)
    >>> [line.get_label() for line in plot.error_curves(result, lam=[0.1, "best"]).lines]
    ['λ = 0.1', 'best λ']
    """
    cells = Landscape.of(result, lams, n)
    line = Line.through(cells, x, n, p, lam is not None)
    if not 0 <= band <= 1:
        raise ValueError(f"band must be a share between 0 and 1, not {band}")
    if spread is not None and (np.shape(spread) != cells.lams.shape or cells.ps.any()):
        raise ValueError(
            f"spread has shape {np.shape(spread)}, but goes with one target's errors over lams"
        )
    tests = cells.central("test", statistic)[line.places]
    curves: list = [("", None)] if line.along == "lam" else _columns(cells, lam, tests)
    names = ["train", "test"] if (len(curves) == 1 if train is None else train) else ["test"]
    ax, shown = axes_or_new(ax), list[np.ndarray]()

    def along(table: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
        table = table[..., *line.places]
        return table if columns is None else table[..., np.arange(len(columns)), columns]

    for (title, columns), name in itertools.product(curves, names):
        middle = along(cells.central(name, statistic), columns)
        words = [label, title * (len(curves) > 1), _NAMES[name] * (len(names) > 1)]
        shared = color is not None or len(curves) > 1
        style = "o" if theory is not None else "--" if shared and name == "train" else "-"
        own = "k" if color is None and title == "best λ" and len(curves) > 1 else color
        legend = ", ".join(filter(None, words)) or _NAMES[name]
        (drawn,) = ax.plot(line.x, middle, style, ms=3.5, color=own, label=legend)
        fill = partial(ax.fill_between, line.x, color=drawn.get_color(), alpha=0.18, lw=0)
        if theory is not None:
            limit = cells.like(theory, "test")[line.places]
            best = np.nanargmin(limit, 1) if title == "best λ" else columns
            ax.plot(line.x, along(cells.like(theory, name), best), lw=1.2, color=drawn.get_color())
        if band and cells.draws > 1:
            ends = along(cells.quantiles(name, [(1 - band) / 2, (1 + band) / 2]), columns)
            fill(*ends)
        if name == "test":
            shown.append(middle)
            if spread is not None:
                width = np.asarray(spread)[line.places[2]]
                fill(middle - width, middle + width, label="± 1 s.d. over the training noise")
    if theory is not None and all(x.get_label() != "theory" for x in ax.lines):
        ax.plot([], [], lw=1.2, color="0.4", label="theory")
    if (
        band
        and cells.draws > 1
        and not any("of draws" in x for x in ax.get_legend_handles_labels()[1])
    ):
        ax.fill_between([], [], color="0.5", alpha=0.25, lw=0, label=f"{band:.0%} of draws")
    line.label(ax, curves[0][0] * (len(curves) == 1))
    return _finish(ax, shown, cells.described(statistic))


def bias_variance(
    result: Errors,
    *,
    p: int | None = None,
    lam: float | str | None = None,
    n: int | None = None,
    x: str | None = None,
    lams: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The test error and its three parts. Draws are averaged, so that the parts still add up.

    Args:
        result: A sweep or its mean, or `errors` over `lams`.
        p: The model size to show.
        lam: The nearest λ is shown, or the `"best"` at each point.
        n: The number of rows to show.
        x: As in `error_curves`.
        lams: The grid of λ, if the result does not carry it.

    >>> lams = jnp.logspace(-3, 1, 9)
    >>> errors = ridge.errors(X, mean, lams, noise_var=0.01, test=population)
    >>> [line.get_label() for line in plot.bias_variance(errors, lams=lams).lines]
    ['test error', 'squared bias', 'variance', 'test noise']
    """
    if isinstance(result, Summary):
        raise ValueError("a summary keeps no split into bias and variance: use sweep")
    if np.iterable(lam) and not isinstance(lam, str):
        raise ValueError("lam must be one value here: error_curves takes a list")
    cells = Landscape.of(result, lams, n)
    line = Line.through(cells, x, n, p, lam is not None)
    parts = {name: cells.mean(name)[line.places] for name in ("test", "bias2", "variance", "noise")}
    title = ""
    if line.along != "lam":
        ((title, columns),) = _columns(cells, lam, parts["test"])
        parts = {name: x[np.arange(len(columns)), columns] for name, x in parts.items()}
    ax = axes_or_new(ax)
    ax.plot(line.x, parts["test"], color="C1", lw=2.5, label="test error")
    ax.plot(line.x, parts["bias2"], "C2-", label="squared bias")
    ax.plot(line.x, parts["variance"], "C4-", label="variance")
    ax.plot(line.x, parts["noise"], "k:", label="test noise")
    line.label(ax, title)
    return _finish(ax, [parts["test"] / 10], cells.described("mean"))

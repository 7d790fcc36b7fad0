"""Plots of results, on matplotlib. They need the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes. Errors of several targets
are summed, as in the paper.
"""

from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogFormatterSciNotation, MaxNLocator

from jaxridge._errors import Errors
from jaxridge._fitted import Fit
from jaxridge._grid_results import GridErrors
from jaxridge._summary import Summary
from jaxridge._tune import Tuned

__all__ = ["bias_variance", "coefficient_path", "error_curves", "heat_map", "tuning_trace"]

_COLOURS = {"train": "C0", "test": "C1"}
_NAMES = {"train": "training error", "test": "test error"}
_MOST_LEGEND_ENTRIES = 10


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


class _Cells(NamedTuple):
    """A result's errors as `(draws, len(ps), len(lams))`, or as a summary of such."""

    result: Errors | Summary
    ps: np.ndarray
    lams: np.ndarray

    @property
    def draws(self) -> int:
        if isinstance(self.result, Summary):
            return int(self.result.test.count)
        return len(self.result.test) if isinstance(self.result, GridErrors) else 1

    def values(self, name: str) -> np.ndarray:
        shape = self.draws, len(self.ps), len(self.lams), -1
        return np.asarray(getattr(self.result, name), float).reshape(shape).sum(-1)

    def quantiles(self, name: str, q: list[float]) -> np.ndarray:
        if not isinstance(self.result, Summary):
            return np.quantile(self.values(name), q, axis=0)
        if "target" in self.result.dims:
            raise ValueError(
                "a summary's quantiles cannot be summed over targets: sweep one target"
            )
        return np.asarray(getattr(self.result, name).quantile(q), float)


def _read_lams(lams: Any, shape: tuple[int, ...]) -> np.ndarray:
    if lams is None or np.ndim(lams) != 1 or np.shape(lams) != shape[:1]:
        raise ValueError(f"lams must be the grid of λ, (L,), that leads the result's shape {shape}")
    return np.asarray(lams, float)


def _read(result: Errors | Summary, lams: Any) -> _Cells:
    if isinstance(result, Summary):
        return _Cells(result, np.array(result.ps), np.asarray(result.lams, float))
    if isinstance(result, GridErrors):
        return _Cells(result, np.array(result.ps), np.asarray(result.labelled_lams(lams), float))
    return _Cells(result, np.zeros(1, int), _read_lams(lams, result.test.shape))


def _label_lams(ax: Axes, lams: np.ndarray) -> None:
    if lams.min() > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=lams[lams > 0].min(initial=1))
    ax.set_xlabel("λ")


def _cut(ax: Axes, cells: _Cells, p: int | None, lam: float | None) -> tuple[np.ndarray, tuple]:
    """Label the axes for one line through the grid; return its abscissae and its index."""
    if p is None and lam is None and len(cells.lams) == 1:
        lam = cells.lams[0]
    elif p is None and lam is None and len(cells.ps) == 1:
        p = cells.ps[0]
    if (p is None) == (lam is None):
        raise ValueError("give either p, to plot against λ, or lam, to plot against p")
    if lam is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            column = np.argmin(np.nan_to_num(np.abs(np.log(cells.lams / lam))))
        order = np.argsort(cells.ps)
        ax.set(xlabel="number of features p", title=f"λ = {cells.lams[column]:.3g}")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        return cells.ps[order], (..., order, column)
    if p not in cells.ps:
        raise ValueError(f"p is {p}, but the result has p in {cells.ps.tolist()}")
    _label_lams(ax, cells.lams)
    ax.set_title(f"p = {p}" if p else "")
    order = np.argsort(cells.lams)
    return cells.lams[order], (..., list(cells.ps).index(p), order)


def _label_errors(ax: Axes, largest: float) -> Axes:
    ax.set(yscale="log", ylabel="mean squared error")
    ax.yaxis.set_minor_formatter(LogFormatterSciNotation(minor_thresholds=(1.2, 0.4)))
    ax.autoscale_view()
    # An interpolating fit's training error would otherwise squeeze all else into a line.
    if ax.get_ylim()[0] < largest * 1e-4:
        ax.set_ylim(largest * 1e-4, 2 * ax.dataLim.ymax)
    ax.legend(fontsize="small")
    return ax


def error_curves(
    result: Errors | Summary,
    *,
    p: int | None = None,
    lam: float | None = None,
    lams: Any = None,
    band: float = 0.8,
    spread: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Training and test error against λ at one `p`, or against p at the λ nearest to `lam`.

    For a sweep or its summary, lines are medians, and bands hold the central `band` of the draws
    of X. For `errors` over `lams`, `(L,)`, pass `error_spread` of one target as `spread` to show
    one standard deviation over the training noise.

    >>> result = ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4)
    >>> plot.error_curves(result, lam=0.1).get_xlabel()
    'number of features p'
    """
    ax, cells = _axes(ax), _read(result, lams)
    x, index = _cut(ax, cells, p, lam)
    for name, colour in _COLOURS.items():
        low, middle, high = cells.quantiles(name, [(1 - band) / 2, 0.5, (1 + band) / 2])[index]
        ax.plot(x, middle, color=colour, label=_NAMES[name] + ", median" * (cells.draws > 1))
        if cells.draws > 1:
            ax.fill_between(
                x,
                low,
                high,
                color=colour,
                alpha=0.2,
                lw=0,
                label=f"{band:.0%} of {cells.draws:,} draws of X",
            )
    if spread is not None:
        if np.shape(spread) != cells.lams.shape or isinstance(result, GridErrors | Summary):
            raise ValueError(
                f"spread has shape {np.shape(spread)}, "
                "but it goes with `errors` of one target over lams"
            )
        width = np.asarray(spread)[None][index]
        label = "± 1 s.d. over the training noise"
        ax.fill_between(
            x, middle - width, middle + width, color=colour, alpha=0.2, lw=0, label=label
        )
    return _label_errors(ax, middle.min())


def bias_variance(
    result: Errors,
    *,
    p: int | None = None,
    lam: float | None = None,
    lams: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The test error and its three parts, along the line that `error_curves` would take.

    Several draws are averaged, so that the parts still add up.

    >>> lams = jnp.logspace(-3, 1, 9)
    >>> errors = ridge.errors(X, mean, lams, noise_var=0.01, test=population)
    >>> len(plot.bias_variance(errors, lams=lams).lines)
    4
    """
    if isinstance(result, Summary):
        raise ValueError("a summary keeps no split into bias and variance: use sweep")
    ax, cells = _axes(ax), _read(result, lams)
    x, index = _cut(ax, cells, p, lam)
    total = cells.values("test").mean(0)[index]
    ax.plot(
        x,
        total,
        color="C1",
        lw=2.5,
        label="test error" + f", mean of {cells.draws:,} draws of X" * (cells.draws > 1),
    )
    for name, label, style in (
        ("bias2", "squared bias", "C2-"),
        ("variance", "variance", "C4-"),
        ("noise", "test noise", "k:"),
    ):
        ax.plot(x, cells.values(name).mean(0)[index], style, label=label)
    return _label_errors(ax, total.min())


def heat_map(result: GridErrors | Summary, *, lams: Any = None, ax: Axes | None = None) -> Axes:
    """The median test error over (p, λ), with the best λ for each p traced. λ = 0 is left out.

    >>> result = ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4)
    >>> plot.heat_map(result).get_ylabel()
    'λ'
    """
    ax, cells = _axes(ax), _read(result, lams)
    (ps, rows), (lams, columns) = (np.unique(x, return_index=True) for x in (cells.ps, cells.lams))
    lams, columns = lams[lams > 0], columns[lams > 0]
    if min(len(ps), len(lams)) < 2:
        raise ValueError("a heat map needs at least two p and two positive λ")
    error = cells.quantiles("test", [0.5])[0][np.ix_(rows, columns)]

    def edges(x: np.ndarray) -> np.ndarray:
        return np.r_[1.5 * x[0] - x[1] / 2, (x[1:] + x[:-1]) / 2, 1.5 * x[-1] - x[-2] / 2]

    # The peak near p = n would take all the colours from the valley.
    least = error[error > 0].min()
    most = max(np.quantile(error, 0.9), 1.01 * least)
    norm = LogNorm(least, most)
    mesh = ax.pcolormesh(
        edges(ps), np.exp(edges(np.log(lams))), error.T, norm=norm, cmap="viridis_r"
    )
    label = f"test error, median of {cells.draws:,} draws of X" if cells.draws > 1 else "test error"
    bar = ax.figure.colorbar(mesh, ax=ax, label=label, extend="max")
    if most < 10 * least:
        bar.minorticks_off()
        bar.set_ticks(
            ticks := np.geomspace(least, most, 5).tolist(),
            labels=[f"{x:.3g}" for x in ticks],
        )
    row, column = np.unravel_index(error.argmin(), error.shape)
    ax.plot(ps, lams[error.argmin(1)], color="C3", label="best λ for each p")
    ax.plot(
        ps[row],
        lams[column],
        "*",
        color="C3",
        mec="white",
        ms=15,
        label=f"best: p = {ps[row]}, λ = {lams[column]:.2g}",
    )
    ax.set(xlabel="number of features p", ylabel="λ", yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(fontsize="small", loc="lower right")
    return ax


def coefficient_path(
    fit: Fit, lams: Any, *, names: Any = None, target: int = 0, ax: Axes | None = None
) -> Axes:
    """Each coefficient of one `target` against λ, from a fit over `lams`, `(L,)`.

    >>> lams = jnp.logspace(-3, 1, 9)
    >>> len(plot.coefficient_path(ridge.fit(X, y, lams), lams).get_legend().texts)
    5
    """
    ax, lams = _axes(ax), _read_lams(lams, fit.layout()[0])
    coef, order = np.asarray(fit.flat_coef())[:, :, target], np.argsort(lams)
    names = [f"x{j}" for j in range(coef.shape[1])] if names is None else list(names)
    if len(names) != coef.shape[1]:
        raise ValueError(f"there are {len(names)} names for {coef.shape[1]} coefficients")
    largest = np.argsort(-np.abs(coef).max(0))[:_MOST_LEGEND_ENTRIES]
    for j, name in enumerate(names):
        ax.plot(
            lams[order],
            coef[order, j],
            **(dict(label=name) if j in largest else dict(color="0.8", lw=0.7, zorder=1)),
        )
    ax.axhline(0, color="k", lw=0.5)
    _label_lams(ax, lams)
    ax.set_ylabel("coefficient")
    ax.legend(fontsize="small", ncols=2)
    return ax


def tuning_trace(tuned: Tuned, *, ax: Axes | None = None) -> Axes:
    """The scan of one `tune` call where its loss varies, the optimiser's steps, and the result.

    >>> plot.tuning_trace(ridge.tune(lambda lam: ridge.loo(X, y, lam))).get_ylabel()
    'loss'
    """
    if tuned.history is None or tuned.loss.ndim:
        raise ValueError(
            f"this takes the result of tuning one problem, but loss has shape {tuned.loss.shape}"
        )
    ax, (lams, losses, path, path_losses) = _axes(ax), (np.asarray(x, float) for x in tuned.history)
    lams, losses = lams[np.isfinite(losses)], losses[np.isfinite(losses)]
    changing = lams[1:][np.abs(np.diff(losses)) > 1e-3 * np.abs(losses[1:])]
    changing = np.r_[changing, [] if len(changing) and tuned.at_bound else path]
    shown = (lams >= changing.min() / 100) & (lams <= changing.max() * 30)
    ax.plot(lams[shown], losses[shown], ".-", color="0.6", label="scan")
    ax.plot(path, path_losses, "o", color="C0", ms=5, label=f"optimiser, {int(tuned.steps)} steps")
    outcome = (
        "at a bound" if tuned.at_bound else "converged" if tuned.converged else "not converged"
    )
    where = (
        f"λ = {float(tuned.lam):.3g}, "
        if np.shape(tuned.lam) == () and hasattr(tuned.lam, "dtype")
        else ""
    )
    ax.axhline(
        float(tuned.loss),
        color="C3",
        lw=1,
        ls="--",
        label=f"{where}loss {float(tuned.loss):.4g} ({outcome})",
    )
    ax.set(xscale="log", xlabel="λ" if where else "geometric mean of λ", ylabel="loss")
    ax.set_xlim(lams[shown][0], lams[shown][-1])
    if 0 < 10 * float(tuned.loss) < losses[shown].max():
        ax.set_yscale("log")
    ax.legend(fontsize="small")
    return ax

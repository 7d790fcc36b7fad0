"""The test error over a plane of the grid."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from jaxridge._core.types import ArrayLike
from jaxridge._sweeps.results import GridErrors
from jaxridge._sweeps.summary import Summary
from jaxridge.plot.cells import Landscape, Line, axes_or_new, is_geometric, plain_log_ticks


def _edges(x: np.ndarray, logarithmic: bool) -> np.ndarray:
    if logarithmic:
        return np.exp(_edges(np.log(x), False))
    return np.r_[1.5 * x[0] - x[1] / 2, (x[1:] + x[:-1]) / 2, 1.5 * x[-1] - x[-2] / 2]


def heat_map(
    result: GridErrors | Summary,
    *,
    p: int | None = None,
    n: int | None = None,
    x: str | None = None,
    lams: ArrayLike | None = None,
    statistic: str = "median",
    ax: Axes | None = None,
) -> Axes:
    """The test error over λ and p, or n, with the best λ for each traced. λ = 0 is left out.

    Args:
        result: A sweep, or its mean, median or summary.
        p: The model size to show, if n is to be on the axis.
        n: The number of rows to show.
        x: `"n"`, `"p"` or `"p/n"`.
        lams: The grid of λ, if the result does not carry it.
        statistic: `"median"` or `"mean"` over the draws.

    >>> result = ridge.sweep(key, model, n=30, ps=[1, 2], lams=[0.1, 1.0], draws=4)
    >>> plot.heat_map(result).get_ylabel()
    'λ'
    """
    cells = Landscape.of(result, lams, n)
    line = Line.through(cells, x, n, p, True)
    (sizes, rows), (grid, columns) = (np.unique(v, return_index=True) for v in (line.x, cells.lams))
    grid, columns = grid[grid > 0], columns[grid > 0]
    if line.along == "lam" or min(len(sizes), len(grid)) < 2:
        raise ValueError("a heat map needs at least two p or two n, and two positive λ")
    ax, error = (
        axes_or_new(ax),
        cells.central("test", statistic)[line.places][np.ix_(rows, columns)],
    )
    # The peak near p = n would take all the colours from the valley.
    least = error[error > 0].min()
    most = max(np.quantile(error, 0.9), 1.01 * least)
    edges = _edges(sizes, is_geometric(sizes)), _edges(grid, True)
    mesh = ax.pcolormesh(
        *edges, error.T, norm=LogNorm(least, most), cmap="viridis_r", rasterized=True
    )
    label = ", ".join(filter(None, ["test error", cells.described(statistic)]))
    plain_log_ticks(
        ax.figure.colorbar(mesh, ax=ax, label=label, extend="max").ax.yaxis, least, most
    )
    row, column = np.unravel_index(error.argmin(), error.shape)
    best = f"best: {line.along} = {sizes[row]:g}, λ = {grid[column]:.2g}"
    ax.plot(sizes, grid[error.argmin(1)], color="C3", label=f"best λ for each {line.along}")
    ax.plot(
        sizes[row], grid[column], "*", color="C3", mec="white", ms=15, label=best, clip_on=False
    )
    line.label(ax)
    ax.set(ylabel="λ", yscale="log")
    ax.legend(fontsize="small", loc="lower right")
    return ax

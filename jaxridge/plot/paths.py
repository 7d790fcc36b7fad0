"""Plots of a fit's path and of a search."""

from collections.abc import Iterable

import jax
import numpy as np
from matplotlib.axes import Axes

from jaxridge._core.types import ArrayLike
from jaxridge._estimates.fitted import Fit
from jaxridge._tuning.tune import Tuned
from jaxridge.plot.cells import axes_or_new, read_grid_of_lams, scale_for_lams

_MOST_LEGEND_ENTRIES = 10


def coefficient_path(
    fit: Fit,
    lams: ArrayLike,
    *,
    names: Iterable[str] | None = None,
    target: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient of one `target` against λ, from a fit over `lams`, `(L,)`.

    Args:
        fit: What `fit` gave for `lams`.
        names: One for each column. The legend shows the ten largest.
        target: Its place among several.

    >>> lams = jnp.logspace(-3, 1, 9)
    >>> len(plot.coefficient_path(ridge.fit(X, y, lams), lams).get_legend().texts)
    5
    """
    if not isinstance(fit, Fit):
        raise ValueError(f"fit must be a Fit, not {type(fit).__name__}")
    ax, lams = axes_or_new(ax), read_grid_of_lams(lams, fit.layout()[0])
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
    scale_for_lams(ax, lams)
    ax.set_ylabel("coefficient")
    ax.legend(fontsize="small", ncols=2)
    return ax


def tuning_trace(tuned: Tuned, *, ax: Axes | None = None) -> Axes:
    """The scan of one `tune` call around its minimum, the optimiser's steps, and the result.

    Args:
        tuned: The result of tuning one problem.

    >>> plot.tuning_trace(ridge.tune(lambda lam: ridge.loo(X, y, lam))).get_ylabel()
    'loss'
    """
    if not isinstance(tuned, Tuned):
        raise ValueError(f"tuned must come from tune, not be {type(tuned).__name__}")
    if tuned.history is None:
        raise ValueError("this result keeps no history: sweep_tune has none, so use tune")
    if tuned.loss.ndim:
        raise ValueError(f"this takes one problem, but the loss has shape {tuned.loss.shape}")
    ax, (lams, losses, path, path_losses) = (
        axes_or_new(ax),
        (np.asarray(x, float) for x in tuned.history),
    )
    lams, losses, loss = lams[np.isfinite(losses)], losses[np.isfinite(losses)], float(tuned.loss)
    values = np.concatenate([np.ravel(x) for x in jax.tree.leaves(tuned.lam)]).astype(float)
    lam = np.exp(np.log(values).mean())
    # From where the loss starts to move, to where it is far above the minimum or still again.
    changing = lams[1:][np.abs(np.diff(losses)) > 1e-3 * np.abs(losses[1:])]
    around = np.r_[changing, [] if len(changing) and tuned.at_bound else lam]
    shown = (lams >= around.min() / 100) & (lams <= around.max() * 30)
    ax.plot(lams[shown], losses[shown], ".-", color="0.6", label="scan")
    ax.plot(path, path_losses, "o", color="C0", ms=5, label=f"optimiser, {int(tuned.steps)} steps")
    outcome = (
        "at a bound" if tuned.at_bound else "converged" if tuned.converged else "not converged"
    )
    label = f"λ = {lam:.3g}, loss {loss:.4g} ({outcome})"
    ax.axvline(np.clip(lam, *lams[shown][[0, -1]]), color="C3", lw=1, ls="--", label=label)
    ax.set(xscale="log", xlabel="λ" if len(values) == 1 else "geometric mean of λ", ylabel="loss")
    ax.set_xlim(*lams[shown][[0, -1]])
    # The lower side of the valley sets the height, or a steep one would flatten it.
    sides = [losses[shown & side].max(initial=loss) - loss for side in (lams < lam, lams > lam)]
    depth = min(max(sides), 3 * min(sides)) if min(sides) > 1e-4 * abs(loss) else max(sides)
    if depth > 0:
        ax.set_ylim(loss - 0.1 * depth, loss + 1.1 * depth)
    ax.legend(fontsize="small")
    return ax

"""10⁹ cells of the paper's model in float32, summarised. An argument sets another size."""

import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from timing import duration, peak_memory, race, seconds, table

import jaxridge as ridge
from jaxridge._sweeps.cells import find_cells
from jaxridge._sweeps.sweep import read_sweep

MODEL = ridge.models.Polynomial(jnp.exp, degree=20, noise_var=0.1)
GRID = dict(n=20, ps=range(1, 21), lams=np.logspace(-6, 1, 64))
CELLS_PER_DRAW = 20 * 64


def summarise(draws):
    return ridge.sweep_summary(jax.random.key(0), MODEL, **GRID, draws=draws)


def kernel_alone(draws):
    """The same chunks on the same threads, but drawn beforehand and then thrown away."""
    options = None, None, "fit", None, None, None
    grid = read_sweep(jax.random.key(0), MODEL, 20, None, GRID["ps"], GRID["lams"], draws, *options)
    own = grid.source.reader(grid.schedule.chunk, None, True)(0)
    grid = grid._replace(source=SimpleNamespace(draws=grid.draws, reader=lambda *_: lambda _: own))
    return lambda: sum(count for _, count, _ in grid.runner(find_cells)(grid.starts))


if __name__ == "__main__":
    draws = int(float(sys.argv[1]) if len(sys.argv) > 1 else 1e9) // CELLS_PER_DRAW
    whole, memory = seconds(lambda: summarise(draws)), peak_memory()
    _, best = race(
        dict(summary=lambda: summarise(draws // 40), kernel=kernel_alone(draws // 40)), rounds=4
    )
    row = table(
        "A summarised sweep",
        "cells",
        "time, with compilation",
        "peak memory",
        "drawing and summarising, over the kernel's time",
    )
    row(
        f"{draws * CELLS_PER_DRAW:.0e}",
        duration(whole),
        f"{memory:.0f} MiB",
        f"{best['summary'] / best['kernel'] - 1:.0%}",
    )

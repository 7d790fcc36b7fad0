"""Compile the sweeps for an H100 on a machine without one, and count what they would do.

These are counts from the compiler, not timings. An argument names one job, and lists its kernels.
"""

import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from grid import SHAPES
from h100_report import compile_for_h100, count
from timing import table

import jaxridge as ridge

KEY, LAMS = jax.random.key(0), np.logspace(-6, 1, 64, dtype=np.float32)
PAPER = ridge.models.Polynomial(jnp.exp, degree=20, noise_var=0.1)
GRID = dict(n=20, ps=range(1, 21))
DRAWS = 2**20
H100_MEMORY = 60 * 2**30


def summary(key, lams):
    return ridge.sweep_summary(key, PAPER, **GRID, lams=lams, draws=DRAWS)


def grid_job(name, draws):
    _, n, ps, _ = SHAPES[name]
    test = ridge.models.Linear(jnp.ones(max(ps)), 0.1).moments()

    def errors(lams, X, mean, test):
        return ridge.error_grid(X, mean, lams, ps=ps, noise_var=0.1, test=test)

    X, mean = (jax.ShapeDtypeStruct(x, np.float32) for x in ((draws, n, max(ps)), (draws, n)))
    return errors, (LAMS, X, mean, test), draws * len(ps) * len(LAMS)


def gradient(job, argument):
    errors, arguments, cells = job
    return jax.value_and_grad(lambda *x: errors(*x).test.mean(), argument), arguments, cells


def tuned(key):
    spectra = ridge.factor_sweep(key, PAPER, **GRID, draws=2**16)
    return ridge.tune(lambda lam: spectra.errors_at(lam).test.mean(0), jnp.ones(20)).lam


def jobs():
    """Each is a function, its arguments, and the number of cells."""
    small, mid = grid_job("small", 2**16), grid_job("mid", 2**14)
    slope = jax.value_and_grad(lambda key, lams: summary(key, lams).test.mean.sum(), 1)
    return {
        "sweep_summary, the paper's model": (summary, (KEY, LAMS), DRAWS * 20 * 64),
        "its mean, with the gradient in λ": (slope, (KEY, LAMS), DRAWS * 20 * 64),
        "error_grid, small": small,
        "error_grid, mid": mid,
        "mid, with the gradient in λ": gradient(mid, 0),
        "small, with the gradient in X": gradient(small, 1),
        "factor_sweep and tune, per (draw, p)": (tuned, (KEY,), 2**16 * 20),
    }


def solver_calls(counts):
    """Each with the shape of its result, whose first axis shows that it is batched."""
    calls = (
        re.match(r"cusolver_([a-z]+)\S* \(?f(?:32|64)(\[[\d,]*\])", key) for key in counts.launches
    )
    return ", ".join(sorted({f"{x[1]} {x[2]}" for x in calls if x}))


def main():
    columns = "job", "bytes a cell", "launches", "waits", "cells/s by the model", "solver calls"
    row = table("Counts for an H100, compiled on", *columns)
    for name, (function, arguments, cells) in jobs().items():
        if not name.startswith(tuple(sys.argv[1:]) or ""):
            continue
        with (
            mock.patch("jax.default_backend", return_value="gpu"),
            mock.patch("jaxridge._sweeps.running.schedule.device_memory", return_value=H100_MEMORY),
            mock.patch("jaxridge._core.memory.device_memory", return_value=H100_MEMORY),
        ):
            counts = count(compile_for_h100(function, *arguments))
        totals = counts.moved.total() / cells, counts.launches.total(), counts.waits
        speed = f"{cells / counts.seconds():.1e}"
        row(name, *(f"{x:,.0f}" for x in totals), speed, solver_calls(counts))
        if sys.argv[1:]:
            print(counts.table(cells, 25))


if __name__ == "__main__":
    main()

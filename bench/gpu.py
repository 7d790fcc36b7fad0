"""The sweep on an accelerator, beside two baselines on the same card.

`--dry-run` shrinks everything, to check this script on a CPU.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from billion import CELLS_PER_DRAW, summarise
from grid import SHAPES, literal, ours, problem
from sweep_baselines import spectral_numpy
from timing import duration, race, require_agreement, table

DRY_RUN = "--dry-run" in sys.argv
# Draws for jaxridge and the spectral baseline, and for the literal one.
DRAWS = dict(small=(16_000, 2000), mid=(1024, 64), large=(64, 4))
# The baselines compile once per p. They are timed on evenly spread p and scaled to all.
SIZES_TIMED = 2 if DRY_RUN else 8
# Per cell of the paper's model, roughly. `make gpu-compile` counts the last.
FLOPS, BYTES_STORED, BYTES_MOVED = 900, 12, 600


@jax.jit
def spectral_jax(X, mean, lams, noise_var, test):
    """The test error of `spectral_numpy` and its training error, for one p ≤ n."""
    n, p = X.shape[1:]
    xc, fc = X - X.mean(1, keepdims=True), (mean - mean.mean(1, keepdims=True))[..., None]
    d, V = jnp.linalg.eigh(xc.mT @ xc)
    c, r = V.mT @ (xc.mT @ fc), 1 / (d[..., None] + n * lams)
    M, z = c * r, d[..., None] * r
    cov, along = V.mT @ test.cov_x[:p, :p] @ V, (test.mean_x[:p] - X.mean(1, keepdims=True)) @ V
    train = (
        (fc**2).sum(1) + (c * M * (z - 2)).sum(1) + noise_var * (n - 1 + (z * (z - 2)).sum(1))
    ) / n
    bias = test.var_y + ((cov @ M - 2 * (V.mT @ test.cov_xy[:p, None])) * M).sum(1)
    spread = 1 / n + ((jnp.diagonal(cov, axis1=1, axis2=2)[:, None] + along**2) @ (z * r))[:, 0]
    return train, bias + (
        test.mean_y - mean.mean(1)[:, None] - (along @ M)[:, 0]
    ) ** 2 + noise_var * spread


def compare(row, name, dtype):
    draws, few = (2, 1) if DRY_RUN else DRAWS[name]
    X, mean, lams, ps, noise, test = problem(draws, *SHAPES[name][1:])
    on_cpu = spectral_numpy(X[:2], mean[:2], lams, ps, noise, test)[1]
    call = ours(jnp.asarray(X), jnp.asarray(mean), lams, ps, noise, test, dtype)
    error = require_agreement(call().test[:2], on_cpu, 1e-4 if dtype is np.float64 else 2e-2, name)
    X, mean, lams, test = jax.tree.map(lambda x: jnp.asarray(x, dtype), (X, mean, lams, test))
    some = [ps[(2 * i + 1) * len(ps) // (2 * SIZES_TIMED)] for i in range(SIZES_TIMED)]
    designs = [X[..., :p] for p in some]

    def spectral():
        return [jax.block_until_ready(spectral_jax(x, mean, lams, noise, test)) for x in designs]

    with jax.default_matmul_precision("highest"):
        require_agreement(spectral()[0][1][:2], on_cpu[:, some[0] - 1], 1e-3, "the spectral port")
        _, best = race(
            dict(
                ours=call,
                spectral=spectral,
                literal=literal(X[:few], mean[:few], lams, some, noise, test),
            ),
            rounds=2,
        )
    scale = len(ps) / len(some) / best["ours"]
    ratios = best["spectral"] * scale, best["literal"] * scale * draws / few
    row(
        name,
        dtype.__name__,
        draws,
        duration(best["ours"]),
        *(f"{x:.1f}×" for x in ratios),
        f"{error:.0e}",
    )


def ceilings():
    """Measured float32 flops and bytes per second."""
    size = 512 if DRY_RUN else 8192
    A = jax.random.normal(jax.random.key(0), (size, size), jnp.float32)
    product, copy = jax.jit(partial(jnp.matmul, precision="highest")), jax.jit(lambda x: x + 1)
    long = jnp.tile(A, (4, 1))
    _, best = race(dict(product=lambda: product(A, A), copy=lambda: copy(long)), rounds=2)
    return 2 * size**3 / best["product"], 2 * long.nbytes / best["copy"]


if __name__ == "__main__":
    if jax.default_backend() == "cpu" and not DRY_RUN:
        raise SystemExit("JAX finds no accelerator here.")
    cells = 10**5 if DRY_RUN else 10**9
    first, best = race(dict(sweep=lambda: summarise(cells // CELLS_PER_DRAW)), rounds=1)
    flops, bandwidth = ceilings()
    row = table(
        f"{cells:.0e} cells, summarised, float32",
        "warm",
        "first call",
        "arithmetic floor",
        "bandwidth floor: results",
        "working arrays",
    )
    floors = FLOPS / flops, BYTES_STORED / bandwidth, BYTES_MOVED / bandwidth
    row(duration(best["sweep"]), duration(first["sweep"]), *(duration(cells * x) for x in floors))

    row = table(
        "error_grid",
        "shape",
        "type",
        "draws",
        "jaxridge",
        "against spectral",
        "against literal",
        "error against the CPU in float64",
    )
    with jax.enable_x64(True):
        for dtype in (np.float32, np.float64):
            for name in DRAWS:
                compare(row, name, dtype)

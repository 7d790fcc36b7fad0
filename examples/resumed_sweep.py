"""A sweep that is interrupted and resumed. Chunks are saved with NumPy; any tool would do.

Usage: python examples/resumed_sweep.py [--small]
"""

import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxridge as ridge

total = 6_000 if "--small" in sys.argv else 100_000
key, model = jax.random.key(0), ridge.models.Polynomial(jnp.exp, degree=5, noise_var=0.1)
grid = dict(n=20, ps=range(1, 6), lams=jnp.logspace(-3, 1, 8))


def work(folder, pre_empted_after=total):
    """Files are named for the draw after their last, so the newest says where to go on."""
    done = max((int(path.stem) for path in folder.glob("*.npy")), default=0)
    print(f"starting at draw {done:,}")
    for chunk in ridge.sweep_chunks(key, model, **grid, draws=range(done, total)):
        with open(folder / "partial", "wb") as file:
            np.save(file, chunk.test)
        # Renamed once whole, so that a crash never leaves half a chunk behind.
        (folder / "partial").replace(folder / f"{chunk.draws.stop:012}.npy")
        if chunk.draws.stop >= pre_empted_after:
            return


with tempfile.TemporaryDirectory() as name:
    work(Path(name), pre_empted_after=total // 3)
    work(Path(name))
    saved = np.concatenate([np.load(path) for path in sorted(Path(name).glob("*.npy"))])

np.testing.assert_allclose(saved, ridge.sweep(key, model, **grid, draws=total).test, rtol=1e-3)
print(f"all {len(saved):,} draws equal those of an uninterrupted sweep")

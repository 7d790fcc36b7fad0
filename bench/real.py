"""Designs like real ones, beside the fastest plain way that is as accurate."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from sklearn.datasets import load_digits
from timing import duration, race, require_agreement, table

import jaxridge as ridge

LAMS = np.logspace(-6, 1, 20)
rng = np.random.default_rng(0)


def power_law(n, p):
    return rng.normal(size=(n, p)) / np.arange(1, p + 1)


def relu(width):
    """Features of digits, some of which never fire."""
    X = load_digits().data / 16
    return np.maximum(X @ rng.normal(size=(64, width)) / 8 - 0.3, 0)


def dummies(n, factors, levels):
    return np.hstack([np.eye(levels)[rng.integers(levels, size=n)] for _ in range(factors)])


def gram_fit(X, y, lam):
    """NumPy, in float64."""
    X, y = X - X.mean(0, dtype=float), y - y.mean(dtype=float)
    wide = X.shape[1] > len(X)
    A = X @ X.T if wide else X.T @ X
    A[np.diag_indices_from(A)] += len(X) * lam
    solved = scipy.linalg.solve(A, y if wide else y @ X, assume_a="pos")
    return solved @ X if wide else solved


@jax.jit
def svd_loo(X, y, lams):
    """JAX, in the data's precision."""
    U, s, _ = jnp.linalg.svd(X - X.mean(0), full_matrices=False)
    kept, y = s**2 / (s**2 + len(X) * lams[:, None]), y - y.mean()
    return (((y - (kept * (y @ U)) @ U.T) / (1 - 1 / len(X) - kept @ U.T**2)) ** 2).mean(1)


if __name__ == "__main__":
    row = table("Real designs", "design", "type", "job", "jaxridge", "first call", "plain", "ratio")
    designs = {
        "power law, 400 × 20,000": power_law(400, 20_000),
        "power law, 10,000 × 400": power_law(10_000, 400),
        "ReLU, 1,797 × 256": relu(256),
        "dummies, 20,000 × 200": dummies(20_000, 10, 20),
    }
    for name, design in designs.items():
        truth = design @ rng.normal(size=design.shape[1]) + 0.1 * rng.normal(size=len(design))
        for dtype in (np.float32, np.float64):
            with jax.enable_x64(dtype is np.float64):
                X, y, lams = (x.astype(dtype) for x in (design, truth, LAMS))
                held = jax.device_put((X, y, lams))
                jobs = {
                    "fit": (
                        lambda x=held: ridge.fit(*x[:2], 1e-6).coef,
                        lambda x=(X, y): gram_fit(*x, 1e-6),
                    ),
                    "loo": (lambda x=held: ridge.loo(*x), lambda x=held: svd_loo(*x)),
                }
                for job, (ours, plain) in jobs.items():
                    first, best = race(dict(ours=ours, plain=plain), rounds=2, budget=1)
                    found, expected = (
                        X @ np.asarray(f()) if job == "fit" else f() for f in (ours, plain)
                    )
                    require_agreement(found, expected, 0.05 if dtype is np.float32 else 1e-4, name)
                    times = map(duration, (best["ours"], first["ours"], best["plain"]))
                    row(name, dtype.__name__, job, *times, f"{best['plain'] / best['ours']:.1f}×")

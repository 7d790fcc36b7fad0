"""Random ReLU features on handwritten digits against their number, and their kernel's limit.

The digits are those of Alpaydin and Kaynak (1998), as scikit-learn ships them.

Usage: python examples/digits_features.py [--small]
"""

import sys
from pathlib import Path

import jax
import numpy as np
from sklearn.datasets import load_digits

import jaxridge as ridge
from jaxridge import plot

n, draws = (30, 4) if "--small" in sys.argv else (300, 10)
X, digit = load_digits(return_X_y=True)
X, Y, lams = (X - X.mean(0)) / X.std(), np.eye(10)[digit], np.logspace(-8, -1, 29)
ps = np.unique(np.rint(n * np.geomspace(1 / 30, 30, 31)).astype(int))
model = ridge.models.Features(ridge.models.Table(X, Y), width=ps[-1])
result = ridge.sweep(jax.random.key(0), model, n=n, ps=ps, lams=lams, draws=draws)

# Infinitely many features have the arc-cosine kernel.
lengths = np.linalg.norm(X, axis=1) / 8
angle = np.arccos(np.clip(X @ X.T / 64 / np.outer(lengths, lengths), -1, 1))
K = np.outer(lengths, lengths) * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi)
rng, errors = np.random.default_rng(0), []
for _ in range(draws):
    train, test = np.split(rng.permutation(len(X)), [n])
    fit = ridge.fit(ridge.Kernel(K[np.ix_(train, train)]), Y[train], lams)
    errors.append((fit.residuals(K[np.ix_(test, train)], Y[test]) ** 2).mean(1).sum(1))
limit = np.median(errors, 0).min()

median = result.median().test.sum(2)
peak = ps[median[:, 0].argmax()]
print(f"The peak is at p = {peak} for n = {n}. At p = {ps[-1]} the best error is", end=" ")
print(f"{median[-1].min():.3f}, and the kernel's is {limit:.3f}")
assert peak == n and abs(median[-1].min() / limit - 1) < 0.15

ax = plot.error_curves(result, lam=[1e-8, 1e-5, "best"])
ax.axhline(limit, color="C3", ls="--", lw=1, label="kernel, best λ")
ax.set_ylim(bottom=0.85 * limit)
ax.legend(fontsize="small")
ax.figure.set_size_inches(6, 3.8)
Path("figures").mkdir(exist_ok=True)
ax.figure.savefig("figures/digits_features.png", dpi=100)

"""Risk against p/n, ridgeless and tuned, with the random-matrix limit through the points.

After Hastie, Montanari, Rosset and Tibshirani (2022). The truth is linear in 1,000 isotropic
columns, of which a model sees the first p. Their bias averages over the columns that it omits.
`bias2` is given all of X, so those count as bias here, and it peaks at p = n as the variance does.

Usage: python examples/risk_against_ratio.py [--small]
"""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxridge as ridge
from jaxridge import plot

n, draws = (30, 20) if "--small" in sys.argv else (100, 50)
coef = np.arange(1, 10 * n + 1) ** -0.5
model = ridge.models.Linear(2 * coef / np.linalg.norm(coef), noise_var=0.5)
ps = np.unique(np.rint(n * np.geomspace(0.1, 10, 40)).astype(int))
lams = np.r_[0, np.logspace(-2, 1.5, 36)]

result = ridge.sweep(jax.random.key(0), model, n=n, ps=ps, lams=lams, draws=draws)
limit = ridge.asymptotic_errors(model.moments(), lams, n=n, ps=ps)

gap = np.abs(result.mean().test.min(1) / limit.test.min(1) - 1).max()
print(f"With the best λ, the mean of {draws} draws is within {gap:.1%} of the limit at every p")
assert gap < 0.1

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
plot.error_curves(
    result, lam=[0, 0.1, "best"], x="p/n", statistic="mean", theory=limit, band=0, ax=left
)
plot.bias_variance(result, lam=0, x="p/n", ax=right)
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/risk_against_ratio.png", dpi=100)

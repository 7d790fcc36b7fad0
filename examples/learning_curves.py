"""Risk against n. More data can hurt, unless λ is tuned; and a scaling law in 100,000 columns.

The first is after Nakkiran, Venkat, Kakade and Ma (2021).

Usage: python examples/learning_curves.py [--small]
"""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxridge as ridge
from jaxridge import plot

small, key = "--small" in sys.argv, jax.random.key(0)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")

p, lams = 20 if small else 100, np.logspace(-4, 1, 51)
model = ridge.models.Linear(np.full(p, p**-0.5), noise_var=0.25)
result = ridge.sweep(key, model, ns=range(2, 3 * p), ps=[p], lams=lams, draws=50)
mean = result.mean()
print(f"At λ = 1e-4 the risk peaks at n = {mean.ns[mean.test[:, 0, 0].argmax()]}, for p = {p}")
assert (np.diff(mean.best().test[::5]) < 0).all()
plot.error_curves(result, lam=[1e-4, 1e-2, 1, "best"], statistic="mean", ax=left)

# Variances fall as 1/j^1.5 and every coefficient is 1, so the risk falls as 1/√n.
p, most = (2000, 64) if small else (100_000, 512)
model = ridge.models.Linear(np.ones(p), cov_x=np.arange(1, p + 1) ** -1.5)
ns, lams = np.rint(np.geomspace(8, most, 7)).astype(int), [0, 1e-2]
result = ridge.sweep(key, model, ns=ns, ps=[p], lams=lams, draws=6)
limit = ridge.asymptotic_errors(model.moments(), lams, n=ns)
slope = np.polyfit(np.log(ns), np.log(result.mean().test[:, 0, 0]), 1)[0]
print(f"With {p:,} power-law columns the ridgeless risk falls as n^{slope:.2f}")
assert -0.8 < slope < -0.4
plot.error_curves(result, lam=lams, statistic="mean", theory=limit, band=0, ax=right)

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/learning_curves.png", dpi=100)

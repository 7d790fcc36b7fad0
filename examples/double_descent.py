"""Double descent with random features, and how the best λ removes it. Saves a figure.

Usage: python examples/double_descent.py [--small]
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import jaxridge as ridge
from jaxridge import plot

n, draws = (12, 20) if "--small" in sys.argv else (40, 500)
model = ridge.models.RandomFeatures(jnp.ones(10) / 10**0.5, width=3 * n, noise_var=0.1)
result = ridge.sweep(
    jax.random.key(0), model, n=n, ps=range(1, 3 * n + 1), lams=jnp.logspace(-6, 1, 36), draws=draws
)

median = result.median().test
peak = median[:, 0].argmax()
print(f"At λ = 1e-6 the median test error peaks at p = {peak + 1} (n = {n}): {median[peak, 0]:.2f}")
print(f"With the best λ: {median[peak].min():.2f} there, {median[-1].min():.2f} at p = {3 * n}")
assert median[peak, 0] > 2 * median[-1, 0]

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
plot.error_curves(result, lam=1e-4, ax=left)
plot.heat_map(result, ax=right).set_title(f"Random ReLU features, n = {n}")
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/double_descent.png", dpi=90)

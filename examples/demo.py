"""Exact ridge errors for the paper's Section 3.4, random features and real data. Saves two figures.

Usage: python examples/demo.py [--small]
"""

import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

import jaxridge as ridge
from jaxridge import plot

DRAWS = 100 if "--small" in sys.argv else 10_000
FIGURES = Path("figures")
KEY = jax.random.key(0)


def section_3_4():
    model = ridge.models.Polynomial(lambda xi: jnp.exp(xi) - math.sinh(1), 20, noise_var=0.09)
    # The paper gives no draw. This one was selected because it shows all that the paper describes.
    xi = np.random.default_rng(0).uniform(-1, 1, (4000, 20))[284]
    X, mean = model.features(xi), model.f(xi)
    grid = dict(ps=range(1, 21), lams=[0.9], intercept="drop")

    @jax.jit
    def tune_lam(p, test):
        design = ridge.factor(jnp.where(jnp.arange(20)[None] < p, X, 0), intercept="drop")
        return ridge.tune(
            lambda lam: ridge.errors(design, mean, lam, noise_var=0.09, test=test).test,
            optimizer=optax.adam(0.1),
        )

    print(f"Section 3.4: n = 20, σ = 0.3, λ = 0.9; a selected draw, then {DRAWS:,} draws")
    print("case  best p     train      test   tuned λ  its test | commonest best p  median test")
    figure, axes = plt.subplots(2, 3, figsize=(14, 8), layout="constrained")
    for case, support, row in zip(("I", "II"), ((-1, 1), (1, 2)), axes, strict=True):
        test = model.moments(support)
        selected = ridge.error_grid(X[None], mean[None], noise_var=0.09, test=test, **grid)
        summary = ridge.sweep_summary(KEY, model, n=20, draws=DRAWS, test=test, **grid)
        p, commonest = int(selected.best().p[0]), np.bincount(summary.best.p).argmax()
        tuned = tune_lam(p, test)
        print(
            f"{case:4} {p:7} {selected.train[0, p - 1, 0]:9.6f} {selected.test[0, p - 1, 0]:9.6f}"
            f" {tuned.lam:9.4f} {tuned.loss:9.6f} | {commonest:16}"
            f" {summary.test.median[commonest - 1, 0]:12.6f}"
        )
        plot.error_curves(selected, ax=row[0]).axvline(p, color="k", lw=0.8, ls=":")
        row[0].set_title(f"Case {case}, tested on {list(support)}: the selected draw")
        plot.error_curves(summary, ax=row[1]).set_title(f"Case {case}: all draws, λ = 0.9")
        plot.tuning_trace(tuned, ax=row[2]).set_title(f"Case {case}: λ tuned by Adam at p = {p}")
    figure.savefig(FIGURES / "section_3_4.png", dpi=100)


def tuned_on_average():
    model = ridge.models.RandomFeatures(jnp.ones(10) / 10**0.5, 40, noise_var=0.25)
    spectra = ridge.factor_sweep(KEY, model, n=20, ps=range(1, 41), draws=DRAWS // 10)
    best = ridge.tune(lambda lam: spectra.errors_at(lam).test.mean(0), jnp.ones(40))

    ridgeless = np.median(spectra.errors_at(0).test, axis=0)
    print(f"\nRandom features: n = 20; one λ for each p, tuned on {DRAWS // 10:,} draws")
    print("   p   tuned λ  its mean test  median test at λ = 0")
    for p in (5, 10, 19, 30, 40):
        print(f"{p:4} {best.lam[p - 1]:9.4f} {best.loss[p - 1]:14.4f} {ridgeless[p - 1]:21.4f}")
    assert best.converged.all()


def diabetes():
    """From Efron, Hastie, Johnstone and Tibshirani (2004), as scikit-learn ships it."""
    X, y = load_diabetes(return_X_y=True)
    X = X[:, np.argsort(-np.abs(X.T @ (y - y.mean())))] / X.std(0)
    n, model, lams = 30, ridge.models.Table(X, y), np.logspace(-3, 2, 41)
    result = ridge.sweep(KEY, model, n=n, ps=range(1, 11), lams=lams, draws=DRAWS // 5)
    median = np.median(result.test, axis=0)
    row, column = np.unravel_index(median.argmin(), median.shape)
    p, lam = result.ps[row], lams[column]

    refits = []
    for draw in range(DRAWS // 50):
        numbers = ridge.models.Table(X, np.arange(len(X))).sample(jax.random.fold_in(KEY, draw), n)
        train = np.asarray(numbers[2], int)
        others = np.setdiff1d(range(len(X)), train)
        refit = Ridge(n * lam).fit(X[train, :p], y[train])
        refits.append(np.mean((refit.predict(X[others, :p]) - y[others]) ** 2))
    exact = np.asarray(result.test[: len(refits), row, column])
    gap = np.abs(exact / refits - 1).max()
    print(f"\nDiabetes: training sets of {n} rows, tested on the others; features by correlation")
    print(
        f"best p = {p}, λ = {lam:.3g}: median test error {median.min():.0f}, "
        f"against {y.var():.0f} for a constant"
    )
    print(
        f"exact {exact.mean():.2f}, plain refits {np.mean(refits):.2f} "
        f"over {len(refits)} draws; largest gap {gap:.0e}"
    )
    assert gap < 1e-4

    figure, axes = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")
    plot.heat_map(result, ax=axes[0]).set_title(f"Diabetes, n = {n}")
    plot.error_curves(result, p=p, ax=axes[1])
    axes[2].plot(refits, exact, ".")
    axes[2].axline((min(refits), min(refits)), slope=1, color="k", lw=0.5)
    axes[2].set(
        xlabel="test error of a scikit-learn refit", ylabel="exact test error", title="Draw by draw"
    )
    figure.savefig(FIGURES / "diabetes.png", dpi=100)


FIGURES.mkdir(exist_ok=True)
section_3_4()
tuned_on_average()
diabetes()
print(f"\nFigures are in {FIGURES}/")

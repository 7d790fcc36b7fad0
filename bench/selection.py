"""Choosing λ and fitting, NumPy in and out, in float64, beside scikit-learn and himalaya."""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import linear_model
from timing import duration, race, require_agreement, seconds, table

import jaxridge as ridge
from jaxridge.sklearn import Ridge, RidgeCV

SHAPES = [(440, 10, 1, 100), (20000, 500, 1, 100), (5000, 500, 500, 20), (1000, 5000, 1, 100)]


def data(n, p, q, count=1):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    y = X @ rng.normal(size=(p, q)) / p**0.5 + rng.normal(size=(n, q))
    return X, y[:, 0] if q == 1 else y, np.logspace(-2, 5, count)


def leave_one_out():
    row = table(
        "Leave-one-out",
        "(n, p, q, λ)",
        "jaxridge",
        "first call",
        "scikit-learn eigen",
        "svd",
        "ratio",
    )
    ratios = []
    for shape in SHAPES:
        X, y, alphas = data(*shape)
        models = {"ours": RidgeCV(alphas)}
        models |= {mode: linear_model.RidgeCV(alphas, gcv_mode=mode) for mode in ("eigen", "svd")}
        first, best = race(
            {name: lambda m=m, X=X, y=y: m.fit(X, y).coef_ for name, m in models.items()}
        )
        require_agreement(models["ours"].coef_, models["svd"].coef_, 1e-7, "leave-one-out")
        ratios.append(min(best["eigen"], best["svd"]) / best["ours"])
        times = best["ours"], first["ours"], best["eigen"], best["svd"]
        row(shape, *map(duration, times), f"{ratios[-1]:.1f}×")
    print(f"\nGeometric mean: {np.exp(np.mean(np.log(ratios))):.1f}×")


def five_folds():
    import himalaya.kernel_ridge
    import himalaya.ridge

    row = table("Five folds", "(n, p, q, λ)", "jaxridge", "first call", "himalaya", "ratio")
    # himalaya forms a test × train matrix for every λ, which takes minutes at 20,000 rows.
    for shape in [SHAPES[0], (8000, 500, 1, 50), *SHAPES[2:]]:
        X, y, alphas = data(*shape)
        ours = RidgeCV(alphas, cv=5, alpha_per_target=True)
        solver = (
            himalaya.kernel_ridge.KernelRidgeCV if shape[1] > shape[0] else himalaya.ridge.RidgeCV
        )
        theirs = solver(
            alphas,
            fit_intercept=True,
            cv=5,
            solver_params=dict(n_alphas_batch=10 if shape[0] > 1000 else None),
        )
        calls = {
            name: lambda m=m, X=X, y=y: m.fit(X, y) and None
            for name, m in (("ours", ours), ("theirs", theirs))
        }
        first, best = race(calls, budget=2)
        require_agreement(np.median(ours.alpha_), np.median(theirs.best_alphas_), 0.2, "five folds")
        row(
            shape,
            *map(duration, (best["ours"], first["ours"], best["theirs"])),
            f"{best['theirs'] / best['ours']:.0f}×",
        )


def group_penalties():
    from himalaya.ridge import GroupRidgeCV

    rng = np.random.default_rng(0)
    n, groups = 2000, np.repeat(np.arange(5), 60)
    X = rng.normal(size=(n + 20000, len(groups)))
    y = X @ (
        rng.normal(size=len(groups)) * np.array([0.3, 0.1, 0.03, 0.01, 0])[groups]
    ) + 2 * rng.normal(size=len(X))

    def tuned(X, y):
        best = ridge.tune(
            lambda lams: ridge.kfold(X, y, 1.0, tikhonov=jnp.sqrt(lams)[groups]), jnp.ones(5)
        )
        return ridge.fit(X, y, 1.0, tikhonov=jnp.sqrt(best.lam)[groups])

    row = table(
        "Group penalties, n = 2000, five groups of 60",
        "method",
        "held-out error",
        "warm",
        "first call",
    )
    with jax.enable_x64(True):
        compiled = jax.jit(tuned)
        first, best = race({"ours": lambda: compiled(X[:n], y[:n])}, rounds=1)
        error = np.mean((compiled(X[:n], y[:n]).predict(X[n:]) - y[n:]) ** 2)
    row("jaxridge", f"{error:.4f}", duration(best["ours"]), duration(first["ours"]))
    settings = dict(n_iter=100, alphas=np.logspace(0, 5, 11), progress_bar=False)
    theirs = GroupRidgeCV(groups, fit_intercept=True, solver_params=settings, random_state=0)
    spent = seconds(lambda: theirs.fit(X[:n], y[:n]) and None)
    error = np.mean((theirs.predict(X[n:]) - y[n:]) ** 2)
    row("himalaya, its default 100 tries", f"{error:.4f}", duration(spent), "")


def single_fit():
    row = table("Ridge.fit", "(n, p, q)", "jaxridge", "first call", "scikit-learn", "ratio")
    for shape in [
        (20000, 500, 1),
        (200000, 50, 1),
        (5000, 2000, 1),
        (5000, 500, 500),
        (1000, 5000, 1),
    ]:
        X, y, _ = data(*shape)
        models = {"ours": Ridge(), "theirs": linear_model.Ridge()}
        first, best = race(
            {name: lambda m=m, X=X, y=y: m.fit(X, y).coef_ for name, m in models.items()}
        )
        require_agreement(models["ours"].coef_, models["theirs"].coef_, 1e-7, "fit")
        row(
            shape,
            *map(duration, (best["ours"], first["ours"], best["theirs"])),
            f"{best['theirs'] / best['ours']:.1f}×",
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for job in (leave_one_out, five_folds, group_penalties, single_fit):
        if job.__name__ in (sys.argv[1:] or [job.__name__]):
            job()

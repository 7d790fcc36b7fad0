"""Learning curves, large p and kernels, in float64, beside what one would write by hand."""

import sys
import warnings

import jax
import numpy as np
from timing import duration, race, require_agreement, table

import jaxridge as ridge
from jaxridge.sklearn import KernelRidgeCV

KEY, LAMS, NOISE = jax.random.key(0), np.logspace(-4, 1, 32), 0.25
rng = np.random.default_rng(0)


def report(job, rival, ours, theirs, agree=True):
    first, best = race(dict(ours=ours, theirs=theirs), rounds=2, budget=2)
    if agree:
        require_agreement(ours(), theirs(), 1e-6, job)
    times = map(duration, (best["ours"], first["ours"]))
    row(job, *times, rival, duration(best["theirs"]), f"{best['theirs'] / best['ours']:.1f}×")


def by_svd(X, coef):
    """The test error on isotropic columns, without an intercept."""
    _, s, Vt = np.linalg.svd(X, full_matrices=False)
    kept, along = s**2 / (s**2 + len(X) * LAMS[:, None]), Vt @ coef
    bias2 = (1 - kept) ** 2 @ along**2 + coef @ coef - along @ along
    return bias2 + NOISE * (1 + kept**2 @ s**-2)


def by_dual_form(X, mean, variances, coef, p):
    rows, scaled = X[:, :p], X[:, :p] * np.sqrt(variances[:p])
    squares, U = np.linalg.eigh(rows @ rows.T)
    G, cross = U.T @ (scaled @ scaled.T) @ U, rows @ (variances * coef)[:p] @ U
    inverse = 1 / (squares + len(X) * LAMS[:, None])
    alpha = inverse * (mean @ U)
    bias2 = variances @ coef**2 - 2 * alpha @ cross + (alpha @ G * alpha).sum(1)
    return bias2 + NOISE * (1 + inverse**2 @ np.diag(G))


def learning_curves():
    for P, ps, ns in ((40, range(1, 41), range(10, 201, 10)), (100, [100], range(20, 401, 20))):
        model, sizes = ridge.models.Linear(np.ones(P), NOISE), dict(ps=ps, lams=LAMS, draws=32)
        # Every size compiles for seconds, so four of the twenty stand for all.
        some = [n for n in ns[2::5] for _ in range(5)]
        report(
            f"twenty n, {len(ps)} p up to {P}",
            "twenty warm sweeps",
            lambda m=model, s=sizes, ns=ns: ridge.sweep(KEY, m, ns=ns, **s).test,
            lambda m=model, s=sizes, ns=some: [ridge.sweep(KEY, m, n=n, **s).test for n in ns],
            agree=False,
        )
    X, coef, ns = rng.normal(size=(16, 300, 100)), np.ones(100) / 10, range(1, 301)
    given = dict(noise_var=NOISE, test=ridge.models.Linear(coef, NOISE).moments(), intercept="none")
    report(
        "every n to 300, p = 100",
        "a NumPy SVD each",
        lambda: ridge.error_grid(X, X @ coef, LAMS, ps=[100], ns=ns, **given).test[:, :, 0],
        lambda: [[by_svd(x[:n], coef) for n in ns] for x in X],
    )


def large_p():
    for P, draws, counts in ((2000, 32, (1, 20)), (20_000, 8, (1,))):
        variances, coef = 1 / np.arange(1, P + 1), np.ones(P)
        X = rng.normal(size=(draws, 100, P)) * np.sqrt(variances)
        test, mean = ridge.models.Linear(coef, NOISE, cov_x=variances).moments(), X @ coef
        given = dict(noise_var=NOISE, test=test, intercept="none")
        for count in counts:
            ps, data = np.linspace(P, 0, count, endpoint=False).astype(int), (variances, coef)
            report(
                f"n = 100, {count} p up to {P:,}",
                "NumPy's dual form",
                lambda a=(X, mean), ps=ps, g=given: ridge.error_grid(*a, LAMS, ps=ps, **g).test,
                lambda a=(X, mean), ps=ps, d=data: [
                    [by_dual_form(*x, *d, p) for p in ps] for x in zip(*a, strict=True)
                ],
            )


def kernels():
    import himalaya.kernel_ridge

    X, alphas = rng.normal(size=(2000, 10)), np.logspace(-3, 2, 20)
    y, options = np.sin(X.sum(1) / 2) + 0.3 * rng.normal(size=2000), dict(kernel="rbf", cv=5)
    ours = KernelRidgeCV(alphas, gamma=0.05, **options)
    theirs = himalaya.kernel_ridge.KernelRidgeCV(alphas, kernel_params=dict(gamma=0.05), **options)
    first, best = race(
        dict(ours=lambda: ours.fit(X, y) and None, theirs=lambda: theirs.fit(X, y) and None), 1
    )
    require_agreement(ours.alpha_, theirs.best_alphas_, 1e-6, "kernels")
    times = map(duration, (best["ours"], first["ours"]))
    ratio = f"{best['theirs'] / best['ours']:.1f}×"
    row(
        "RBF kernel, n = 2,000, five folds, 20 λ",
        *times,
        "himalaya",
        duration(best["theirs"]),
        ratio,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)
    row = table("Experiments", "job", "jaxridge", "first call", "against", "its time", "ratio")
    for job in (learning_curves, large_p, kernels):
        if job.__name__ in (sys.argv[1:] or [job.__name__]):
            job()

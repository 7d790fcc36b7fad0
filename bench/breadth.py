"""Every function of one design beside the plain NumPy way, in float64, on varied shapes.

Each cell gives the warm eager time and its ratio to the plain way; above 1 is faster.
Name functions on the command line to time only those.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import duration, race, require_agreement, table

import jaxridge as ridge

SHAPES = {
    "tiny": (12, 3, 1),
    "tall": (7000, 230, 1),
    "tall × 10": (70000, 230, 1),
    "wide": (230, 1700, 1),
    "many targets": (900, 130, 2100),
}
LAM, LAMS = 0.1, np.logspace(-3, 1, 20)


def centred(X):
    return X - X.mean(0)


def resolvent(X, Y):
    Xc = centred(X)
    return np.linalg.inv(Xc.T @ Xc + len(X) * LAM * np.eye(X.shape[1]))


def shrinkage(X, Y):
    return np.eye(X.shape[1]) - len(X) * LAM * resolvent(X, Y)


def smaller_gram(Xc):
    return Xc.T @ Xc if len(Xc) > Xc.shape[1] else Xc @ Xc.T


def dof(X, Y):
    d = np.linalg.eigvalsh(smaller_gram(centred(X)))
    return (d / (d + len(X) * LAMS[:, None])).sum(1)


def fit(X, Y, a=None):
    Xc, Yc = centred(X), centred(Y)
    A = smaller_gram(Xc) + (a or len(X) * LAM) * np.eye(min(X.shape))
    return np.linalg.solve(A, Xc.T @ Yc) if len(X) > X.shape[1] else Xc.T @ np.linalg.solve(A, Yc)


def spectrum(X, Y):
    U, s, Vt = np.linalg.svd(centred(X), full_matrices=False)
    return U, s, Vt, s**2 / (s**2 + len(X) * LAMS[:, None]), U.T @ centred(Y)


def path(X, Y):
    _, s, Vt, _, along = spectrum(X, Y)
    return Vt.T @ ((s / (s**2 + len(X) * LAMS[:, None]))[..., None] * along)


def errors(X, Y):
    """Tested on x ~ N(0, I) and y = 0, with unit training noise."""
    R, cov, mean = resolvent(X, Y), np.eye(X.shape[1]), X.mean(0)
    coef, ZR = R @ (centred(X).T @ Y), R - len(X) * LAM * R @ R
    return (
        (coef * (cov @ coef)).sum(0)
        + (Y.mean(0) - mean @ coef) ** 2
        + 1 / len(X)
        + (ZR * (cov + np.outer(mean, mean))).sum()
    )


def loo(X, Y):
    (U, _, _, Z, along), Yc = spectrum(X, Y), centred(Y)
    left = 1 - 1 / len(X) - Z @ (U**2).T
    return np.array(
        [
            (((Yc - U @ (z[:, None] * along)) / h[:, None]) ** 2).mean(0)
            for z, h in zip(Z, left, strict=True)
        ]
    )


def gcv(X, Y):
    *_, Z, along = spectrum(X, Y)
    return (
        ((centred(Y) ** 2).sum(0) - (Z * (2 - Z)) @ along**2)
        * len(X)
        / (len(X) - 1 - Z.sum(1, keepdims=True)) ** 2
    )


def reml(X, Y):
    *_, Z, along = spectrum(X, Y)
    n = len(X)
    variance = ((centred(Y) ** 2).sum(0) - Z @ along**2) / (n - 1)
    return (
        (n - 1) * (1 + np.log(2 * np.pi * variance))
        - np.log(1 - Z).sum(1, keepdims=True)
        + np.log(n)
    ) / 2


def kfold(X, Y):
    total = 0
    for test in np.array_split(np.arange(len(X)), 5):
        x, y = np.delete(X, test, 0), np.delete(Y, test, 0)
        total += (((X[test] - x.mean(0)) @ fit(x, y, len(X) * LAM) + y.mean(0) - Y[test]) ** 2).sum(
            0
        )
    return total / len(X)


def estimator_distribution(X, Y):
    G = resolvent(X, Y) @ centred(X).T
    return G @ Y, G @ G.T


def posterior(X, Y):
    R, d = resolvent(X, Y), X[:10] - X.mean(0)
    return R @ (centred(X).T @ Y), 1 + 1 / len(X) + ((d @ R) * d).sum(1)


def virtual_samples(X, Y):
    return np.r_[centred(X), (len(X) * LAM) ** 0.5 * np.eye(X.shape[1])], np.r_[
        centred(Y), np.zeros((X.shape[1], Y.shape[1]))
    ]


def moments(X, Y):
    Xc, Yc = centred(X), centred(Y)
    return (Yc**2).mean(0), Xc.T @ Xc, Xc.T @ Yc


def our_distribution(X, Y, _):
    law = ridge.estimator_distribution(X, Y, LAM, noise_cov=1)
    return law.mean, law.row_cov


def our_posterior(X, Y, _):
    belief = ridge.posterior(X, Y, LAM, noise_var=1)
    return belief.mean, belief.predictive_variance(X[:10])


JOBS = {
    "fit": (lambda X, Y, _: ridge.fit(X, Y, LAM).coef, fit),
    "fit, 20 λ": (lambda X, Y, _: ridge.fit(X, Y, LAMS).coef, path),
    "resolvent": (lambda X, Y, _: ridge.resolvent(X, LAM), resolvent),
    "shrinkage": (lambda X, Y, _: ridge.shrinkage(X, LAM), shrinkage),
    "dof, 20 λ": (lambda X, Y, _: ridge.dof(X, LAMS), dof),
    "errors": (lambda X, Y, test: ridge.errors(X, Y, LAM, noise_var=1, test=test).test, errors),
    "loo, 20 λ": (lambda X, Y, _: ridge.loo(X, Y, LAMS), loo),
    "gcv, 20 λ": (lambda X, Y, _: ridge.gcv(X, Y, LAMS), gcv),
    "reml, 20 λ": (lambda X, Y, _: ridge.reml(X, Y, LAMS), reml),
    "kfold": (lambda X, Y, _: ridge.kfold(X, Y, LAM), kfold),
    "estimator_distribution": (our_distribution, estimator_distribution),
    "posterior": (our_posterior, posterior),
    "virtual_samples": (lambda X, Y, _: ridge.virtual_samples(X, Y, LAM), virtual_samples),
    "Moments.from_samples": (lambda X, Y, _: (ridge.Moments.from_samples(X, Y).var_y,), moments),
}


def main():
    rng, inputs = np.random.default_rng(0), {}
    for name, (n, p, q) in SHAPES.items():
        X, Y = rng.normal(size=(n, p)), rng.normal(size=(n, q))
        inputs[name] = (
            X,
            Y,
            (jnp.asarray(X), jnp.asarray(Y), ridge.models.Linear(np.zeros((p, q))).moments()),
        )
    row = table(
        "Breadth",
        "function",
        *(f"{name} {shape}" for name, shape in SHAPES.items()),
        "tiny, jitted",
        "tall, first call",
    )
    for job, (ours, plain) in JOBS.items():
        if job.split(",")[0] not in (sys.argv[1:] or [job.split(",")[0]]):
            continue
        cells, firsts = [], {}
        for name, (X, Y, arguments) in inputs.items():
            calls = dict(ours=partial(ours, *arguments), plain=partial(plain, X, Y))
            firsts[name], best = race(calls, rounds=1)
            answers = [jax.tree.leaves(call())[0] for call in calls.values()]
            require_agreement(*answers, 1e-6, f"{job}, {name}") if np.median(
                np.abs(answers[1])
            ) else None
            cells.append(f"{duration(best['ours'])}, {best['plain'] / best['ours']:.1f}×")
        jitted = race(dict(ours=partial(jax.jit(ours), *inputs["tiny"][2])), rounds=1)[1]["ours"]
        row(job, *cells, duration(jitted), duration(firsts["tall"]["ours"]))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()

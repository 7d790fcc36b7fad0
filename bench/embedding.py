"""Derivatives, a vmapped ridge head, and tuning λ for many designs at once."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize_scalar
from timing import duration, race, require_agreement, table

import jaxridge as ridge

rng = np.random.default_rng(0)


def gradients():
    row = table(
        "Value and gradient in X, float32", "function", "(n, p)", "value", "with gradient", "ratio"
    )
    for n, p in ((4000, 300), (300, 3000)):
        X, y = jnp.asarray(rng.normal(size=(n, p))), jnp.asarray(rng.normal(size=n))
        test, lams = ridge.Moments.from_samples(X[::2] + 0.1, y[::2]), jnp.logspace(-3, 1, 20)
        functions = {
            "fit": lambda X, y, test: (ridge.fit(X, y, 0.1).coef ** 2).sum(),
            "errors": lambda X, y, test: ridge.errors(X, y, 0.1, noise_var=1, test=test).test,
            "errors, 20 λ": lambda X, y, test, lams=lams: ridge.errors(
                X, y, lams, noise_var=1, test=test
            ).test.sum(),
            "loo": lambda X, y, test: ridge.loo(X, y, 0.1),
        }
        for name, f in functions.items():
            _, best = race(
                {
                    kind: partial(jax.jit(g), X, y, test)
                    for kind, g in (("value", f), ("both", jax.value_and_grad(f)))
                },
                rounds=3,
            )
            row(
                name,
                (n, p),
                duration(best["value"]),
                duration(best["both"]),
                f"{best['both'] / best['value']:.1f}×",
            )


def ridge_head():
    episodes, n, p, q, lam = 256, 25, 512, 5, 0.1
    X, Y = (
        jnp.asarray(np.maximum(rng.normal(size=(episodes, n, p)), 0)),
        jnp.asarray(rng.normal(size=(episodes, n, q))),
    )

    def dual(X, Y):
        return X.T @ cho_solve(cho_factor(X @ X.T + n * lam * jnp.eye(n)), Y)

    def normal(X, Y):
        return jnp.linalg.solve(X.T @ X + n * lam * jnp.eye(p), X.T @ Y)

    def timed(head):
        return partial(
            jax.jit(jax.value_and_grad(lambda X, Y: (jax.vmap(head)(X, Y) ** 2).sum())), X, Y
        )

    row = table(
        "A ridge head with its gradient, float32",
        "intercept",
        "jaxridge",
        "dual Cholesky",
        "ratio",
        "normal equations",
        "ratio",
    )
    for intercept, centre in (("fit", lambda x: x - x.mean(0)), ("none", lambda x: x)):
        calls = {
            f.__name__: timed(lambda X, Y, f=f, c=centre: f(c(X), c(Y))) for f in (dual, normal)
        }
        calls["ours"] = timed(
            lambda X, Y, intercept=intercept: ridge.fit(X, Y, lam, intercept=intercept).coef
        )
        slopes = [calls[name]()[1] for name in ("ours", "dual")]
        require_agreement(
            *(x + jnp.abs(slopes[1]).max() * 2 for x in slopes), 1e-4, "the head's gradient"
        )
        _, best = race(calls, rounds=7, budget=0.6)
        row(
            intercept,
            duration(best["ours"]),
            duration(best["dual"]),
            f"{best['ours'] / best['dual']:.2f}× the time",
            duration(best["normal"]),
            f"{best['normal'] / best['ours']:.0f}× faster",
        )


def many_designs():
    row = table(
        "λ by leave-one-out for 1,000 designs, float64", "(n, p)", "jaxridge", "SciPy", "ratio"
    )
    for n, p in ((30, 5), (50, 10), (100, 20)):
        X = rng.normal(size=(1000, n, p))
        y = X.sum(2) / p**0.5 + rng.normal(size=(1000, n))

        def one_by_one(X, y):
            U, s, _ = np.linalg.svd(X - X.mean(0), full_matrices=False)
            y, squares = y - y.mean(), U**2
            along, s2 = U.T @ y, s**2

            def loo(log_lam):
                z = s2 / (s2 + len(y) * np.exp(log_lam))
                return np.mean(((y - U @ (z * along)) / (1 - 1 / len(y) - squares @ z)) ** 2)

            return minimize_scalar(loo, bounds=(-14, 14), method="bounded").fun

        def together(X, y):
            design = ridge.factor(X)
            return ridge.tune(
                lambda lam: ridge.loo(design, y, lam), bounds=(np.exp(-14), np.exp(14))
            ).loss

        calls = dict(
            ours=partial(jax.jit(jax.vmap(together)), X, y),
            theirs=lambda X=X, y=y: np.array(list(map(one_by_one, X, y))),
        )
        with jax.enable_x64(True):
            # SciPy's search is local, so it may only be worse.
            require_agreement(
                calls["ours"](),
                np.minimum(calls["ours"](), calls["theirs"]()),
                1e-6,
                "tuned losses",
            )
            _, best = race(calls, rounds=3)
        row(
            (n, p),
            duration(best["ours"]),
            duration(best["theirs"]),
            f"{best['theirs'] / best['ours']:.1f}×",
        )


if __name__ == "__main__":
    import sys

    for job in (gradients, ridge_head, many_designs):
        if job.__name__ in (sys.argv[1:] or [job.__name__]):
            job()

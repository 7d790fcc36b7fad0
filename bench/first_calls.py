"""First calls in a fresh process, beside that of a jitted textbook SVD ridge."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import duration, in_fresh_process, seconds, table

import jaxridge as ridge

SHAPES = [(30, 5), (200, 20), (2000, 100), (100, 1000)]
LAMS = np.logspace(-3, 1, 20, dtype="float32")


@jax.jit
def textbook(X, y, lam):
    mean_x, mean_y = X.mean(0), y.mean()
    U, s, Vt = jnp.linalg.svd(X - mean_x, full_matrices=False)
    coef = Vt.T @ (s / (s**2 + len(X) * lam) * (U.T @ (y - mean_y)))
    return coef, mean_y - mean_x @ coef


def calls(n, p):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n, p)).astype("float32"), rng.normal(size=n).astype("float32")
    model, key = ridge.models.Linear(np.ones(p, "float32"), 0.1), jax.random.key(0)
    test, sizes = jax.block_until_ready(model.moments()), dict(n=n, ps=range(1, 6), draws=100)

    def swept(lam):
        return ridge.sweep(key, model, lams=lam[None], **sizes).test.mean()

    return {
        "textbook": lambda: textbook(X, y, 0.1),
        "fit": lambda: ridge.fit(X, y, 0.1),
        "loo": lambda: ridge.loo(X, y, LAMS),
        "gcv": lambda: ridge.gcv(X, y, LAMS),
        "errors": lambda: ridge.errors(X, y, LAMS, noise_var=0.1, test=test),
        "kfold": lambda: ridge.kfold(X, y, LAMS),
        "tune of a sweep": lambda: ridge.tune(swept),
    }


if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(seconds(calls(*map(int, sys.argv[2:]))[sys.argv[1]]))
        sys.exit()
    names = ["fit", "loo", "gcv", "errors", "kfold"]
    row = table("First calls in float32", "(n, p)", "textbook", *names)
    for shape in SHAPES:
        base, *times = (
            in_fresh_process(__file__, name, *map(str, shape))[0] for name in ("textbook", *names)
        )
        row(shape, duration(base), *(f"{duration(x)}, {x / base:.1f}×" for x in times))
    name = "tune of a sweep"
    print(f"\n{name}: {duration(in_fresh_process(__file__, name, '30', '5')[0])}")

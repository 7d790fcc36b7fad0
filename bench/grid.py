"""`error_grid` beside the two baselines of sweep_baselines.py."""

import sys
from functools import partial

import jax
import numpy as np
from sweep_baselines import Population, literal_jax, spectral_numpy
from timing import duration, in_fresh_process, peak_memory, race, require_agreement, seconds, table

import jaxridge as ridge

# draws, n, ps, number of λ
SHAPES = dict(
    small=(2000, 20, range(1, 21), 64),
    mid=(64, 100, range(1, 65), 64),
    large=(4, 400, range(1, 257), 32),
    wide=(8, 64, range(1, 257), 32),
    sparse=(8, 200, range(25, 501, 25), 100),
    many_lams=(256, 30, range(1, 21), 1000),
    odd=(301, 37, range(1, 30), 50),
    sparse_ill=(8, 200, range(25, 501, 25), 100, True),
)
NOISE = 0.1


def problem(draws, n, ps, count, ill_conditioned=False):
    """The baselines' arguments: correlated Gaussian features and a linear truth."""
    rng, P = np.random.default_rng(0), max(ps)
    cov, coef = 0.5 ** np.abs(np.arange(P)[:, None] - np.arange(P)), rng.normal(size=P) / P**0.5
    if ill_conditioned:
        axes = np.linalg.qr(rng.normal(size=(P, P)))[0]
        cov = axes * P * np.arange(1.0, P + 1) ** -3 @ axes.T
    X = rng.normal(size=(draws, n, P)) @ np.linalg.cholesky(cov).T
    test = Population(np.zeros(P), cov, 0.0, cov @ coef, coef @ cov @ coef + NOISE)
    return X, X @ coef, np.logspace(-6, 1, count), tuple(ps), NOISE, test


def ours(X, mean, lams, ps, noise_var, test, dtype=np.float64, transform=lambda f: f):
    moments = ridge.Moments.from_covariance(
        **{**test._asdict(), "var_y": test.var_y - NOISE}, noise_var=NOISE
    )

    def grid(X, mean, lams, moments):
        return ridge.error_grid(X, mean, lams, ps=ps, noise_var=noise_var, test=moments)

    return partial(
        transform(grid),
        X.astype(dtype),
        mean.astype(dtype),
        lams.astype(dtype),
        moments.astype(dtype),
    )


def literal(X, mean, lams, ps, noise_var, test):
    """One p at a time, which bounds its memory."""
    compiled = jax.jit(literal_jax, static_argnames="ps")
    return lambda: [
        jax.block_until_ready(compiled(X, mean, lams, (p,), noise_var, test)) for p in ps
    ]


def main():
    columns = (
        "shape",
        "spectral_numpy",
        "float64",
        "ratio",
        "under jit",
        "float32",
        "its error",
        "first call",
        "peak memory",
    )
    row, ratios, times = table("error_grid", *columns), [], {}
    for name, shape in SHAPES.items():
        arguments = problem(*shape)
        calls = dict(
            theirs=partial(spectral_numpy, *arguments),
            double=ours(*arguments),
            jitted=ours(*arguments, transform=jax.jit),
            single=ours(*arguments, dtype=np.float32),
        )
        _, best = race(calls, budget=2)
        double = calls["double"]()
        # Near p = n the baseline's Gram matrices keep only about five digits.
        for result, expected in zip(
            (double.train + NOISE, double.test),
            calls["theirs"]() + np.array([NOISE, 0]).reshape(2, 1, 1, 1),
            strict=True,
        ):
            require_agreement(result, expected, 1e-4, name)
        error = require_agreement(calls["single"]().test, double.test, 2e-2, f"{name} in float32")
        first, memory = in_fresh_process(__file__, name)
        ratios.append(best["theirs"] / best["double"])
        times[name] = best["double"]
        row(
            name,
            duration(best["theirs"]),
            duration(best["double"]),
            f"{ratios[-1]:.1f}×",
            duration(best["jitted"]),
            duration(best["single"]),
            f"{error:.0e}",
            duration(first),
            f"{memory:.0f} MiB",
        )
    print(f"\nGeometric mean of the first four: {np.exp(np.log(ratios[:4]).mean()):.1f}×")

    row = table(
        "literal_jax, scaled from fewer draws", "shape", "draws timed", "literal_jax", "ratio"
    )
    for name, draws in (("small", 100), ("mid", 2)):
        arguments = problem(draws, *SHAPES[name][1:])
        theirs = literal(*arguments)
        require_agreement(
            ours(*arguments)().test, np.concatenate([test for _, test in theirs()], 1), 1e-3, name
        )
        scaled = min(seconds(theirs), seconds(theirs)) * SHAPES[name][0] / draws
        row(name, draws, duration(scaled), f"{scaled / times[name]:.0f}×")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    if len(sys.argv) > 1:
        print(seconds(ours(*problem(*SHAPES[sys.argv[1]]))), peak_memory())
    else:
        main()

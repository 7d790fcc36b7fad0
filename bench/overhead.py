"""What a call costs before any real work, for the functions that breadth.py leaves out."""

from functools import partial

import jax
import jax.numpy as jnp
from timing import duration, race, table

import jaxridge as ridge

KEY = jax.random.key(0)


def jobs():
    """Each is a function of one argument, and that argument."""
    linear = ridge.models.Linear(jnp.ones(3), 0.1)
    polynomial = ridge.models.Polynomial(jnp.exp, 3, 0.1)
    (X, y, mean), test = linear.sample(KEY, 12), linear.moments()
    fit, law = ridge.fit(X, y, 0.1), ridge.estimator_distribution(X, mean, 0.1, noise_cov=0.1)
    grid = dict(lams=jnp.array([0.1, 1.0]), ps=(1, 3))
    drawn = dict(model=linear, n=12, draws=2)
    moments = {name: getattr(test, name) for name in ("mean_x", "mean_y", "cov_xy", "var_y")}
    return {
        "error_grid": (
            partial(ridge.error_grid, mean=mean[None], **grid, noise_var=0.1, test=test),
            X[None],
        ),
        "sweep": (partial(ridge.sweep, **drawn, **grid), KEY),
        "sweep_summary": (partial(ridge.sweep_summary, **drawn, **grid), KEY),
        "sweep_tune": (partial(ridge.sweep_tune, **drawn, ps=grid["ps"]), KEY),
        "Fit.conditional_error": (partial(fit.conditional_error, mean=mean, noise_var=0.1), X),
        "Posterior.expected_error": (ridge.posterior(X, y, 0.1, noise_var=0.1).expected_error, X),
        "EstimatorDistribution.interval": (lambda law: law.interval(), law),
        "EstimatorDistribution.sample": (law.sample, KEY),
        "Moments.from_covariance": (
            lambda cov: ridge.Moments.from_covariance(cov_x=cov, **moments),
            test.cov_x,
        ),
        "Linear.sample": (partial(linear.sample, n=12), KEY),
        "Linear.moments": (lambda model: model.moments(), linear),
        "Polynomial.sample": (partial(polynomial.sample, n=12), KEY),
        "Polynomial.moments": (lambda model: model.moments(), polynomial),
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    row = table("Overhead, at n = 12 and p = 3", "function", "eager", "jitted", "first eager call")
    for name, (call, argument) in jobs().items():
        jax.clear_caches()
        calls = dict(eager=partial(call, argument), jitted=partial(jax.jit(call), argument))
        first, best = race(calls, rounds=2)
        row(name, *map(duration, (best["eager"], best["jitted"], first["eager"])))

"""What a grid's derivatives, λ = 0 and tuning cost beside its values, in float32."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import duration, race, table

import jaxridge as ridge

KEY, LAMS = jax.random.key(0), np.logspace(-6, 1, 64, dtype=np.float32)
# draws, n, P
SHAPES = (256, 30, 20), (8, 50, 100)


def linear(scales):
    return ridge.models.Linear(jnp.ones_like(scales) / len(scales) ** 0.5, 0.1, cov_x=scales)


def jobs(draws, n, P):
    """Each is a call, and the call that it is compared with."""
    scales = jnp.linspace(1, 0.1, P)
    model, given = linear(scales), dict(n=n, ps=range(1, P + 1), draws=draws)
    X, _, mean = jax.vmap(partial(model.sample, n=n))(jax.random.split(KEY, draws))
    singular, test = X.at[..., 3].set(X[..., 0]), model.moments()

    def grid(X, lams):
        return ridge.error_grid(X, mean, lams, ps=given["ps"], noise_var=0.1, test=test)

    def loss(X, lams):
        return grid(X, lams).test.mean()

    def of_model(scales):
        return ridge.sweep(KEY, linear(scales), lams=LAMS, **given).test.mean()

    def of_spectra(lam, spectra):
        return spectra.errors_at(lam).test.mean()

    def with_gradient(fn, argument, *arguments):
        return partial(jax.jit(jax.value_and_grad(fn, argument)), *arguments)

    value = partial(jax.jit(loss), X, LAMS)
    yield "value and gradient in λ, jitted", with_gradient(loss, 1, X, LAMS), value
    from_zero = np.r_[0, LAMS[1:]].astype(np.float32)
    yield "from λ = 0, singular", partial(grid, singular, from_zero), partial(grid, singular, LAMS)
    if hasattr(ridge, "factor_sweep"):
        spectra = ridge.factor_sweep(KEY, model, **given)
        yield "`errors_at` with gradient", with_gradient(of_spectra, 0, 0.1, spectra), value
    swept = partial(ridge.sweep, KEY, model, lams=LAMS, **given)
    yield "`sweep_tune`", partial(ridge.sweep_tune, KEY, model, **given), swept
    yield "value and gradient in X, jitted", with_gradient(loss, 0, X, LAMS), value
    yield "the same in a model", with_gradient(of_model, 0, scales), value


if __name__ == "__main__":
    columns = "job", "(draws, n, P)", "time", "first call", "64-λ grid", "ratio"
    row = table("Derivatives and tuning", *columns)
    for shape in SHAPES:
        for name, call, plain in jobs(*shape):
            if all(word in name for word in sys.argv[1:]):
                first, best = race(dict(call=call, plain=plain), rounds=3, budget=2)
                times = best["call"], first["call"], best["plain"]
                row(name, shape, *map(duration, times), f"{times[0] / times[2]:.2f}")

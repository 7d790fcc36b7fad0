"""Every function of one design beside the plain NumPy way, in float64, on varied shapes.

Each cell gives the warm eager time and its ratio to the plain way; above 1 is faster.
Name functions on the command line to time only those.
"""

import sys
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import plain
from plain import LAM, LAMS
from timing import duration, race, require_agreement, table

import jaxridge as ridge

SHAPES = {
    "tiny": (12, 3, 1),
    "tall": (7000, 230, 1),
    "tall × 10": (70000, 230, 1),
    "wide": (230, 1700, 1),
    "many targets": (900, 130, 2100),
}


class Data:
    """One shape's arrays, and the results whose methods are timed, as each side holds them."""

    def __init__(self, n, p, q):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(n, p))
        self.host = X, X @ rng.normal(size=(p, q)) / p**0.5 + rng.normal(size=(n, q))
        self.device = tuple(map(jnp.asarray, self.host))
        self.test = ridge.models.Linear(np.zeros((p, q))).moments()

    @cached_property
    def fit(self):
        fit = ridge.fit(*self.device, LAM)
        return fit, np.array(fit.coef), np.array(fit.intercept)

    @cached_property
    def moments(self):
        return ridge.Moments.from_samples(*self.device), plain.moments(*self.host)

    @cached_property
    def posterior(self):
        return ridge.posterior(*self.device, LAM, noise_var=1), *plain.posterior(*self.host)


def on_data(ours, theirs):
    """A job is a function from `Data` to our call, its arguments, and the plain call."""
    return lambda data: (ours, data.device, partial(theirs, *data.host))


def with_test(ours, theirs):
    def call(X, Y, test):
        return ours(X, Y, LAM, noise_var=1, test=test)

    return lambda data: (call, (*data.device, data.test), partial(theirs, *data.host))


def over_sizes(ours, theirs):
    return on_data(
        lambda X, Y: ours(X, Y, LAMS, ps=plain.sizes(X)), partial(plain.over_sizes, theirs)
    )


def factor(data):
    return ridge.factor, data.device[:1], partial(plain.factor, *data.host)


def tune(X, Y):
    return ridge.tune(lambda lam: ridge.gcv(X, Y, lam).sum(), bounds=LAMS[[0, -1]]).loss


def law(X, Y):
    found = ridge.estimator_distribution(X, Y, LAM, noise_cov=1)
    return found.mean, found.std


def predict(data):
    fit, coef, intercept = data.fit
    return ridge.Fit.predict, (fit, data.device[0]), lambda: data.host[0] @ coef + intercept


def residuals(data):
    (fit, coef, intercept), (X, Y) = data.fit, data.host
    return ridge.Fit.residuals, (fit, *data.device), lambda: Y - X @ coef - intercept


def predictive_variance(data):
    (belief, _, R), X = data.posterior, data.host[0]

    def theirs(mean):
        d = X - mean
        return (1 + 1 / len(X) + ((d @ R) * d).sum(1))[:, None] * np.ones(data.host[1].shape[1])

    return ridge.Posterior.predictive_variance, (belief, data.device[0]), partial(theirs, X.mean(0))


def posterior_sample(data):
    (belief, mean, R), rng = data.posterior, np.random.default_rng(0)

    def theirs():
        noise = np.linalg.cholesky(R) @ rng.normal(size=(len(R), 20 * mean.shape[1]))
        return mean + noise.reshape(len(R), 20, -1).swapaxes(0, 1)

    # Random draws cannot agree one by one, so enough of ours are held to the exact variances.
    draws = np.asarray(belief.sample(jax.random.key(1), max(20, 100_000 // mean.size)))
    require_agreement(((draws - mean) ** 2 / np.diag(R)[:, None]).mean(), 1, 0.03, "draws")
    return lambda belief, key: belief.sample(key, 20), (belief, jax.random.key(0)), theirs


def merge(data):
    ours, theirs = data.moments
    return ridge.Moments.merge, (ours, ours), partial(plain.merge, theirs, theirs)


def moments_fit(data):
    ours, (_, cov_x, cov_xy, *_) = data.moments
    theirs = partial(np.linalg.solve, cov_x + LAM * np.eye(len(cov_x)), cov_xy)
    return lambda moments: moments.fit(LAM), (ours,), theirs


def mse(data):
    (ours, theirs), (fit, *arrays) = data.moments, data.fit
    return ridge.Moments.mse, (ours, fit), partial(plain.mse, theirs, *arrays)


JOBS = {
    "factor": factor,
    "fit": on_data(partial(ridge.fit, lam=LAM), plain.fit),
    "fit, 20 λ": on_data(partial(ridge.fit, lam=LAMS), plain.path),
    "Fit.predict": predict,
    "Fit.residuals": residuals,
    "resolvent": on_data(lambda X, _: ridge.resolvent(X, LAM), plain.resolvent),
    "shrinkage": on_data(lambda X, _: ridge.shrinkage(X, LAM), plain.shrinkage),
    "dof, 20 λ": on_data(lambda X, _: ridge.dof(X, LAMS), plain.dof),
    "condition_number": on_data(
        lambda X, _: ridge.condition_number(X, LAM), plain.condition_number
    ),
    "errors": with_test(ridge.errors, plain.errors),
    "error_spread": with_test(ridge.error_spread, plain.error_spread),
    "loo, 20 λ": on_data(partial(ridge.loo, lam=LAMS), plain.loo),
    "loo_predict, 20 λ": on_data(partial(ridge.loo_predict, lam=LAMS), plain.loo_predict),
    "gcv, 20 λ": on_data(partial(ridge.gcv, lam=LAMS), plain.gcv),
    "reml, 20 λ": on_data(partial(ridge.reml, lam=LAMS), plain.reml),
    "reml_noise_var, 20 λ": on_data(partial(ridge.reml_noise_var, lam=LAMS), plain.reml_parts),
    "kfold": on_data(partial(ridge.kfold, lam=LAM), plain.kfold),
    "kfold, 20 λ": on_data(
        partial(ridge.kfold, lam=LAMS), partial(plain.kfold, solve=plain.path, lam=LAMS)
    ),
    "kfold_predict": on_data(partial(ridge.kfold_predict, lam=LAM), plain.kfold_predict),
    "loo_grid, 3 p, 20 λ": over_sizes(ridge.loo_grid, plain.loo),
    "gcv_grid, 3 p, 20 λ": over_sizes(ridge.gcv_grid, plain.gcv),
    "tune, of gcv": on_data(tune, plain.tune),
    "estimator_distribution, with std": on_data(law, plain.estimator_distribution),
    "posterior": on_data(partial(ridge.posterior, lam=LAM, noise_var=1), plain.posterior),
    "Posterior.predictive_variance": predictive_variance,
    "Posterior.sample, 20 draws": posterior_sample,
    "virtual_samples": on_data(partial(ridge.virtual_samples, lam=LAM), plain.virtual_samples),
    "Moments.from_samples": on_data(ridge.Moments.from_samples, plain.moments),
    "Moments.merge": merge,
    "Moments.fit": moments_fit,
    "Moments.mse": mse,
}
# What of a result the plain way gives first.
FIELDS = {ridge.Errors: "test", ridge.Moments: "var_y"}


def compare(job, ours, theirs):
    if isinstance(ours, ridge.Design):
        s = theirs[1]
        ours, theirs = ridge.dof(ours, LAM), (s**2 / (s**2 + ours.shape[0] * LAM)).sum()
    ours = getattr(ours, FIELDS[type(ours)]) if type(ours) in FIELDS else ours
    ours, theirs = (jax.tree.leaves(x)[0] for x in (ours, theirs))
    if "draws" not in job:
        require_agreement(ours, theirs, 1e-6, job)


def main(names):
    inputs = {name: Data(*shape) for name, shape in SHAPES.items()}
    shapes = (f"{name} {shape}" for name, shape in SHAPES.items())
    row = table("Breadth", "function", *shapes, "tiny, jitted", "tall, first call")
    for name, job in JOBS.items():
        if names and name.split(",")[0] not in names:
            continue
        cells, firsts = [], {}
        jax.clear_caches()
        for shape, data in inputs.items():
            ours, arguments, theirs = job(data)
            calls = dict(ours=partial(ours, *arguments), plain=theirs)
            firsts[shape], best = race(calls, rounds=2, budget=1)
            compare(f"{name}, {shape}", *(call() for call in calls.values()))
            cells.append(f"{duration(best['ours'])}, {best['plain'] / best['ours']:.1f}×")
        ours, arguments, _ = job(inputs["tiny"])
        jitted = race(dict(ours=partial(jax.jit(ours), *arguments)), rounds=1)[1]["ours"]
        row(name, *cells, duration(jitted), duration(firsts["tall"]["ours"]))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(sys.argv[1:])

"""Many targets: one λ for each group of features, and then one overall λ for each target.

Usage: python examples/group_penalties.py [--small]
"""

import sys

import jax.numpy as jnp
import numpy as np

import jaxridge as ridge

n, width, targets = (60, 8, 20) if "--small" in sys.argv else (400, 60, 2000)
rng = np.random.default_rng(0)
groups = np.repeat(np.arange(3), width)
coef = rng.normal(size=(len(groups), targets)) * np.array([1, 0.2, 0.02])[groups, None] / width**0.5
X = rng.normal(size=(2 * n, len(groups)))
Y = X @ coef + rng.uniform(0.3, 2, (1, targets)) * rng.normal(size=(2 * n, targets))
(X, X_new), (Y, Y_new) = np.split(X, 2), np.split(Y, 2)


def report(name, fit):
    error = jnp.mean(fit.residuals(X_new, Y_new) ** 2)
    print(f"{name:28} held-out error {error:.4f}")
    return error


plain = ridge.factor(X)
shared = ridge.tune(lambda lam: ridge.loo(plain, Y, lam).mean())
before = report("one λ", ridge.fit(plain, Y, shared.lam))

# The penalty is lam·‖Γb‖², so a group's Γ is the root of its λ.
by_group = ridge.tune(
    lambda lams: ridge.kfold(X, Y, 1.0, tikhonov=jnp.sqrt(lams)[groups]).mean(), jnp.ones(3)
)
design = ridge.factor(X, tikhonov=jnp.sqrt(by_group.lam)[groups])
after = report("one λ per group", ridge.fit(design, Y, 1.0))

by_target = ridge.tune(lambda lams: ridge.loo(design, Y, lams, per_target=True), jnp.ones(targets))
report("and a factor per target", ridge.fit(design, Y, by_target.lam, per_target=True))
print("λ per group:", by_group.lam)
assert after < before

"""Derivatives in every array argument, against those of a plain solve."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.test_util import check_grads
from problems import population_rows, problem, reml_constants

import jaxridge as ridge

pytestmark = pytest.mark.usefixtures("merged_folds")

pytestmark = pytest.mark.usefixtures("x64")


def fits(X, y, lam, noise, test_x, test_y, **options):
    design = ridge.factor(X, **options)
    belief = ridge.posterior(design, y, lam, noise_var=noise[0])
    ours = [
        ridge.fit(X, y, lam, **options).predict(test_x),
        ridge.resolvent(design, lam),
        ridge.dof(design, lam),
        belief.predictive_variance(test_x),
    ]
    G, R, m, Xc = oracle.parts(X, lam, xp=jnp, **options)
    d, total = (
        test_x - (m @ X)[None],
        len(X) if options["weights"] is None else options["weights"].sum(),
    )
    theirs = [
        oracle.smoother(X, test_x, lam, xp=jnp, **options) @ y,
        R,
        jnp.trace(G @ Xc),
        noise[0] * (1 + m.sum() / total + ((d @ R) * d).sum(1)),
    ]
    return ours, theirs


def exact_errors(X, y, lam, noise, test_x, test_y, **options):
    noise = noise[0] if options["intercept"] == "fit" and options["weights"] is None else noise
    errors = ridge.errors(
        X, y, lam, noise_var=noise, test=ridge.Moments.from_samples(test_x, test_y), **options
    )
    theirs = oracle.errors(X, y, lam, noise, test_x, test_y, xp=jnp, **options)
    return [errors.train, errors.bias2, errors.variance], theirs[:3]


def leave_one_out(X, y, lam, noise, test_x, test_y, weights, **options):
    w = jnp.ones(len(X)) if weights is None else weights

    def refit(row):
        rest = w * (1 - row)
        return (
            oracle.smoother(
                X, (row @ X)[None], lam, weights=rest, total=w.sum(), xp=jnp, **options
            )[0]
            @ y
        )

    theirs = w @ (y - jax.vmap(refit)(jnp.eye(len(X)))) ** 2 / w.sum()
    return [ridge.loo(X, y, lam, weights=weights, **options)], [theirs]


def folds(X, y, lam, noise, test_x, test_y, **options):
    theirs = oracle.held_out(X, y, lam, oracle.blocks(len(X), 2), xp=jnp, **options)[0]
    return [ridge.kfold(X, y, lam, folds=2, **options)], [theirs]


def streamed(X, y, lam, noise, test_x, test_y, weights, **options):
    first, second = (
        ridge.Moments.from_samples(
            X[i::2], y[i::2], weights=None if weights is None else weights[i::2]
        )
        for i in (0, 1)
    )
    ours = ridge.Moments.from_samples(test_x, test_y).mse(first.merge(second).fit(lam, **options))
    H = oracle.smoother(X, test_x, lam, weights=weights, xp=jnp, **options)
    return [ours], [((H @ y - test_y) ** 2).mean()]


def grid(X, y, lam, noise, test_x, test_y, **options):
    test, ps = ridge.Moments.from_samples(test_x, test_y), (4, 9)
    ours = ridge.error_grid(
        X[None], y[None], lam[None], ps=ps, noise_var=noise[0], test=test, **options
    )
    theirs = [
        oracle.errors(X[:, :p], y, lam, noise[0], test_x[:, :p], test_y, xp=jnp, **options)
        for p in ps
    ]
    return [ours.train, ours.test], [jnp.array([(x[0], x[1] + x[2]) for x in theirs])]


def arguments(kind):
    X, y, options = problem(kind)
    test_x, test_y = population_rows(X.shape[1])
    arrays = dict(
        X=X, y=y, lam=0.2, noise=np.linspace(0.2, 0.6, len(X)), test_x=test_x, test_y=test_y
    )
    intercept = options.pop("intercept")
    return jax.tree.map(jnp.asarray, {**arrays, **options}), intercept


def assert_same_derivatives(pair, arrays, direction):
    """Compare reverse mode, and forward over reverse, of a fixed nonlinear summary."""

    def derivatives(side):
        def summary(arrays):
            return sum(jnp.sin(x + 1).sum() for x in pair(arrays)[side])

        return jax.jit(lambda at: jax.jvp(jax.grad(summary), (at,), (direction,)))(arrays)

    for order, (ours, theirs) in enumerate(zip(derivatives(0), derivatives(1), strict=True)):
        for name, expected in theirs.items():
            if expected is not None:
                scale = 1e-8 * (1 + abs(expected).max())
                np.testing.assert_allclose(
                    ours[name], expected, atol=scale, err_msg=f"{name}, order {order + 1}"
                )


def random_direction(arrays):
    rng = np.random.default_rng(5)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape)), arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "kind"),
    [(fits, kind) for kind in ("orthonormal", "gram", "gram-wide", "wide-free")]
    + [(exact_errors, kind) for kind in ("tall-dead", "wide-dead", "gram-none")]
    + [(leave_one_out, "differences"), (leave_one_out, "wide"), (folds, "long"), (folds, "gram")]
    + [(streamed, "tall-dead"), (grid, "wide-drop")],
)
def test_first_and_second_derivatives(function, kind):
    arrays, intercept = arguments(kind)
    assert_same_derivatives(
        lambda at: function(**at, intercept=intercept), arrays, random_direction(arrays)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wide-dead", "differences", "wide-free"])
def test_derivatives_of_gcv_and_reml(kind):
    X, _, options = problem(kind)
    fixed = reml_constants(X, options)
    arrays, intercept = arguments(kind)
    # Both scores jump where a weight, or a penalty, leaves zero: hold those zeros still.
    masks = {
        name: arrays[name] != 0 for name in ("weights", "tikhonov") if np.ndim(arrays[name]) == 1
    }

    def pair(at):
        at = {**at, **{name: jnp.where(mask, at[name], 0) for name, mask in masks.items()}}
        data, options = (
            (at["X"], at["y"], at["lam"]),
            dict(intercept=intercept, weights=at["weights"], tikhonov=at["tikhonov"]),
        )
        design = ridge.factor(at["X"], **options)
        ours = [score(design, *data[1:]) for score in (ridge.gcv, ridge.reml, ridge.reml_noise_var)]
        gcv = oracle.gcv(*data, rows=len(fixed["counted"]), xp=jnp, **options)
        return ours, [gcv, *oracle.reml(*data, xp=jnp, **options, **fixed)]

    assert_same_derivatives(pair, arrays, random_direction(arrays))


@pytest.mark.slow
def test_finite_differences_down_to_a_models_parameters():
    @jax.jit
    def risk(parameters):
        coef, root, noise = parameters
        model = ridge.models.Linear(coef, noise, cov_x=root.T @ root)
        return ridge.sweep(
            jax.random.key(0), model, n=4, ps=[2, 5], lams=[0.1], draws=3, batch_size=2
        ).test.sum()

    at = jnp.linspace(-1, 1, 5), jnp.eye(5) + 0.1, jnp.asarray(0.3)
    direction = random_direction(at)
    ahead, behind = (
        risk(jax.tree.map(lambda x, d, h=h: x + h * d, at, direction)) for h in (1e-6, -1e-6)
    )
    slope = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, jax.grad(risk)(at), direction)))
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-6)


def test_a_singular_test_covariance_has_the_derivative_of_the_printed_formula():
    X, y, _ = problem("tall")
    G, cov = oracle.parts(X, 0.2)[0], np.diag([1.0, 0, 2, 0])

    def risk(cov):
        test = ridge.Moments.from_covariance(
            mean_x=X.mean(0), cov_x=cov, mean_y=0, cov_xy=np.zeros(4), var_y=1
        )
        return ridge.errors(X, y, 0.2, noise_var=0.5, test=test).test

    np.testing.assert_allclose(
        jax.grad(risk)(cov), np.outer(G @ y, G @ y) + 0.5 * G @ G.T, atol=1e-12
    )


@pytest.mark.slow
def test_matrices_of_a_very_tall_design():
    X, _, _ = problem("gram")
    arrays = dict(
        X=jnp.asarray(X.reshape(-1, 5)), lam=jnp.asarray(0.2), weights=jnp.arange(1500.0) % 3
    )

    def pair(at):
        G, R, _, Xc = oracle.parts(**at, xp=jnp)
        condition = jnp.sqrt(jnp.max(jnp.diag(R) * jnp.diag(jnp.linalg.inv(R))))
        return [ridge.shrinkage(**at), ridge.condition_number(**at)], [G @ Xc, condition]

    jax.tree.map(np.testing.assert_allclose, *pair(arrays))
    assert_same_derivatives(pair, arrays, random_direction(arrays))


@pytest.mark.slow
@pytest.mark.parametrize("draws", [1, 30], ids=["through the rows", "through a Cholesky factor"])
def test_posterior_draws_are_smooth_for_a_fixed_key(draws):
    X, y, _ = problem("tall-dead")

    def sample(X, lam):
        return ridge.posterior(X, y, lam, noise_var=0.5).sample(jax.random.key(0), draws)

    check_grads(jax.jit(sample), (jnp.asarray(X), jnp.asarray(0.2)), 2, ["rev"], 1e-5, 1e-5, 1e-5)

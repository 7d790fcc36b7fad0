"""Bad input gets an error that names the cause, and ordinary input the clean result."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from problems import data

import jaxridge as ridge

X, y = data()
NAN = np.where(np.arange(5) == 2, np.nan, X)
KEY = jax.random.key(0)


def population(**changes):
    given = dict(mean_x=np.zeros(5), cov_x=np.eye(5), mean_y=0, cov_xy=np.ones(5), var_y=5)
    return ridge.Moments.from_covariance(**{**given, **changes})


def grid(X=X, lams=(0.1,), ps=(2,), noise_var=1):
    return ridge.error_grid(X[None], y[None], lams, ps=ps, noise_var=noise_var, test=population())


BAD = {
    r"y has shape \(19,\).*\(20, 5\)": lambda: ridge.fit(X, y[1:], 1),
    r"X has shape \(20,\)": lambda: ridge.fit(y, y, 1),
    r"X has shape \(0, 5\).*empty": lambda: ridge.fit(X[:0], y[:0], 1),
    r"X has shape \(20, 0\).*empty": lambda: ridge.dof(X[:, :0], 1),
    r"X is not finite.*\(0, 2\)": lambda: ridge.fit(NAN, y, 1),
    r"X is not finite": lambda: jax.jit(lambda lam: ridge.fit(NAN, y, lam))(1.0),
    r"y is not finite": lambda: ridge.fit(X, pd.Series([None, *y[1:]], dtype="Float64"), 1),
    r"X must be a rectangular": lambda: ridge.fit([[1, 2], [3]], [1, 2], 1),
    r"X must hold real": lambda: ridge.fit(X + 1j, y, 1),
    r"lam must not be negative": lambda: ridge.fit(X, y, -1),
    r"lam is not finite": lambda: ridge.fit(X, y, np.inf),
    r"lam has shape \(3,\).*\(2,\)": lambda: ridge.fit(X, X[:, :2], [1, 2, 3], per_target=True),
    r'"fit", "drop" or "none"': lambda: ridge.fit(X, y, 1, intercept=True),
    r"weights has shape \(3,\).*\(20, 5\)": lambda: ridge.fit(X, y, 1, weights=[1, 2, 3]),
    r"weights must not be negative": lambda: ridge.fit(X, y, 1, weights=y),
    r"weights are all zero": lambda: ridge.fit(X, y, 1, weights=0 * y),
    r"tikhonov has shape \(4,\).*\(20, 5\)": lambda: ridge.fit(X, y, 1, tikhonov=np.ones(4)),
    r"already factored": lambda: ridge.fit(ridge.factor(X), y, 1, intercept="none"),
    r"X has shape \(20, 4\).*5 columns": lambda: ridge.fit(X, y, 1).predict(X[:, 1:]),
    r"singular": lambda: ridge.resolvent(X[:4], 0),
    r"too few rows": lambda: ridge.loo(X[:1], y[:1], 1),
    r"indefinite": lambda: population(cov_x=np.eye(5) - 0.3),
    r"not a covariance": lambda: population(var_y=1),
    r"cov_x has shape \(4, 4\)": lambda: population(cov_x=np.eye(4)),
    r"test.cov_xy has shape \(5,\).*\(20, 4\)": lambda: ridge.errors(
        X[:, 1:], y, 1, noise_var=1, test=population()
    ),
    r"test must be Moments": lambda: ridge.errors(X, y, 1, noise_var=1, test=(X, y)),
    r"noise_var has shape \(3,\)": lambda: ridge.errors(
        X, y, 1, noise_var=[1, 2, 3], test=population()
    ),
    r"noise_var must not be negative": lambda: grid(noise_var=-1),
    r"lams must not be negative": lambda: grid(lams=[-1]),
    r"X is not finite.*\(0, 0, 2\)": lambda: grid(NAN),
    r"ps must lie between 1 and the 5": lambda: grid(ps=[6]),
    r"draws is empty": lambda: ridge.sweep(
        KEY, ridge.models.Linear([1.0]), n=5, ps=[1], lams=[1], draws=0
    ),
    r"model lacks": lambda: ridge.sweep(KEY, object(), n=5, ps=[1], lams=[1], draws=1),
    r"folds is 21": lambda: ridge.kfold(X, y, 1, folds=21),
    r"row numbers": lambda: ridge.kfold(X, y, 1, folds=[([0, 1], [20])]),
    r"must return a scalar": lambda: ridge.tune(lambda lam: lam * jnp.ones(2)),
    r"init must be positive": lambda: ridge.tune(jnp.log, 0.0),
    r"bounds must satisfy": lambda: ridge.tune(jnp.log, bounds=(2, 1)),
    r"not finite at any": lambda: ridge.tune(lambda lam: jnp.log(-lam)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


@pytest.mark.slow
def test_under_a_trace_bad_values_spoil_their_own_problem_alone():
    designs, lams = np.stack([X, NAN, X, X]), np.array([1, 1, -1, 1.0])
    noise, test = np.array([1, 1, 1, -1.0]), population()

    def risk(X, lam, noise):
        return ridge.errors(X, y, lam, noise_var=noise, test=test).test

    for result in jax.tree.leaves(
        jax.jit(jax.vmap(jax.value_and_grad(risk, (0, 1, 2))))(designs, lams, noise)
    ):
        assert np.isfinite(result[0]).all() and np.isnan(result[1:]).all()
    cells = jax.jit(
        lambda X, lams: ridge.error_grid(X, np.stack([y, y]), lams, ps=[5], noise_var=1, test=test)
    )(designs[:2], lams[1:3])
    assert np.isnan(cells.test[:, 0]).tolist() == [[False, True], [True, True]]
    assert cells.test[0, 0, 0].item() == pytest.approx(risk(X, 1.0, 1.0).item(), rel=1e-5)


def test_ordinary_input_gives_the_clean_result():
    whole, targets = np.round(4 * X).astype(int), np.round(4 * y).astype(int)
    clean = ridge.fit(jnp.asarray(whole, float), jnp.asarray(targets, float), 1.0).coef
    frame = pd.DataFrame(whole).astype({0: "Int64", 1: "float32"})
    for rows, column in [
        (whole.tolist(), tuple(targets)),
        (whole.astype("int8"), targets),
        (frame, pd.Series(targets)),
        (np.asfortranarray(whole, float), targets.astype(object)),
        (jnp.asarray(whole, jnp.bfloat16), targets.astype("float16")),
    ]:
        coef = ridge.fit(rows, column, 1).coef
        assert coef.dtype == np.float32
        np.testing.assert_allclose(coef, clean, rtol=1e-5)


@pytest.mark.slow
def test_labelled_and_forward_folds(x64):
    import oracle
    from sklearn.model_selection import TimeSeriesSplit

    splits = ridge.forward_splits(20, 3, gap=2)
    for ours, theirs in zip(splits, TimeSeriesSplit(3, gap=2).split(X), strict=True):
        jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    score, predictions = oracle.held_out(X, y, 0.1, splits)
    assert ridge.kfold(X, y, 0.1, folds=iter(splits)).item() == pytest.approx(score)
    np.testing.assert_allclose(
        ridge.kfold_predict(X, y, 0.1, folds=splits), np.r_[[np.nan] * 5, predictions]
    )
    labels = pd.Series([f"row {i}" for i in range(20)])
    assert ridge.kfold(X, y, 0.1, folds=labels).item() == pytest.approx(ridge.loo(X, y, 0.1).item())


def test_importing_changes_no_setting_and_loads_no_extra():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxridge
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"sklearn", "matplotlib", "xarray"} & set(sys.modules)
assert not [name for name in dir(jaxridge) if name.startswith("test")]
"""
    subprocess.run([sys.executable, "-c", script], check=True)

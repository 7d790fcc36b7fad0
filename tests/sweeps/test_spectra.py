"""`Spectra`: factor once, then evaluate, differentiate and tune."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxridge as ridge

KEY, LAMS = jax.random.key(0), np.array([0, 1e-3, 0.1], "float32")
GRID = dict(n=8, ps=[9, 1, 3], draws=5)


@pytest.fixture(scope="module")
def model():
    return ridge.models.Linear(jnp.linspace(-1, 1, 9), 0.5)


@pytest.fixture(scope="module")
def spectra(model):
    return ridge.factor_sweep(KEY, model, **GRID)


@pytest.mark.slow
def test_errors_are_those_of_a_sweep(model, spectra):
    swept, stored = ridge.sweep(KEY, model, **GRID, lams=LAMS), spectra.errors(LAMS)
    assert (stored.ps, stored.draws) == (swept.ps, swept.draws)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-7), stored, swept)


def test_one_lam_in_all_for_each_p_or_for_each_cell(spectra):
    cells, picks = np.asarray(spectra.errors(LAMS).test), np.arange(15).reshape(5, 3) // 2 % 3
    for index in (1, picks[0], picks):
        expected = np.take_along_axis(cells, np.broadcast_to(index, (5, 3))[..., None], 2)
        np.testing.assert_allclose(spectra.errors_at(LAMS[index]).test, expected[..., 0], 1e-5)


@pytest.mark.slow
def test_derivatives_in_lam_of_any_order(model, spectra):
    X, _, mean = model.sample(jax.random.fold_in(KEY, 2), 8)
    given = dict(noise_var=0.5, test=model.moments())
    losses = [
        lambda lam: spectra.errors_at(lam).test[2, 0],
        lambda lam: ridge.errors(X, mean, lam, **given).test,
    ]
    for transform in (jax.grad, jax.jacfwd, jax.grad):
        losses = [transform(loss) for loss in losses]
        np.testing.assert_allclose(*(jax.jit(loss)(0.3) for loss in losses), rtol=1e-3)


def test_tuning_the_mean_error_of_each_p(spectra):
    best = ridge.tune(lambda lam: spectra.errors_at(lam).test.mean(0), jnp.ones(3))
    fine = spectra.errors(np.logspace(-3, 4, 700)).test.mean(0)
    np.testing.assert_allclose(best.loss, fine.min(1), rtol=1e-4)


@pytest.mark.slow
def test_a_summarys_mean_has_the_same_slope(model, spectra):
    def summarised(lams, noise):
        noisy = ridge.models.Linear(model.coef, noise)
        return ridge.sweep_summary(KEY, noisy, **GRID, lams=lams, test=test).test.mean.sum()

    test, lams = model.moments(), LAMS[1:]
    in_lams, in_noise = jax.grad(summarised, (0, 1))(lams, 0.5)
    stored = jax.grad(lambda lams: spectra.errors(lams).test.mean(0).sum())(lams)
    np.testing.assert_allclose(in_lams, stored, rtol=1e-4)
    np.testing.assert_allclose(in_noise, 2 * spectra.errors(lams).variance.mean(0).sum(), 1e-4)


def test_bad_requests(model, spectra):
    with pytest.raises(MemoryError, match=r"GiB.*sweep"):
        ridge.factor_sweep(KEY, model, n=8, ps=range(1, 10), draws=10**9)
    with pytest.raises(ValueError, match="must broadcast"):
        spectra.errors_at(np.ones(5))
    with pytest.raises(ValueError, match="lam"):
        spectra.errors_at(-1)
    with pytest.raises(ValueError, match="lams"):
        ridge.sweep(KEY, model, **GRID, lams=None)
    with pytest.raises(ValueError, match="noise_var"):
        ridge.factor_grid(
            np.ones((2, 8, 9)), np.ones((2, 8)), ps=[1], noise_var=-1, test=model.moments()
        )


def test_a_traced_bad_lam_spoils_only_its_cells(spectra):
    errors = jax.jit(ridge.Spectra.errors_at)(spectra, np.float32([1, -1, 0]))
    assert np.isnan(errors.test).tolist() == [[False, True, False]] * 5


def test_summaries_of_different_models_do_not_merge(model):
    first, second = (
        ridge.sweep_summary(KEY, x, n=8, ps=[3], lams=LAMS, draws=range(i, i + 5))
        for i, x in ((0, model), (5, ridge.models.Linear(model.coef, 2.0)))
    )
    with pytest.raises(ValueError, match="differ in their model"):
        first.merge(second)

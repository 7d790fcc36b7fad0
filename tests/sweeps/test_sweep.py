import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import jaxridge as ridge

KEY = jax.random.key(0)
GRID = dict(n=8, ps=[1, 3, 5], lams=np.array([1e-3, 0.1]))


@pytest.fixture(scope="module")
def model():
    return ridge.models.Polynomial(jnp.exp, 5, 0.1)


@pytest.fixture(scope="module")
def whole(model):
    return ridge.sweep(KEY, model, **GRID, draws=20_000)


def assert_same(ours, theirs):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=5e-4, atol=1e-7), ours, theirs)


@pytest.mark.slow
def test_a_draw_depends_only_on_the_key_and_its_number(model, whole):
    X, _, mean = model.sample(jax.random.fold_in(KEY, 7), 8)
    alone = ridge.errors(X, mean, GRID["lams"], noise_var=0.1, test=model.moments())
    assert_same(alone.test, whole.test[7, 2])
    part = jax.tree.map(lambda x: x[3:25:3], whole)
    assert_same(ridge.sweep(KEY, model, **GRID, draws=range(3, 25, 3), batch_size=3), part)
    assert_same(
        jax.jit(lambda key, m: ridge.sweep(key, m, **GRID, draws=range(3, 25, 3)))(KEY, model), part
    )


def test_chunks_resume(model, whole):
    first = next(ridge.sweep_chunks(KEY, model, **GRID, draws=20_000))
    assert 0 < len(first.draws) < 20_000
    rest = ridge.sweep_chunks(KEY, model, **GRID, draws=range(first.draws.stop, 20_000))
    assert_same(jax.tree.map(lambda *x: np.concatenate(x), first, *rest), whole)
    assert not list(ridge.sweep_chunks(KEY, model, **GRID, draws=range(5, 5)))


@pytest.mark.slow
def test_summaries_match_the_cells_and_merge(model, whole):
    summary = ridge.sweep_summary(KEY, model, **GRID, draws=20_000)
    halves = [
        ridge.sweep_summary(KEY, model, **GRID, draws=range(i, i + 10_000)) for i in (0, 10_000)
    ]
    q = np.array([0, 0.05, 0.5, 0.95, 1])
    for result in (summary, halves[0].merge(halves[1])):
        for tally, cells in ((result.train, whole.train), (result.test, whole.test)):
            cells = np.asarray(cells, float)
            np.testing.assert_allclose(tally.mean, cells.mean(0), rtol=2e-5)
            np.testing.assert_allclose(tally.stderr, cells.std(0, ddof=1) / 20_000**0.5, rtol=1e-4)
            np.testing.assert_allclose(tally.quantile(q), np.quantile(cells, q, axis=0), rtol=1e-2)
        np.testing.assert_allclose(result.best.test, whole.test.min((1, 2)), rtol=5e-4)
        assert (result.best.p == whole.best().p).mean() > 0.999
    places = np.unravel_index(np.reshape(whole.test, (20_000, -1)).argmin(1), (3, 2))
    np.testing.assert_array_equal(whole.best().p, np.array(GRID["ps"])[places[0]])
    np.testing.assert_allclose(whole.best().lam, GRID["lams"][places[1]], rtol=1e-6)
    with pytest.raises(ValueError, match="count twice"):
        summary.merge(halves[0])


def test_a_million_draws_stay_accurate_in_float32():
    from jaxridge._sweeps.tally import add_draws, empty_tally

    rng = np.random.default_rng(0)
    values = np.stack(
        [1000 + rng.normal(size=10**6), np.abs(rng.standard_cauchy(10**6))], 1
    ).astype("float32")
    start = empty_tally(jnp.asarray(values[:7]), True)
    tally = jax.lax.scan(
        lambda t, x: (add_draws(t, x, jnp.ones(20, bool)), None), start, values.reshape(-1, 20, 2)
    )[0]
    values, q = values.astype(float), np.array([0.01, 0.25, 0.5, 0.75, 0.99])
    np.testing.assert_allclose(tally.mean, values.mean(0), rtol=1e-6)
    np.testing.assert_allclose(tally.std, values.std(0, ddof=1), rtol=1e-5)
    np.testing.assert_allclose(tally.quantile(q)[:, 0], np.quantile(values[:, 0], q), atol=0.01)
    np.testing.assert_allclose(tally.quantile(q)[:, 1], np.quantile(values[:, 1], q), rtol=0.01)


@pytest.mark.slow
def test_the_tuned_lam_of_every_draw_and_p(model):
    tuned = ridge.sweep_tune(KEY, model, n=8, ps=GRID["ps"], draws=5)
    fine = ridge.sweep(
        KEY, model, n=8, ps=GRID["ps"], lams=np.r_[0, np.logspace(-6, 3, 500)], draws=5
    )
    np.testing.assert_allclose(tuned.loss, fine.test.min(2), rtol=5e-4)
    assert tuned.converged.all()


@pytest.mark.slow
def test_an_optimiser_is_read_anew_at_each_call(model):
    rate = 0.0
    optimizer = optax.sgd(lambda _: rate)
    still = ridge.sweep_tune(KEY, model, n=8, ps=[3], draws=2, optimizer=optimizer)
    rate = 0.5
    moved = ridge.sweep_tune(KEY, model, n=8, ps=[3], draws=2, optimizer=optimizer)
    assert (moved.loss < still.loss).any()


def test_a_users_model_needs_no_base_class_and_may_change():
    @dataclasses.dataclass
    class Line:
        slope: float
        noise_var = 0.0

        def sample(self, key, n):
            X = jax.random.normal(key, (n, 1))
            return X, self.slope * X[:, 0], self.slope * X[:, 0]

        def moments(self):
            return ridge.Moments.from_covariance(
                mean_x=[0], cov_x=[[1]], mean_y=0, cov_xy=[self.slope], var_y=self.slope**2
            )

    line = Line(1.0)
    before = ridge.sweep(KEY, line, n=8, ps=[1], lams=[1.0], draws=2).test
    line.slope = 2.0
    np.testing.assert_allclose(
        ridge.sweep(KEY, line, n=8, ps=[1], lams=[1.0], draws=2).test, 4 * before, rtol=1e-5
    )


@pytest.mark.slow
def test_features_redrawn_with_each_draw():
    model = ridge.models.RandomFeatures(jnp.ones(3), 5, 0.1)
    result = ridge.sweep(KEY, model, **GRID, draws=2)
    model_key, sample_key = jax.random.split(jax.random.fold_in(KEY, 1))
    drawn = model.draw(model_key)
    X, _, mean, x, _, y = (
        np.asarray(x, float) for x in (*drawn.sample(sample_key, 8), *drawn.sample(KEY, 400_000))
    )
    _, bias2, variance, _ = oracle.errors(X, mean, 0.1, 0.1, x, y)
    assert result.test[1, 2, 1].item() == pytest.approx(bias2 + variance + 0.1, rel=0.01)


@pytest.mark.slow
def test_noise_that_differs_by_row():
    model = ridge.models.Multiplicative(jnp.exp, ridge.models.Powers(5), 0.25)
    X, _, mean = model.sample(jax.random.fold_in(KEY, 1), 8)
    alone = ridge.errors(X, mean, GRID["lams"], noise_var=0.25 * mean**2, test=model.moments())
    assert_same(ridge.sweep(KEY, model, **GRID, draws=2).test[1, 2], alone.test)


def test_a_result_that_cannot_fit_is_refused(model):
    with pytest.raises(MemoryError, match=r"GiB.*sweep_summary"):
        ridge.sweep(KEY, model, n=8, ps=[1, 2], lams=np.ones(1000), draws=10**9)


def test_progress_is_shown_on_request_and_never_when_redirected(model, whole, capsys):
    ridge.sweep(KEY, model, **GRID, draws=20_000)
    assert capsys.readouterr().err == ""
    ridge.sweep(KEY, model, **GRID, draws=20_000, progress=True)
    assert "draw/s" in capsys.readouterr().err


def test_labels(whole):
    dataset = whole.to_xarray()
    assert dataset.test.sel(draw=4, p=3).values.tolist() == whole.test[4, 1].tolist()
    np.testing.assert_allclose(dataset.lam, GRID["lams"], rtol=1e-6)


def test_blas_has_its_threads_between_chunks():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    model = ridge.models.Linear(np.ones(2), 0.1)
    given = dict(n=5, ps=[2], lams=np.ones(64), draws=20_000)
    with threadpool_limits(2):
        first, second = (ridge.sweep_chunks(jax.random.key(i), model, **given) for i in (0, 1))
        next(first), next(second)
        assert threads() == {2}
        first.close(), second.close()
        assert threads() == {2}


def test_a_nan_draw_has_no_best_cell_however_large_the_grid():
    model = ridge.models.Linear(jnp.ones(10), 0.1)
    result = ridge.sweep(KEY, model, n=5, ps=range(1, 11), lams=np.logspace(-1, 1, 30), draws=100)
    spoilt = jax.tree.map(lambda x: x.at[7].set(jnp.nan), result)
    assert np.flatnonzero(np.isnan(spoilt.best(result.lams).test)).tolist() == [7]

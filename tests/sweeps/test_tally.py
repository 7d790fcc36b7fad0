"""Statistics over draws, for values of any magnitude and grids of any size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxridge._sweeps import tally as _tally
from jaxridge._sweeps.tally import add_draws, empty_tally, merge_tallies
from jaxridge._tuning.hoisting import steps_within

DRAWS = 2000


@jax.jit
def tally_of(values):
    """In two halves with pivots of their own, each added in two chunks."""
    halves = []
    for half in values.reshape(2, 2, -1, values.shape[1]):
        tally = empty_tally(half[0, :9], True)
        for chunk in half:
            tally = add_draws(tally, chunk, jnp.ones(len(chunk), bool))
        halves.append(tally)
    return merge_tallies(*halves)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(place=st.floats(-1, 1), dtype=st.sampled_from([np.float32, np.float64]))
def test_any_units(place, dtype):
    rng, (decades, tail) = np.random.default_rng(0), (34, 25) if dtype is np.float32 else (303, 200)
    unit = 10.0 ** (place * decades)
    plain, close = rng.lognormal(size=DRAWS), 1e3 + rng.uniform(0, 300, DRAWS)
    mostly_zero = plain * (np.arange(DRAWS) % 3 == 0)
    outlier = np.r_[plain[:-1], 10.0 ** min(tail, (1 - place) * decades)]
    values = (unit * np.c_[plain, close, mostly_zero, outlier]).astype(dtype)
    with jax.enable_x64(dtype is np.float64):
        tally = tally_of(values)
        found = map(np.asarray, (tally.mean, tally.std, tally.quantile([0.3, 0.9])))
        mean, std, quantiles = (x.astype(float) for x in found)
    scale, tolerance = values.max(0).astype(float), 100 * np.finfo(dtype).eps
    assert_allclose(mean / scale, (values / scale).mean(0), rtol=tolerance)
    assert_allclose(std / scale, (values / scale).std(0, ddof=1), rtol=tolerance)
    want = np.quantile(values.astype(float), [0.3, 0.9], axis=0)
    assert_allclose(quantiles / unit, want / unit, rtol=0.03, atol=1e-2 * (want == 0).any())


@pytest.mark.parametrize("on_cpu", [True, False])
def test_no_index_spans_every_bin(on_cpu, monkeypatch):
    monkeypatch.setattr(_tally, "on_cpu", lambda: on_cpu)

    def median(values):
        tally = add_draws(empty_tally(values, True), values, jnp.ones(2, bool))
        return merge_tallies(tally, tally).median

    traced = jax.make_jaxpr(median)(jax.ShapeDtypeStruct((2, 3000, 1000), "float32"))
    lengths = [max(x.aval.shape, default=1) for s in steps_within(traced.jaxpr) for x in s.outvars]
    assert max(lengths) == 3_000_000

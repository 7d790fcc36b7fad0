import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxridge as ridge
from jaxridge import plot

MODEL, PS, LAMS = (
    ridge.models.Linear(np.ones(32) / 6, 0.1),
    [2, 4, 8, 16, 32],
    np.array([0, 0.1, 1]),
)


@pytest.fixture(scope="module")
def result():
    yield ridge.sweep(jax.random.key(0), MODEL, ns=[6, 12], ps=PS, lams=LAMS, draws=5)
    plt.close("all")


def lines(ax):
    return {line.get_label(): line for line in ax.lines}


def test_several_lams_the_envelope_and_the_theory(result):
    theory = ridge.asymptotic_errors(MODEL.moments(), LAMS, n=[6, 12], ps=PS)
    ax = plot.error_curves(result.mean(), n=12, lam=[0, "best"], x="p/n", theory=theory)
    drawn, mean = lines(ax), np.mean(result.test, 0)[1]
    np.testing.assert_allclose(
        drawn["λ = 0"].get_xydata(), np.c_[np.divide(PS, 12), mean[:, 0]], 1e-6
    )
    np.testing.assert_allclose(drawn["best λ"].get_ydata(), mean.min(1), 1e-6)
    np.testing.assert_allclose(ax.lines[3].get_ydata(), theory.test[1].min(1), 1e-6)
    assert drawn["p = n"].get_xdata()[0] == 1 and ax.get_xscale() == "log"
    assert "mean of 5 draws" in ax.get_ylabel()


def test_a_label_a_colour_and_n_on_the_axis(result):
    ax = plot.error_curves(result, p=8, lam=0.1, train=False, label="ours", color="k")
    ours = lines(ax)["ours"]
    np.testing.assert_allclose(ours.get_xydata().T, [[6, 12], result.median().test[:, 2, 1]], 1e-6)
    assert ours.get_color() == "k"


def test_a_vanishing_training_error_sets_no_limit(result):
    ax = plot.error_curves(result, n=6, lam=0)
    assert ax.get_ylim()[0] >= np.min(result.test) / 100


def test_the_tuned_lam_is_a_vertical_line_in_sight():
    tuned = ridge.tune(lambda lam: 1 + (jax.numpy.log(lam) - 1) ** 2 / 100 + lam**2 / 1e4)
    ax = plot.tuning_trace(tuned)
    np.testing.assert_allclose(ax.lines[-1].get_xdata(), tuned.lam, rtol=1e-6)
    assert ax.get_ylim()[0] < tuned.loss < ax.get_ylim()[1]


def test_errors_name_what_to_pass(result):
    with pytest.raises(ValueError, match="varies in n and p"):
        plot.error_curves(result, lam=0.1)
    with pytest.raises(ValueError, match=r"has n in \[6, 12\]"):
        plot.heat_map(result, n=7)
    with pytest.raises(ValueError, match="must come from"):
        plot.error_curves(result.test)

"""NIST's certified least-squares results, and the ridge path of the Longley data."""

import re
from pathlib import Path

import numpy as np
import pytest

import jaxridge as ridge

DATA = Path(__file__).parents[3] / "shared" / "data"
pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.skipif(not DATA.exists(), reason="../shared/data is absent"),
]

DIGITS_OF_QR = dict(
    Norris=12.5, Pontius=13.9, NoInt1=14.7, NoInt2=15, Filip=8.1, Longley=10.9,
    Wampler1=9.3, Wampler2=13.7, Wampler3=9.1, Wampler4=7.8, Wampler5=5.9,
)  # fmt: skip


@pytest.mark.sampled
@pytest.mark.parametrize("name", DIGITS_OF_QR)
def test_nist(name):
    text = (DATA / "nist" / f"{name}.dat").read_text()
    certified = {int(i): float(value) for i, value in re.findall(r"^ +B(\d+) +(\S+)", text, re.M)}
    table = np.loadtxt(text.splitlines()[60:])
    X = table[:, 1:] if name == "Longley" else table[:, 1:] ** np.arange(1, max(certified) + 1)
    fit = ridge.fit(X, table[:, 0], 0, intercept="fit" if 0 in certified else "none")
    ours = np.r_[fit.intercept, fit.coef][list(certified)]
    assert np.abs(ours / list(certified.values()) - 1).max() < 10 ** (1.5 - DIGITS_OF_QR[name])


def test_longley_path():
    """The figures are from the README of Michael Friendly's genridge package."""
    table = np.loadtxt(DATA / "longley_r.csv", delimiter=",", skiprows=1)
    X, y, lams = table[:, [1, 2, 3, 4, 5, 0]], table[:, 6], np.array([0, 0.01, 0.08]) / 16
    X = (X - X.mean(0)) / X.std(0)
    fit = ridge.fit(X, y, lams)
    expected = [
        [-3.447192, -1.827886, -0.696210, -0.344197, 8.431972, 0.157380],
        [-0.179797, -1.361047, -0.588140, -1.003168, 5.656287, -0.026122],
        [1.090705, -1.086421, -0.458252, -0.085963, 2.641649, 0.570252],
    ]
    np.testing.assert_allclose(fit.coef, expected, atol=5e-7, rtol=0)
    np.testing.assert_allclose(ridge.dof(X, lams), [6, 5.135, 4.128], atol=5e-4, rtol=0)
    law = ridge.estimator_distribution(
        X, y, lams, noise_cov=(fit.residuals(X, y)[0] ** 2).sum() / 9
    )
    np.testing.assert_allclose((law.std**2).sum(1), [18.1190, 4.0423, 0.5873], atol=5e-5, rtol=0)

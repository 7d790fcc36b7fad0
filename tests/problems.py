"""Seeded problems, awkward ones above all."""

import numpy as np

# name: (n, p, degenerate, intercept, weights, tikhonov)
KINDS = {
    "tall": (12, 4, False, "fit", None, None),
    "wide": (6, 9, False, "fit", None, None),
    "square": (6, 5, False, "fit", None, None),
    "tall-dead": (12, 5, True, "drop", "zeros", None),
    "wide-dead": (7, 10, True, "fit", "zeros", "diagonal"),
    "wide-drop": (6, 9, True, "drop", None, None),
    "wide-none": (6, 9, True, "none", "positive", None),
    "differences": (12, 5, True, "fit", "positive", "differences"),
    "wide-free": (6, 8, False, "none", None, "free"),
    "orthonormal": (8, 4, False, "none", None, None),
    "long": (60, 4, True, "fit", "zeros", None),
    "gram": (150, 50, False, "fit", "zeros", "diagonal"),
    "gram-dead": (90, 50, True, "drop", None, "differences"),
    "gram-none": (152, 50, True, "none", None, None),
    "gram-wide": (20, 70, False, "fit", "zeros", None),
}


def problem(kind, seed=0):
    """X, y and the options of one kind of problem."""
    n, p, degenerate, intercept, weighting, penalty = KINDS[kind]
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 0.5
    if kind == "orthonormal":
        X = np.linalg.qr(X)[0]
    if degenerate:
        X = np.maximum(X, 0)
        X[:, 1], X[:, 3], X[4] = 0, X[:, 0], X[2]
        X[4, 3] = X[4, 0]
    y = X @ rng.normal(size=p) / p**0.5 + np.sin(3 * X[:, 2]) + 0.3 * rng.normal(size=n) + 1
    weights = None if weighting is None else rng.uniform(0.5, 2, n)
    if weighting == "zeros":
        weights[[0, 3]] = 0
    tikhonov = {
        None: None,
        "diagonal": rng.uniform(0.5, 2, p),
        "free": np.r_[0, 0, rng.uniform(0.5, 2, p - 2)],
        "differences": np.diff(np.eye(p), axis=0),
    }[penalty]
    return X, y, dict(intercept=intercept, weights=weights, tikhonov=tikhonov)


def population_rows(p, m=15, seed=1):
    rng = np.random.default_rng(seed)
    x = 1.3 * rng.normal(size=(m, p)) + 0.2
    return x, np.cos(x[:, 0]) + x[:, -1]


def reml_constants(X, options):
    """What the oracle holds fixed: the rows that count, and the rank of Γ."""
    weights, tikhonov = options["weights"], options["tikhonov"]
    matrix = tikhonov if tikhonov is None or tikhonov.ndim == 2 else np.diag(tikhonov)
    return dict(
        counted=np.arange(len(X)) if weights is None else np.flatnonzero(weights),
        rank=None if matrix is None else int(np.linalg.matrix_rank(matrix)),
    )


def data(n=20, p=5):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X.sum(1) + 0.1 * rng.normal(size=n)

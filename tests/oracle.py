"""Textbook ridge regression with dense matrices, independent of the package.

`xp` is NumPy, or jax.numpy where a test differentiates the plain solve.
"""

import numpy as np


def penalty_matrix(tikhonov, p, xp=np):
    if tikhonov is None:
        return xp.eye(p)
    return xp.diag(tikhonov**2) if tikhonov.ndim == 1 else tikhonov.T @ tikhonov


def parts(X, lam, intercept="fit", weights=None, tikhonov=None, total=None, xp=np):
    """G with coef = G y, the resolvent, the mean's weights, and the centred rows."""
    n, p = X.shape
    w = xp.ones(n) if weights is None else weights
    m = w / w.sum() * float(intercept != "none")
    Xc = X - (m @ X)[None]
    a = lam * (w.sum() if total is None else total)
    R = xp.linalg.inv(Xc.T @ (w[:, None] * Xc) + a * penalty_matrix(tikhonov, p, xp))
    return R @ (Xc.T * w[None]), R, m, Xc


def smoother(X, at, lam, intercept="fit", xp=np, **options):
    """The matrix that maps y to the predictions at the rows `at`."""
    G, _, m, _ = parts(X, lam, intercept, xp=xp, **options)
    return (at - (m @ X)[None]) @ G + m[None] if intercept == "fit" else at @ G


def errors(X, mean, lam, noise, test_x, test_y, weights=None, xp=np, **options):
    """Training error, squared bias, variance and spread, for one target and test rows."""
    n = len(X)
    w, s = xp.ones(n) if weights is None else weights, noise * xp.ones(n)
    T = xp.eye(n) - smoother(X, X, lam, weights=weights, xp=xp, **options)
    H = smoother(X, test_x, lam, weights=weights, xp=xp, **options)
    Q, miss = H.T @ H / len(H), H @ mean - test_y
    g = H.T @ miss / len(H)
    train = w @ ((T @ mean) ** 2 + T**2 @ s) / w.sum()
    return train, (miss**2).mean(), xp.diag(Q) @ s, xp.sqrt(4 * s @ g**2 + 2 * s @ Q**2 @ s)


def held_out(X, y, lam, splits, weights=None, xp=np, **options):
    """The pooled score of refits, and their predictions in the order of the splits."""
    w = xp.ones(len(X)) if weights is None else weights
    predictions = xp.concatenate(
        [
            smoother(X[fit], X[test], lam, weights=w[fit], total=w.sum(), xp=xp, **options) @ y[fit]
            for fit, test in splits
        ]
    )
    tested = np.concatenate([test for _, test in splits])
    return w[tested] @ (y[tested] - predictions) ** 2 / w[tested].sum(), predictions


def blocks(n, count):
    return [
        (np.setdiff1d(np.arange(n), test), test) for test in np.array_split(np.arange(n), count)
    ]


def gcv(X, y, lam, weights=None, rows=None, xp=np, **options):
    w = xp.ones(len(X)) if weights is None else weights
    H = smoother(X, X, lam, weights=weights, xp=xp, **options)
    return w @ (y - H @ y) ** 2 / w.sum() / (1 - xp.trace(H) / (rows or len(X))) ** 2


def reml(X, y, lam, intercept="fit", weights=None, tikhonov=None, counted=None, rank=None, xp=np):
    """Wood's (2011) form, and the noise variance. `counted` rows and Γ's `rank` are fixed."""
    n, p = X.shape
    w = xp.ones(n) if weights is None else weights
    counted, rank = np.arange(n) if counted is None else counted, rank or p
    S = lam * w.sum() * penalty_matrix(tikhonov, p, xp)
    if tikhonov is not None and tikhonov.ndim == 2 and len(tikhonov) == rank:
        prior = xp.linalg.slogdet(lam * w.sum() * tikhonov @ tikhonov.T)[1]
    elif rank < p:
        prior = xp.log(xp.sort(xp.diag(S))[p - rank :]).sum()
    else:
        prior = xp.linalg.slogdet(S)[1]
    if intercept != "none":
        X, S = xp.concatenate([xp.ones((n, 1)), X], 1), xp.pad(S, ((1, 0), (1, 0)))
    A = X.T @ (w[:, None] * X) + S
    b = xp.linalg.solve(A, X.T @ (w * y))
    dimensions = len(counted) - (len(S) - rank)
    variance = (w @ (y - X @ b) ** 2 + b @ S @ b) / dimensions
    twice = dimensions * (1 + xp.log(2 * np.pi * variance)) + xp.linalg.slogdet(A)[1] - prior
    return (twice - xp.log(w[counted]).sum()) / 2, variance

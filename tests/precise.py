"""Ridge regression in 60-digit arithmetic, with a fitted intercept."""

import mpmath
import numpy as np

mpmath.mp.dps = 60


def exact(x):
    return np.vectorize(mpmath.mpf, otypes=[object])(np.asarray(x, float))


def inverse(A):
    return np.array((mpmath.matrix(A.tolist()) ** -1).tolist(), object)


def coefficients(X, y, lam, weights=None):
    X, y, w = exact(X), exact(y), exact(np.ones(len(X)) if weights is None else weights)
    Xc = X - w @ X / w.sum()
    A = Xc.T @ (w[:, None] * Xc) + np.eye(X.shape[1], dtype=int) * w.sum() * mpmath.mpf(float(lam))
    return (inverse(A) @ (Xc.T @ (w * (y - w @ y / w.sum())))).astype(float)


def error_grid(X, mean, lams, noise_var, test_x, test_y, test_weights):
    """Training error, squared bias and variance for every leading p: `(3, P, len(lams))`."""
    X, mean, test_x, test_y, mass = map(exact, (X, mean, test_x, test_y, test_weights))
    (n, P), mass = X.shape, mass / mass.sum()
    Xc, fc, shifted = X - X.mean(0), mean - mean.mean(), test_x - X.mean(0)
    K, cross, gaps = Xc.T @ Xc, Xc.T @ fc, test_y - mean.mean()
    second, moment = shifted.T @ (mass[:, None] * shifted), shifted.T @ (mass * gaps)
    result = np.empty((3, P, len(lams)))
    for column, lam in enumerate(lams):
        a = n * mpmath.mpf(float(lam))
        for p in range(1, P + 1):
            R = inverse(K[:p, :p] + np.eye(p, dtype=int) * a)
            Z, b = np.eye(p, dtype=int) - a * R, R @ cross[:p]
            residual = fc - Xc[:, :p] @ b
            train = (residual @ residual + noise_var * (n - 1 - 2 * Z.trace() + (Z * Z).sum())) / n
            bias2 = mass @ gaps**2 - 2 * b @ moment[:p] + b @ second[:p, :p] @ b
            result[:, p - 1, column] = (
                train,
                bias2,
                noise_var * (mpmath.mpf(1) / n + (Z @ R * second[:p, :p]).sum()),
            )
    return result

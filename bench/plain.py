"""The plain NumPy way to each result: a Gram matrix for one λ, untested, and an SVD for a grid."""

import numpy as np
from scipy.optimize import minimize_scalar

LAM, LAMS = 0.1, np.logspace(-3, 1, 20)


def centred(X):
    return X - X.mean(0)


def smaller_gram(Xc):
    return Xc.T @ Xc if len(Xc) > Xc.shape[1] else Xc @ Xc.T


def penalised(Xc):
    return Xc.T @ Xc + len(Xc) * LAM * np.eye(Xc.shape[1])


def resolvent(X, Y):
    return np.linalg.inv(penalised(centred(X)))


def shrinkage(X, Y):
    return np.eye(X.shape[1]) - len(X) * LAM * resolvent(X, Y)


def condition_number(X, Y):
    A = penalised(centred(X))
    return np.sqrt((np.diag(A) * np.diag(np.linalg.inv(A))).max())


def dof(X, Y):
    d = np.linalg.eigvalsh(smaller_gram(centred(X)))
    return (d / (d + len(X) * LAMS[:, None])).sum(1)


def fit(X, Y, a=None):
    Xc, Yc = centred(X), centred(Y)
    A = smaller_gram(Xc) + (a or len(X) * LAM) * np.eye(min(X.shape))
    return np.linalg.solve(A, Xc.T @ Yc) if len(X) > X.shape[1] else Xc.T @ np.linalg.solve(A, Yc)


def factor(X, Y):
    return np.linalg.svd(centred(X), full_matrices=False)


def spectrum(X, Y):
    """U, s, Vᵀ, the shrinkage of each direction at each λ, and Uᵀy."""
    U, s, Vt = factor(X, Y)
    return U, s, Vt, s**2 / (s**2 + len(X) * LAMS[:, None]), U.T @ centred(Y)


def path(X, Y, a=None):
    _, s, Vt, _, along = spectrum(X, Y)
    a = len(X) * LAMS if a is None else a
    return Vt.T @ ((s / (s**2 + a[:, None]))[..., None] * along)


def errors(X, Y):
    """Test and training error, for x ~ N(0, I) and y = 0 at test, and unit training noise."""
    n, mean, Xc, Yc = len(X), X.mean(0), centred(X), centred(Y)
    R, cov = np.linalg.inv(penalised(Xc)), np.eye(X.shape[1])
    coef, leak = R @ (Xc.T @ Yc), n * LAM * R
    variance = 1 / n + ((R - leak @ R) * (cov + np.outer(mean, mean))).sum()
    test = (coef * (cov @ coef)).sum(0) + (Y.mean(0) - mean @ coef) ** 2 + variance
    return test, (((Yc - Xc @ coef) ** 2).sum(0) + n - 1 - len(R) + (leak**2).sum()) / n


def error_spread(X, Y):
    """In the setting of `errors`."""
    n, mean, Xc = len(X), X.mean(0), centred(X)
    R, p = np.linalg.inv(penalised(Xc)), X.shape[1]
    coef, edge = R @ (Xc.T @ Y), np.r_[-mean, 1]
    second, cov = np.diag(np.r_[np.ones(p), 0]) + np.outer(edge, edge), np.eye(p + 1) / n
    cov[:p, :p] = R - n * LAM * R @ R
    slope, product = second @ np.r_[coef, Y.mean(0)[None]], second @ cov
    return np.sqrt(4 * (slope * (cov @ slope)).sum(0) + 2 * (product * product.T).sum())


def left_out(X, Y):
    """The residuals at each λ in turn."""
    (U, _, _, Z, along), Yc = spectrum(X, Y), centred(Y)
    left = 1 - 1 / len(X) - Z @ (U**2).T
    return ((Yc - U @ (z[:, None] * along)) / h[:, None] for z, h in zip(Z, left, strict=True))


def loo(X, Y):
    return np.array([(residuals**2).mean(0) for residuals in left_out(X, Y)])


def loo_predict(X, Y):
    return np.array([Y - residuals for residuals in left_out(X, Y)])


def gcv(X, Y):
    *_, Z, along = spectrum(X, Y)
    squares = (centred(Y) ** 2).sum(0) - (Z * (2 - Z)) @ along**2
    return squares * len(X) / (len(X) - 1 - Z.sum(1, keepdims=True)) ** 2


def reml_parts(X, Y):
    *_, Z, along = spectrum(X, Y)
    return ((centred(Y) ** 2).sum(0) - Z @ along**2) / (len(X) - 1), np.log(1 - Z).sum(1)[:, None]


def reml(X, Y):
    n, (variance, logdet) = len(X), reml_parts(X, Y)
    return ((n - 1) * (1 + np.log(2 * np.pi * variance)) - logdet + np.log(n)) / 2


def tune(X, Y):
    """The best GCV score, summed over targets."""
    U, s, _ = factor(X, Y)
    n, along, total = len(X), ((U.T @ centred(Y)) ** 2).sum(1), (centred(Y) ** 2).sum()

    def score(log_lam):
        z = s**2 / (s**2 + n * np.exp(log_lam))
        return (total - (z * (2 - z)) @ along) * n / (n - 1 - z.sum()) ** 2

    return minimize_scalar(score, bounds=np.log(LAMS[[0, -1]]), options=dict(xatol=1e-8)).fun


def folds(X, Y, solve, a):
    """Each fold's rows and their predictions."""
    for test in np.array_split(np.arange(len(X)), 5):
        x, y = np.delete(X, test, 0), np.delete(Y, test, 0)
        yield test, (X[test] - x.mean(0)) @ solve(x, y, a) + y.mean(0)


def kfold(X, Y, solve=fit, lam=LAM):
    held_out = folds(X, Y, solve, len(X) * lam)
    return sum(((guess - Y[test]) ** 2).sum(-2) for test, guess in held_out) / len(X)


def kfold_predict(X, Y):
    return np.concatenate([guess for _, guess in folds(X, Y, fit, len(X) * LAM)])


def sizes(X):
    return tuple(X.shape[1] * i // 3 for i in (1, 2, 3))


def over_sizes(score, X, Y):
    return np.array([score(X[:, :p], Y) for p in sizes(X)])


def estimator_distribution(X, Y):
    """The mean and the standard deviations."""
    Xc = centred(X)
    R = np.linalg.inv(penalised(Xc))
    return R @ (Xc.T @ Y), np.sqrt(np.diag(R) - len(X) * LAM * (R**2).sum(1))


def posterior(X, Y):
    """The mean and the covariance."""
    Xc = centred(X)
    R = np.linalg.inv(penalised(Xc))
    return R @ (Xc.T @ Y), R


def virtual_samples(X, Y):
    p, q = X.shape[1], Y.shape[1]
    rows = np.r_[centred(X), (len(X) * LAM) ** 0.5 * np.eye(p)]
    return rows, np.r_[centred(Y), np.zeros((p, q))]


def moments(X, Y):
    """var_y, cov_x, cov_xy, mean_x and mean_y."""
    Xc, Yc, n = centred(X), centred(Y), len(X)
    return (Yc**2).mean(0), Xc.T @ Xc / n, Xc.T @ Yc / n, X.mean(0), Y.mean(0)


def merge(first, second):
    """Of equal counts."""
    dx, dy = ((first[i] - second[i]) / 2 for i in (3, 4))
    between = dy**2, np.outer(dx, dx), np.outer(dx, dy), 0, 0
    return [(a + b) / 2 + c for a, b, c in zip(first, second, between, strict=True)]


def mse(given, coef, intercept):
    var_y, cov_x, cov_xy, mean_x, mean_y = given
    offset = mean_y - mean_x @ coef - intercept
    return var_y + (coef * (cov_x @ coef - 2 * cov_xy)).sum(0) + offset**2

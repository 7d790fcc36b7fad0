"""A scikit-learn session on a small table, in a fresh process, with the import included."""

import importlib
import subprocess
import sys
import time

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.model_selection import GridSearchCV, cross_val_score, learning_curve
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder


def session(module, estimator):
    X, y = load_diabetes(return_X_y=True)
    encode = make_column_transformer((OneHotEncoder(), [1]), remainder="passthrough")
    began, kind = time.perf_counter(), getattr(importlib.import_module(module), estimator)
    imported = time.perf_counter() - began
    alphas = np.logspace(-4, 2, 7)
    model = Pipeline([("encode", encode), ("ridge", kind(alphas) if "CV" in estimator else kind())])
    grid = dict(ridge__fit_intercept=[True]) if "CV" in estimator else dict(ridge__alpha=alphas)
    score = cross_val_score(model, X, y).sum() + learning_curve(model, X, y)[2].sum()
    score += GridSearchCV(model, grid).fit(X, y).best_score_
    print(time.perf_counter() - began, score, imported)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(session(*sys.argv[1:]))
    from timing import duration, require_agreement, table

    row = table(
        "A session", "estimator", "jaxridge", "of which import", "scikit-learn", "difference"
    )
    for estimator in ("Ridge", "RidgeCV"):
        ours, theirs = (
            np.array(
                subprocess.check_output(
                    [sys.executable, "-Wignore", __file__, module, estimator]
                ).split(),
                float,
            )
            for module in ("jaxridge.sklearn", "sklearn.linear_model")
        )
        require_agreement(ours[1], theirs[1], 1e-8, estimator)
        row(estimator, *map(duration, (ours[0], ours[2], theirs[0], ours[0] - theirs[0])))

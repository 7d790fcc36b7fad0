"""Exact ridge regression errors, swept over grids and differentiated, in JAX."""

from jaxridge import models
from jaxridge._core.public import publish
from jaxridge._data.kernel import Kernel
from jaxridge._data.splits import forward_splits
from jaxridge._estimates.distribution import EstimatorDistribution, estimator_distribution
from jaxridge._estimates.fit import fit
from jaxridge._estimates.fitted import Fit
from jaxridge._estimates.matrices import (
    condition_number,
    dof,
    resolvent,
    shrinkage,
    virtual_samples,
)
from jaxridge._estimates.moments import Moments
from jaxridge._estimates.posterior import Posterior, posterior
from jaxridge._risk.asymptotic import asymptotic_errors
from jaxridge._risk.errors import Errors, error_spread, errors
from jaxridge._risk.kfold import kfold, kfold_predict
from jaxridge._risk.scores import gcv, loo, loo_predict, reml, reml_noise_var
from jaxridge._solvers.design import Design
from jaxridge._solvers.factor import factor
from jaxridge._sweeps.grid import error_grid, factor_grid
from jaxridge._sweeps.results import Best, GridErrors
from jaxridge._sweeps.score_grid import gcv_grid, loo_grid
from jaxridge._sweeps.spectra import Spectra
from jaxridge._sweeps.summary import Summary, sweep_summary
from jaxridge._sweeps.sweep import factor_sweep, sweep, sweep_chunks
from jaxridge._sweeps.sweep_tune import sweep_tune
from jaxridge._sweeps.tally import Tally
from jaxridge._tuning.tune import Tuned, tune

__all__ = [
    "Best",
    "Design",
    "Errors",
    "EstimatorDistribution",
    "Fit",
    "GridErrors",
    "Kernel",
    "Moments",
    "Posterior",
    "Spectra",
    "Summary",
    "Tally",
    "Tuned",
    "asymptotic_errors",
    "condition_number",
    "dof",
    "error_grid",
    "error_spread",
    "errors",
    "estimator_distribution",
    "factor",
    "factor_grid",
    "factor_sweep",
    "fit",
    "forward_splits",
    "gcv",
    "gcv_grid",
    "kfold",
    "kfold_predict",
    "loo",
    "loo_grid",
    "loo_predict",
    "models",
    "posterior",
    "reml",
    "reml_noise_var",
    "resolvent",
    "shrinkage",
    "sweep",
    "sweep_chunks",
    "sweep_summary",
    "sweep_tune",
    "tune",
    "virtual_samples",
]


publish(__name__)

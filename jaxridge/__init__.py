"""Exact ridge regression errors, swept over grids and differentiated, in JAX."""

from jaxridge import models
from jaxridge._design import Design
from jaxridge._distribution import EstimatorDistribution, estimator_distribution
from jaxridge._errors import Errors, error_spread, errors
from jaxridge._factor import factor
from jaxridge._fit import fit
from jaxridge._fitted import Fit
from jaxridge._grid import error_grid, factor_grid
from jaxridge._grid_results import Best, GridErrors
from jaxridge._kfold import kfold, kfold_predict
from jaxridge._matrices import condition_number, dof, resolvent, shrinkage, virtual_samples
from jaxridge._moments import Moments
from jaxridge._posterior import Posterior, posterior
from jaxridge._score_grid import gcv_grid, loo_grid
from jaxridge._scores import gcv, loo, loo_predict, reml, reml_noise_var
from jaxridge._spectra import Spectra
from jaxridge._splits import forward_splits
from jaxridge._summary import Summary, sweep_summary
from jaxridge._sweep import factor_sweep, sweep, sweep_chunks
from jaxridge._sweep_tune import sweep_tune
from jaxridge._tally import Tally
from jaxridge._tune import Tuned, tune

__all__ = [
    "Best",
    "Design",
    "Errors",
    "EstimatorDistribution",
    "Fit",
    "GridErrors",
    "Moments",
    "Posterior",
    "Spectra",
    "Summary",
    "Tally",
    "Tuned",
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

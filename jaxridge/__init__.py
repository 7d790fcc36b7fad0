"""Exact ridge regression errors, swept over grids and differentiated, in JAX."""

from jaxridge._design import Design, factor
from jaxridge._distribution import EstimatorDistribution, estimator_distribution
from jaxridge._errors import Errors, error_spread, errors
from jaxridge._fit import fit
from jaxridge._fitted import Fit
from jaxridge._kfold import forward_splits, kfold, kfold_predict
from jaxridge._matrices import condition_number, dof, resolvent, shrinkage, virtual_samples
from jaxridge._moments import Moments
from jaxridge._posterior import Posterior, posterior
from jaxridge._scores import gcv, loo, loo_predict, reml, reml_noise_var

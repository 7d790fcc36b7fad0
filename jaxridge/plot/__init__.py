"""Plots of results, on matplotlib. They need the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes. Errors of several targets
are summed, as in the paper.
"""

from jaxridge._core.public import publish
from jaxridge.plot.curves import bias_variance, error_curves
from jaxridge.plot.heat import heat_map
from jaxridge.plot.paths import coefficient_path, tuning_trace

__all__ = ["bias_variance", "coefficient_path", "error_curves", "heat_map", "tuning_trace"]


publish(__name__)

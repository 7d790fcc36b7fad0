"""The estimator, its distribution and its posterior, from rows or from moments."""

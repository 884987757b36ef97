"""Estimation: the posterior mode, the posterior, and the estimator of the source paper."""

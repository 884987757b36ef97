"""The estimator of Hultman and Srivastava (2025), frozen to the results of their R package."""

"""Linear algebra of the marginal covariance Λ = I + UUᵀ. The same code runs on NumPy arrays and under JAX."""

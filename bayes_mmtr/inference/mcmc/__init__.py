"""The posterior sampler: a list of Markov kernels, their adaptation, and the convergence diagnostics."""

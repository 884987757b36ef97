"""Random variates and Metropolis steps for compiled code, from which families, terms and priors build their updates."""

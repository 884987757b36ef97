"""The penalised estimate: a posterior mode, with its terms, ranks and entries selected by marginal likelihood."""

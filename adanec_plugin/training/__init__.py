"""Preflight checks and the parts of a step: optimizers, EMA, the objective, the output cache and monitors."""

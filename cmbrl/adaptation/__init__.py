"""Adapt a model to a new domain. `fit` only rehearses that, on the training domains."""

"""Adapt a model to a new domain. `fit` only validates the steps, on the training domains."""

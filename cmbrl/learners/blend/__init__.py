"""The default learner: trees, linear models and a network, weighted on left-out domains."""

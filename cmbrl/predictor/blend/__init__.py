"""The default predictor: stacking of trees, linear models and a network on left-out domains."""

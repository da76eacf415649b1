"""Compare the rows of a new domain with training. `fit` never sees them."""

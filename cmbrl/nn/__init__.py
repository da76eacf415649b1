"""The networks, likelihoods and training loop that the phases share."""

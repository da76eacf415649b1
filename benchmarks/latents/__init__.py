"""Phase I: how well the latents are identified, and how few of them the predictor needs."""

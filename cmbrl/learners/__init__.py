"""The learners, which fit and predict (Eq. 6). They make no folds, and choose no latents."""

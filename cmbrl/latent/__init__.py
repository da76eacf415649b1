"""Phase I: identifiable latents (Eq. 1 and 2), and their inference for a new input (Eq. 7)."""

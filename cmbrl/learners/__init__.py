"""Phase III: the learners that predict the label from the latents (Eq. 6)."""

"""Phase III: the predictor (Eq. 6), the invariance check and the correction."""

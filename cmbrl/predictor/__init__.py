"""Phase III: fit the predictor on the blanket, less the shortcuts."""

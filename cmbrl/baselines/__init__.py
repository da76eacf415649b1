"""The methods that the paper compares with. Each is an objective for the one predictor."""

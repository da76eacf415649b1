"""Preprocessing, fitted on training rows and stored in the model: inputs and labels as numbers."""

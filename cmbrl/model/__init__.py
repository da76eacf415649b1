"""A trained model: its predictions, explanations and files."""

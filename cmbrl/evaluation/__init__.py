"""Scores on held-out rows, and the content of metrics.json."""

"""Scores with their intervals, the references, and the content of metrics.json."""

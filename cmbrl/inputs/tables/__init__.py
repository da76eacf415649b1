"""Turn a data frame's columns into numbers."""

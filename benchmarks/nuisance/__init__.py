"""Shortcuts that the user names: the worst group, with and without the nuisance."""

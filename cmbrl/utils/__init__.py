"""Plumbing that every phase shares: rows, folds, outputs, random generators and progress."""

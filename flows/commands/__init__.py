"""A module for each subcommand, with a `main` that takes its parsed arguments."""

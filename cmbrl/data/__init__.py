"""From a user's data or a benchmark to the rows that the phases learn from."""

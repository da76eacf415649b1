"""From files, frames and arrays to the scaled rows that the phases learn from."""

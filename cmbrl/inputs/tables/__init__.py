"""Read tables as people save and type them, and turn their columns into numbers."""

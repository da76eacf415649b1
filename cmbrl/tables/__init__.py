"""From a table, as people save and type it, to columns of numbers."""

"""From bytes to a data frame: files, workbooks, and the numbers and dates in their cells."""

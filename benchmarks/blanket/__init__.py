"""Phase II alone, against known blankets and beside other selectors."""

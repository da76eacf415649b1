"""Phase II: conditional independence tests (Eq. 3 to 5), and the search over them (Algorithm 1)."""

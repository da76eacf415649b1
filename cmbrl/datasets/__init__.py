"""The benchmarks that `data.source` may name. No phase of the method imports from here."""

"""The tables and plots of the README and the docs, from the benchmarks' CSV files."""

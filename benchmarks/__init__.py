"""The paper's tables and the comparisons with peers. Run one as `python -m benchmarks NAME`."""

"""Every measured figure of the docs. Run one as `python -m benchmarks NAME`."""

"""The one list of steps that the estimator, DVC, sweeps and benchmarks all run.

`graph.STAGES` gives their order, and what each reads. Each is a module with a `run`, which takes a
`Job` and returns its products. A job holds those in memory, or reads them from folders.
"""

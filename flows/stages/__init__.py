"""The six stages. Each is a module with a `run`, which reads earlier stages' folders."""

"""The command line, the DVC stages, the Prefect flows and the MLflow tracking. No mathematics."""

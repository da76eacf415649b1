"""Where this project keeps its Prefect and MLflow stores, and the settings that go with them."""

import os
from pathlib import Path

DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "ITERATIVE_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    # Errors reach the user as messages, so the libraries need not print them as well.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_LOGGERS_PREFECT_TASK_RUNS_LEVEL": "CRITICAL",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # The clients' retries are the only ones. By default they last for minutes.
    "PREFECT_CLIENT_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
}


def home() -> Path:
    """`dvc exp run --temp` works in a copy that it deletes, and names the project in DVC_ROOT."""
    root = Path(os.environ.get("DVC_ROOT", "."))
    return Path(os.environ.get("CMBRL_HOME", root / ".cmbrl")).resolve()


def created_home() -> Path:
    home().mkdir(parents=True, exist_ok=True)
    if not (ignore := home() / ".gitignore").exists():
        ignore.write_text("*\n")
    return home()


def prefect_home() -> Path:
    """The folder of the Prefect servers that cmbrl starts. Clients keep the user's profile."""
    return Path(os.environ.get("PREFECT_HOME", home() / "prefect")).expanduser()


def set_defaults() -> None:
    """Call this before Prefect or MLflow is imported. What the user has set stands."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)

"""The metrics that a sweep can select by and report."""

from typing import NamedTuple


class Metric(NamedTuple):
    title: str
    task: str
    higher_is_better: bool = True
    percent: bool = False


METRICS = {
    "accuracy": Metric("Accuracy (%)", "classification", percent=True),
    "balanced_accuracy": Metric("Balanced accuracy (%)", "classification", percent=True),
    "auroc": Metric("AUROC", "classification"),
    "average_precision": Metric("Average precision", "classification"),
    "brier": Metric("Brier score", "classification", higher_is_better=False),
    "log_loss": Metric("Log loss", "classification", higher_is_better=False),
    "worst_group_accuracy": Metric("Worst group's accuracy (%)", "classification", percent=True),
    "rmse": Metric("RMSE", "regression", higher_is_better=False),
    "r2": Metric("R²", "regression"),
    "mae": Metric("MAE", "regression", higher_is_better=False),
    "worst_group_mae": Metric("Worst group's MAE", "regression", higher_is_better=False),
}
SELECTIONS = {
    "validation": "on the training domains' validation rows",
    "domains": "by leaving each training domain out in turn",
}

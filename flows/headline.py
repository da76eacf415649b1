"""The metrics that a run gets in MLflow: those that people sort by. metrics.json has the rest."""

from cmbrl.storage.records import Json

SCORES = (
    *("accuracy", "balanced_accuracy", "auroc", "average_precision", "brier", "log_loss"),
    *("sensitivity", "specificity", "rmse", "r2", "mae"),
    *("worst_group_accuracy", "worst_group_mae"),
)
ON_UNSEEN_ROWS = ("calibration_slope", "mean_error", "coverage", "rows")
WITH_ENDS = ("accuracy", "auroc", "rmse", "r2")
COMPARED = ("accuracy", "r2")


def _pick(scores: Json | None, *names: str) -> Json:
    return {name: scores[name] for name in names if scores and name in scores}


def own_scores(metrics: Json) -> Json:
    """Choose the model's scores, by split."""
    test = _pick(metrics.get("test"), *SCORES, *ON_UNSEEN_ROWS)
    for name, ends in _pick(test and metrics["test"]["intervals"], *WITH_ENDS).items():
        test |= dict(zip((f"{name}_low", f"{name}_high"), ends or (), strict=False))
    return {"validation": _pick(metrics.get("validation"), *SCORES), "test": test}


def other_scores(metrics: Json) -> Json:
    """Choose one score on the unseen rows for each model that this one is compared with."""

    def compared(other: Json | None) -> Json:
        return {"test": _pick(other and other["test"], *COMPARED)}

    references = {name: compared(own) for name, own in metrics.get("references", {}).items()}
    others = {name: compared(metrics.get(name)) for name in ("baseline", "adapted")}
    return others | {"references": references}

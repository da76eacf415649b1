"""Spell figures for a reader, and say what each metric means."""

from typing import NamedTuple

from cmbrl.storage.records import Json


class About(NamedTuple):
    title: str
    meaning: str
    percent: bool = False
    higher_is_better: bool = True


ABOUT = {
    "auroc": About("AUROC", "How well it ranks: 0.5 is chance, and 1 is perfect."),
    "accuracy": About("Accuracy", "The share of answers that are right.", percent=True),
    "balanced_accuracy": About(
        "Balanced accuracy", "The same, if all classes were equally common.", True
    ),
    "sensitivity": About("Sensitivity", "The share of the positives that it catches.", True),
    "specificity": About("Specificity", "The share of the negatives that it clears.", True),
    "ppv": About("Positive predictive value", "Of the rows that it flags, the positives.", True),
    "npv": About("Negative predictive value", "Of the rows that it clears, the negatives.", True),
    "prevalence": About("Observed rate", "The share of the rows that are positive.", True),
    "average_precision": About("Average precision", "How pure the top of its ranking is."),
    "brier": About(
        "Brier score", "The squared error of its probabilities. Lower is better.", False, False
    ),
    "log_loss": About(
        "Log loss", "Like the Brier score, but harder on sure mistakes.", False, False
    ),
    "calibration_slope": About("Calibration slope", "1 is right. Below 1 the model is too sure."),
    "r2": About("R²", "1 is perfect, and 0 is no better than the domain's own mean."),
    "mae": About("Mean absolute error", "How far off it is on average.", False, False),
    "rmse": About("RMSE", "Like that, but harder on large errors.", False, False),
    "mean_error": About("Mean error", "Predicted less observed, on average. 0 is right."),
    "coverage": About("Coverage", "The share of labels within their interval or set.", True),
    "interval_width": About("Interval width", "Its mean.", False, False),
    "set_size": About("Set size", "The mean number of classes in a set.", False, False),
}
REFERENCES = {
    "constant": "guessing the training average",
    "linear": "a linear model",
    "boosting": "boosting",
    "erm": "an ordinary network (ERM)",
}


def reference_title(name: str, metric: str) -> str:
    """The constant's probabilities are training's, and its answer is the best fixed one."""
    answers = name == "constant" and metric.endswith("accuracy")
    return "always answering the commonest class" if answers else REFERENCES[name]


def spelt(value: float | None, metric: str, signed: bool = False) -> str:
    sign = "+" * signed
    if value is None:
        return "n/a"
    if ABOUT[metric].percent:
        return f"{100 * value:+.1f}" if signed else f"{value:.1%}"
    if metric in ("mae", "rmse", "mean_error", "interval_width") or abs(value) >= 100:
        return f"{value:{sign},.0f}" if 100 <= abs(value) < 1e9 else f"{value:{sign}.3g}"
    return f"{value:{sign}.3f}"


def _spelling(scores: Json, metric: str) -> str:
    """The mean error of probabilities has no unit, and is spelt as the Brier score is."""
    return "brier" if metric == "mean_error" and "brier" in scores else metric


def spelt_in(scores: Json, metric: str, signed: bool = False) -> str:
    return spelt(scores.get(metric), _spelling(scores, metric), signed)


def tick(value: float, metric: str) -> str:
    return f"{100 * value:g}%" if ABOUT[metric].percent else f"{value:,g}"


def format_interval(scores: Json, metric: str, signed: bool = False) -> str:
    return format_ends(scores["intervals"].get(metric), _spelling(scores, metric), signed)


def format_ends(ends: list[float] | None, metric: str, signed: bool = False) -> str:
    return " to ".join(spelt(end, metric, signed) for end in ends or [])


def with_interval(scores: Json, metric: str) -> str:
    interval = format_interval(scores, metric)
    return spelt(scores[metric], metric) + f" (95% interval {interval})" * bool(interval)


def format_p(p_value: float) -> str:
    return "p < 1e-300" if p_value < 1e-300 else f"p = {p_value:.2g}"


def joined(words: list[str], last: str = "and") -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def comparison(difference: Json, metric: str) -> str:
    """Say `better` or `worse` if the difference's interval leaves out zero, and else `unclear`."""
    low, high = difference["intervals"].get(metric) or (0, 0)
    if low <= 0 <= high:
        return "unclear"
    return "better" if (low > 0) == ABOUT[metric].higher_is_better else "worse"


def against(outcomes: dict[str, str]) -> str:
    """Sum up in one phrase the `comparison` with each of some models."""
    verbs = {
        "better": "clearly better than",
        "unclear": "not clearly different from",
        "worse": "clearly worse than",
    }
    names = {kind: [name for name in outcomes if outcomes[name] == kind] for kind in verbs}
    return "; it is ".join(
        f"{verb} {joined(names[kind])}" for kind, verb in verbs.items() if names[kind]
    )

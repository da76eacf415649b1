"""Format figures for a reader, say what each metric means, and choose the subgroups to show."""

from typing import NamedTuple

from cmbrl.storage.records import Json


class MetricInfo(NamedTuple):
    title: str
    meaning: str
    percent: bool = False
    higher_is_better: bool = True


def _rate(title: str, meaning: str) -> MetricInfo:
    return MetricInfo(title, meaning, percent=True)


def _loss(title: str, meaning: str) -> MetricInfo:
    return MetricInfo(title, f"{meaning} Lower is better.", higher_is_better=False)


METRIC_INFO = {
    "auroc": MetricInfo("AUROC", "How well it tells the classes apart: 0.5 is chance, 1 perfect."),
    "accuracy": _rate("Accuracy", "The share of its answers that are right."),
    "balanced_accuracy": _rate("Balanced accuracy", "Accuracy if all classes were equally common."),
    "sensitivity": _rate("Sensitivity", "The share of positive cases that it finds."),
    "specificity": _rate("Specificity", "The share of negative cases that it calls negative."),
    "ppv": _rate("Positive predictive value", "How often a positive answer is right."),
    "npv": _rate("Negative predictive value", "How often a negative answer is right."),
    "prevalence": _rate("Observed rate", "The share of the rows that are positive."),
    "average_precision": MetricInfo(
        "Average precision", "The area under the precision-recall curve. 1 is perfect."
    ),
    "brier": _loss("Brier score", "The mean squared error of its probabilities."),
    "log_loss": _loss("Log loss", "An error that punishes confident mistakes most."),
    "calibration_slope": MetricInfo(
        "Calibration slope", "1 is ideal. Below 1 it is overconfident, above 1 too cautious."
    ),
    "r2": MetricInfo("R²", "1 is perfect, and 0 is no better than predicting these rows' mean."),
    "mae": _loss("Mean absolute error", "The average size of its errors."),
    "rmse": _loss("RMSE", "The root mean squared error, in which large errors count more."),
    "mean_error": MetricInfo("Mean error", "Predicted minus observed, on average. 0 is ideal."),
    "coverage": _rate("Coverage", "How often the prediction interval or set holds the true label."),
    "interval_width": _loss("Interval width", "The average width of a prediction interval."),
    "set_size": _loss("Set size", "The average number of classes in a prediction set."),
}
IN_LABEL_UNITS = ("mae", "rmse", "mean_error", "interval_width")
REFERENCES = {
    "constant": "a constant guess",
    "linear": "a linear model",
    "boosting": "boosting",
    "erm": "an ordinary network (ERM)",
}
SHOWN_PARTS = 50


def reference_title(name: str, metric: str) -> str:
    """Name a reference. For accuracy, the constant is the best fixed answer on the scored rows."""
    if name == "constant" and metric.endswith("accuracy"):
        return "always answering the commonest class"
    return REFERENCES[name]


def format_metric(value: float | None, metric: str, signed: bool = False) -> str:
    """Format a metric's value or, if `signed`, a difference, which for a rate is in points.

    >>> format_metric(0.8, "accuracy"), format_metric(0.02, "accuracy", signed=True)
    ('80.0%', '+2.0')
    """
    sign = "+" if signed else ""
    if value is None:
        return "n/a"
    if METRIC_INFO[metric].percent:
        return f"{100 * value:+.1f}" if signed else f"{value:.1%}"
    if 100 <= abs(value) < 1e9:
        return f"{value:{sign},.0f}"
    if metric in IN_LABEL_UNITS or abs(value) >= 100:
        return f"{value:{sign}.3g}"
    return f"{value:{sign}.3f}"


def format_ends(ends: list[float] | None, metric: str, signed: bool = False) -> str:
    return " to ".join(format_metric(end, metric, signed) for end in ends or [])


def format_score(scores: Json, metric: str, signed: bool = False) -> tuple[str, str]:
    """Format one metric of a set of scores, and its interval."""
    # The mean error of probabilities has no unit, so it is formatted as the Brier score is.
    style = "brier" if metric == "mean_error" and "brier" in scores else metric
    interval = format_ends(scores["intervals"].get(metric), style, signed)
    return format_metric(scores.get(metric), style, signed), interval


def with_interval(scores: Json, metric: str) -> str:
    value, interval = format_score(scores, metric)
    return f"{value} (95% interval {interval})" if interval else value


def percent(share: float) -> str:
    """Format a threshold, a level or a goal.

    >>> percent(0.9), percent(0.012345)
    ('90%', '1.23%')
    """
    return f"{100 * share:.3g}%"


def format_p(p_value: float) -> str:
    return "p < 1e-300" if p_value < 1e-300 else f"p = {p_value:.2g}"


def joined(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def comparison(difference: Json, metric: str) -> str:
    """Say `better` or `worse` if the difference's interval excludes zero, and else `unclear`."""
    low, high = difference["intervals"].get(metric) or (0, 0)
    if low <= 0 <= high:
        return "unclear"
    return "better" if (low > 0) == METRIC_INFO[metric].higher_is_better else "worse"


def shown_metrics(parts: Json) -> list[str]:
    """Choose the metrics to compare the parts by: the usual ones, and any that has drifted."""
    names = ["accuracy", "auroc", "brier", "mae", "mean_error", "coverage"]
    if all(own.get("auroc") is None and "mae" not in own for own in parts.values()):
        names = ["accuracy", "brier"]  # Each part has one class, which the rest would only reflect.
    names += [name for own in parts.values() for name in own["drift"]]
    return [n for n in dict.fromkeys(names) if any(p.get(n) is not None for p in parts.values())]


def shown_parts(parts: Json, timed: bool) -> Json:
    """Choose the parts to show: the latest batches in order, or subgroups with the worst first."""
    if timed:
        return dict(list(parts.items())[-SHOWN_PARTS:])

    def merit(name: str) -> tuple[float, ...]:
        own = parts[name]
        return not own["rows"], own.get("accuracy", 0), -own.get("brier", own.get("mae", 0))

    return {name: parts[name] for name in sorted(parts, key=merit)[:SHOWN_PARTS]}


def order_of(parts: Json, timed: bool) -> str:
    if len(parts) > SHOWN_PARTS:
        which = "last" if timed else "worst"
        return f"the {which} {SHOWN_PARTS} of {len(parts):,} (metrics.json has all)"
    return "in time order" if timed else "worst first"


def mostly_wrong(parts: Json, whole: Json) -> list[str]:
    """Name the subgroups whose accuracy is significantly under 50%, unless the whole's is too."""
    return [
        name
        for name, own in shown_parts(parts, timed=False).items()
        if (own["intervals"].get("accuracy") or [0, 1])[1] < 0.5 <= whole["accuracy"]
    ]


def format_findings(findings: list[Json]) -> str:
    return joined([f"{finding['column']!r} ({finding['problem']})" for finding in findings])


def problems_of(scores: Json) -> str:
    """Say what is wrong in a subgroup or a batch, if anything."""
    unlike = format_findings(scores.get("findings") or [])
    drifted = joined([METRIC_INFO[metric].title.lower() for metric in scores["drift"]])
    problems = {"Unlike training": unlike, "Off target": drifted}
    return " ".join(f"{title}: {names}." for title, names in problems.items() if names)


def format_share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0095 or not share else f"{share:.1%}"


def towards(concept: Json) -> str:
    """Say which way a concept moves the prediction."""
    if concept["towards"] in ("higher", "lower"):
        return f"More of it makes the prediction {concept['towards']}."
    return f"More of it speaks for {concept['towards']!r}."


def concepts_with_shares(concepts: list[Json]) -> str:
    return joined([f"{own['name']!r} ({format_share(own['share'])})" for own in concepts])

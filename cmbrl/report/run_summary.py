"""The summary that a run prints. Its report repeats some of these sentences."""

from collections.abc import Iterator

from cmbrl.errors import listing
from cmbrl.report.run_verdict import FIRST_CONCEPTS, UNCHECKED, asks_about_reliance, run_verdict
from cmbrl.report.wording import (
    METRIC_INFO,
    concepts_with_shares,
    format_metric,
    format_p,
    percent,
    with_interval,
)
from cmbrl.storage.records import Json

CHECK_OUTCOMES = {
    "invariant": "No shortcut was found in the training domains.",
    "corrected": "A shortcut was found and removed.",
    "differs": "The domains differ, and the model is not corrected for it.",
    "inconclusive": UNCHECKED,
}
ENCODERS = {
    "x": "latents of a VAE",
    "xyu": "latents of the paper's VAE",
    "edges": "latents of the images' edges",
}


def summary_lines(metrics: Json, method: str) -> list[str]:
    data, check = metrics["data"], metrics["invariance"]
    lines = [f"Task: {data['task']}, on {data['rows']:,} rows ({data['skipped']:,} skipped)."]
    lines += [*_score_lines(metrics, method), blanket_line(metrics)]
    p_value = "" if check["p_value"] is None else f" ({format_p(check['p_value'])})"
    if not asks_about_reliance(metrics):
        lines.append(f"Invariance: {check['status']}{p_value}. {check_outcome(metrics)}")
        if first := (metrics.get("reliance") or [])[:FIRST_CONCEPTS]:
            lines.append(f"It relies most on {concepts_with_shares(first)}.")
    if check["untested"]:
        names = listing(check["untested"])
        lines.append(f"Not tested, with too few rows or too little variation: {names}.")
    return [*lines, *nuisance_lines(metrics), "", *run_verdict(metrics).lines(), ""]


def _score_lines(metrics: Json, method: str) -> Iterator[str]:
    """Compare the model with ERM. A threshold gives up accuracy on purpose, so then by AUROC."""
    data, threshold = metrics["data"], metrics["threshold"]
    name = "r2" if data["task"] == "regression" else "accuracy" if threshold is None else "auroc"
    title = "R2" if name == "r2" else METRIC_INFO[name].title
    for split in filter(metrics.get, ("validation", "test")):
        scores, where = metrics[split], "held-out training rows"
        if split == "test":
            kind = "later period" if data["test_has_returning"] else "unseen domain"
            where = f"the {kind} {listing(scores['per_domain'])}"
        line = f"{title} on {where}: {method} {format_metric(scores[name], name)}"
        if "baseline" in metrics:
            line += f", ERM {format_metric(metrics['baseline'][split][name], name)}"
        if threshold is not None:
            at = f"at a threshold of {percent(threshold)}"
            line += f". The accuracy of {method} is {scores['accuracy']:.1%}, {at}"
        yield f"{line}."
    if adapted := metrics.get("adapted"):
        seen = f"its inputs and {adapted['labels']:,} labels" if adapted["labels"] else "its inputs"
        yield f"Adapted, after seeing {seen}: {title} {with_interval(adapted['test'], name)}."


def blanket_line(metrics: Json) -> str:
    """Describe the blanket and, for simulated data, how close it is to the truth."""
    blanket = metrics["blanket"]
    of_all = f"of {blanket['candidates']} {ENCODERS.get(blanket['encoder'], 'columns')}"
    line = f"Markov blanket: {blanket['tested_size']} {of_all}, after {blanket['tests']} tests."
    if not blanket["size"]:
        line = "Markov blanket: empty. No input passed the tests, so the prediction is a constant."
    if blanket["beyond"]:
        line += f" The model also reads {len(blanket['beyond'])} more, which may help it."
    if found := metrics.get("recovery"):
        line += f" Its F1 is {found['blanket_f1']:.2f}, and the latents' mean correlation"
        line += f" with the true ones is {found['correlation']:.2f}."
    return line


def check_outcome(metrics: Json) -> str:
    """Give the outcome of the invariance check, with the inputs that were left out or kept."""
    text = CHECK_OUTCOMES[status := metrics["invariance"]["status"]]
    found = [own for own in metrics["shortcuts"] if own["kind"] != "nuisance"]
    if status == "invariant" and not metrics["data"]["searched_for_shortcuts"]:
        text = "The overall check passed, but this method does not search for shortcuts."
    elif status == "invariant" and not all(own["removed"] for own in found):
        text = "The overall check passed, but the model uses a possible shortcut."
    for words, removed in (("Left out", True), ("Suspect, but kept", False)):
        names = [s["name"] for s in found if s["removed"] == removed and s["kind"] != "direction"]
        if names:
            text += f" {words}: {listing(names)}."
    return text


def nuisance_lines(metrics: Json) -> Iterator[str]:
    """Give each nuisance's worst group, and say how its rows were classified."""
    for name, own in metrics.get("nuisances", {}).items():
        if not (scores := own["test"] or own["validation"]):
            continue
        metric, rows = own["metric"], "unseen" if own["test"] else "held-out"
        worst = format_metric(scores["worst"]["after"], metric)
        line = (
            f"In the worst group of label and {name!r}, the {METRIC_INFO[metric].title.lower()} on "
            f"{rows} rows is {worst}"
        )
        if metric == "accuracy" and metrics["threshold"] is None:
            rule = "with each class's probability divided by its share in training"
            if own["threshold"] is not None:
                rule = f"at a threshold of {percent(own['threshold'])}"
            line += (
                f", {rule}, which treats the classes equally. The model's own predictions take the "
                "most likely class"
            )
        yield f"{line}."

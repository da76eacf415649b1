"""The summary that a run prints, and the outcome of the invariance check in words."""

from cmbrl.errors import listing
from cmbrl.report.answer import answer
from cmbrl.report.concerns import FEW_ROWS
from cmbrl.report.training import kept, was_searched
from cmbrl.report.wording import ABOUT, format_p, spelt, with_interval
from cmbrl.storage.records import Json

HEADLINES = {
    "invariant": "No shortcut was found in the training domains.",
    "corrected": "A shortcut was found and removed.",
    "differs": "The domains differ, and the model is not corrected for it.",
    "inconclusive": "The model could not be checked for shortcuts.",
}
_EXPLANATIONS = {
    "invariant": "The label follows the prediction alike in every training domain.",
    "corrected": "Something predicted the label better in some training domains than in others, "
    "or only by telling the domain, so it cannot be trusted in a new one. The model ignores it, "
    "which may cost accuracy in the training domains.",
    "differs": "The label follows the prediction differently from one training domain to another. "
    "Some domains may simply be harder, or a shortcut may remain. Test the model in a new domain "
    "before you rely on it there.",
    "inconclusive": "The check needs two training domains with enough rows or groups, and a "
    "prediction that varies.",
}
WELL_LEARNT, GAIN = 0.95, 0.01
_ENCODERS = {"x": "latents of a VAE", "xyu": "latents of the paper's VAE"}


def _at(threshold: float) -> str:
    return f"at a threshold of {100 * threshold:.3g}%"


def score_lines(metrics: Json, method: str) -> list[str]:
    """A threshold gives up accuracy on purpose, so with one the models are compared by AUROC."""
    data, threshold, lines = metrics["data"], metrics.get("threshold"), []
    name = ("r2" if data["task"] == "regression" else "accuracy") if threshold is None else "auroc"
    title = "R2" if name == "r2" else ABOUT[name].title
    for split in filter(metrics.get, ("validation", "test")):
        where = "in distribution"
        if split == "test":
            kind = "later period" if data.get("test_has_returning") else "unseen domain"
            where = f"on the {kind} {listing(metrics[split]['per_domain'])}"
        line = f"{title} {where}: {method} {spelt(metrics[split][name], name)}"
        if "baseline" in metrics:
            line += f", ERM {spelt(metrics['baseline'][split][name], name)}"
        if threshold is not None:
            accuracy = spelt(metrics[split]["accuracy"], "accuracy")
            line += f". The accuracy of {method} is {accuracy}, {_at(threshold)}"
        lines.append(f"{line}.")
    if adapted := metrics.get("adapted"):
        seen = f"its inputs and {adapted['labels']:,} labels" if adapted["labels"] else "its inputs"
        score = with_interval(adapted["test"], name)
        lines.append(f"Adapted, after seeing {seen}: {f'{title} ' * bool(threshold)}{score}.")
    return lines


def blanket_line(metrics: Json) -> str:
    blanket = metrics["blanket"]
    kind = _ENCODERS.get(blanket["encoder"], "columns")
    if not blanket["size"]:
        return "Blanket: empty. No input passed the tests, so the model predicts the base rate."
    size, beyond = blanket.get("tested_size", blanket["size"]), len(blanket.get("beyond", []))
    line = f"Blanket: {size} of {blanket['candidates']} {kind}, {blanket['tests']} tests."
    return line + f" The predictor reads {beyond} more, which may help it." * bool(beyond)


def recovery_line(recovery: Json) -> str:
    return (
        f"Against the true latents: a mean correlation of {recovery['correlation']:.2f}, and the "
        f"blanket's F1 is {recovery['blanket_f1']:.2f}."
    )


def nuisance_lines(metrics: Json) -> list[str]:
    """Give each nuisance's worst group, with the rule by which its rows were answered."""
    lines = []
    for name, own in metrics.get("nuisances", {}).items():
        if not (scores := own["test"] or own["validation"]):
            continue
        rows, metric = "unseen" if own["test"] else "held-out", own["metric"]
        line = (
            f"In the worst group of label and {name!r}, the {ABOUT[metric].title.lower()} on "
            f"{rows} rows is {spelt(scores['worst']['after'], metric)}"
        )
        if metric == "accuracy" and metrics["threshold"] is None:
            rule = "with each class's probability divided by its share in training"
            line += (
                f", {rule if own['threshold'] is None else _at(own['threshold'])}, so that the "
                "classes count equally. The model itself answers with the most likely class"
            )
        lines.append(f"{line}.")
    return lines


def probe_sentences(probe: Json | None) -> str:
    """Say how well a nuisance was learnt, and whether more rows would help."""
    if probe is None:
        return "It is known in every training row."
    quality, half = probe["quality"], probe["with_half"]
    found = (
        f"It is known in {probe['known']:,} training rows. Among rows with the same label, they "
        f"teach it to {probe['measure']} of {quality:.2f}, and half of them to {half:.2f}."
    )
    if not probe["is_useful"]:
        return f"{found} That may be chance, so the model may still lean on it. Give more rows."
    helps = quality < WELL_LEARNT and (quality - half > GAIN or probe["known"] < FEW_ROWS)
    return f"{found} More rows would {'probably help' if helps else 'add little'}."


def headline(metrics: Json) -> str:
    if metrics["invariance"]["status"] == "invariant" and not was_searched(metrics):
        return "The overall check passed, but this method does not search for shortcuts."
    if metrics["invariance"]["status"] == "invariant" and kept(metrics):
        return "The check passed, but the model uses something suspect."
    return HEADLINES[metrics["invariance"]["status"]]


def untested_lines(metrics: Json) -> list[str]:
    names = ", ".join(map(repr, metrics["invariance"]["untested"]))
    return [f"Not tested, with too few rows or too little variation: {names}."] * bool(names)


def _outcome_sentences(metrics: Json) -> str:
    """Name what was removed, and the suspects that were kept."""
    found = [own for own in metrics["shortcuts"] if own["kind"] != "nuisance"]
    left_out = [s["name"] for s in found if s["removed"] and s["kind"] != "direction"]
    left_in = [s["name"] for s in found if not s["removed"] and s["kind"] != "direction"]
    parts = {"Left out": left_out, "Suspect, but kept": left_in}
    return "".join(f" {what}: {listing(names)}." for what, names in parts.items() if names)


def explanation(metrics: Json) -> str:
    return _EXPLANATIONS[metrics["invariance"]["status"]] + _outcome_sentences(metrics)


def summary_lines(metrics: Json, method: str) -> list[str]:
    data, invariance = metrics["data"], metrics["invariance"]
    p_value = "" if invariance["p_value"] is None else f" ({format_p(invariance['p_value'])})"
    outcome, found = headline(metrics) + _outcome_sentences(metrics), answer(metrics)
    return [
        f"Task: {data['task']}, on {data['rows']:,} rows ({data['skipped']:,} skipped).",
        *score_lines(metrics, method),
        blanket_line(metrics),
        *([recovery_line(metrics["recovery"])] if "recovery" in metrics else []),
        f"Invariance: {invariance['status']}{p_value}. {outcome}",
        *untested_lines(metrics),
        *nuisance_lines(metrics),
        "",
        *found.lines(),
        "",
    ]

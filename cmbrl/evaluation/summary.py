"""The content of metrics.json: a model's scores beside ERM's, its blanket and its check."""

from functools import partial

from cmbrl.errors import listing
from cmbrl.evaluation.scores import scores
from cmbrl.inputs.prepare import Prepared
from cmbrl.model import Model
from cmbrl.runtime import one_thread
from cmbrl.shortcuts.findings import Finding
from cmbrl.shortcuts.predictor import Predictor
from cmbrl.storage import Json

SHORTCUT_FIELDS = ("name", "kind", "p_value", "removed", "cost", "evidence")
NO_EVIDENCE = "The release that trained this model stored no evidence."


@one_thread()
def evaluate(model: Model, prepared: Prepared, baseline: Predictor | None = None) -> Json:
    """Score the held-out rows and the unseen domain. `test` is None if none was left out."""
    target, parts = (
        model.preprocessing.target,
        {"validation": prepared.validation, "test": prepared.test},
    )
    metrics = {
        **{
            name: scores(model.outputs(rows.x, model.params.device), rows, target)
            for name, rows in parts.items()
        },
        "blanket": blanket_summary(model),
        "invariance": invariance_summary(model),
        "shortcuts": shortcuts_summary(model),
        "data": {
            "rows": prepared.summary.rows,
            "skipped": prepared.summary.skipped,
            "task": target.task,
            "notes": [*prepared.summary.notes, *model.predictor.notes],
        },
    }
    if baseline is not None:
        metrics["baseline"] = {
            name: scores(baseline.outputs(rows.x), rows, target) for name, rows in parts.items()
        }
    return metrics


def blanket_summary(model: Model) -> Json:
    blanket, names = model.blanket, model.latent_names()
    tested = blanket.level is not None
    return {
        "size": len(blanket.selected),
        "latents": blanket.selected,
        "names": [names[i] for i in blanket.selected] if tested else [],
        "candidates": blanket.latents,
        "tests": len({(test.latent, tuple(test.given)) for test in blanket.decisions}),
        "encoder": model.representation.encoder,
    }


def invariance_summary(model: Model) -> Json:
    """Summarise the check and the correction.

    `p_value` is that of the first check, and `p_value_after` that of the correction's.
    """
    predictor, names = model.predictor, model.latent_names()
    return {
        "status": predictor.status,
        "p_value": predictor.p_value,
        "p_value_after": predictor.after and predictor.after.p_value,
        "shift_axes": predictor.axes.shape[1],
        "left_out": [names[model.blanket.selected[i]] for i in predictor.left_out],
        "untested": predictor.untested,
    }


def shortcuts_summary(model: Model) -> list[Json]:
    """Describe each finding by the `SHORTCUT_FIELDS`.

    Format version 1 stored only the columns that were left out, or that a direction was ignored.
    """
    predictor, selected = model.predictor, model.blanket.selected
    findings = predictor.findings
    if predictor.status == "corrected" and not findings:
        old = partial(Finding, p_value=predictor.p_value, removed=True, evidence=NO_EVIDENCE)
        findings = [old("column", [selected[i]]) for i in predictor.left_out]
        findings = findings or [old("direction", selected)]
    named = [{**vars(finding), "name": _name(finding, model)} for finding in findings]
    return [{key: finding[key] for key in SHORTCUT_FIELDS} for finding in named]


def _name(finding: Finding, model: Model) -> str:
    """Name a finding by the user's own columns."""
    reader, names = model.preprocessing.reader, model.latent_names()
    if model.representation.vae is not None:
        return "a direction in the latents"
    if (sources := reader.sources) and (given := reader.given_names):
        others = {source for i, source in enumerate(sources) if i not in set(finding.latents)}
        names = [name if s in others else given[s] for name, s in zip(names, sources, strict=True)]
    distinct = list(dict.fromkeys(names[latent] for latent in finding.latents))
    return f"a direction across {listing(distinct)}" if finding.kind == "direction" else distinct[0]

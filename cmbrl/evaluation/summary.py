"""The content of metrics.json: the scores beside the references', the blanket and the check."""

from functools import partial

import pandas as pd
import torch
from torch import Tensor

from cmbrl.evaluation.diagnosis import column_of, label_copies, lost_links, one_class_domains
from cmbrl.evaluation.references import SPLITS, References
from cmbrl.evaluation.scores import Scorer
from cmbrl.evaluation.subgroups import scores_by
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.nuisance import is_file_name
from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.reader import GROUP_ADVICE
from cmbrl.inputs.target import Target
from cmbrl.latent.representation import tags
from cmbrl.model.coefficients import coefficients
from cmbrl.model.conformal import LEVEL
from cmbrl.model.latents import latent_table
from cmbrl.model.trained import Model
from cmbrl.params.methods import chosen_values
from cmbrl.predictor.predictor import Predictor
from cmbrl.shortcuts.findings import Finding
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread

SHORTCUT_FIELDS = ("name", "kind", "p_value", "removed", "cost", "evidence")
ADVISED = (
    *("target", "domain", "group", "weight"),
    *("nuisance", "drop", "keep", "text", "categorical"),
)
"""The options that advice must neither repeat nor contradict."""
IMPORTANT = 0.02
"""Of the prediction's variance."""
NO_EVIDENCE = "The release that trained this model stored no evidence."


Outputs = dict[str, Tensor]
"""For each of the `SPLITS`."""


@one_thread()
def evaluate(
    model: Model,
    prepared: Prepared,
    outputs: Outputs,
    regions: dict[str, Array | None],
    baseline: dict[str, Predictor] | None = None,
    references: References | None = None,
) -> Json:
    """Score the held-out rows and the unseen domain. `test` is None if none was left out."""
    target = model.preprocessing.target
    scorers = {split: Scorer(getattr(prepared, split), target, model.threshold) for split in SPLITS}

    def scorer_of(name: str, split: str) -> Scorer:
        is_fixed = name == "constant"
        return Scorer(scorers[split].rows, target, fixed=True) if is_fixed else scorers[split]

    def scored(name: str) -> Json:
        return {split: scorer_of(name, split).scores(others[name][split]) for split in SPLITS}

    metrics: Json = {
        **{split: own.scores(outputs[split], regions[split]) for split, own in scorers.items()},
        "threshold": model.threshold,
        "goal": goal_of(model),
        "blanket": blanket_summary(model),
        "invariance": invariance_summary(model),
        "shortcuts": shortcuts_summary(model),
        "data": data_summary(model, prepared),
    }
    metrics["lost_links"] = _lost_links(model, prepared, metrics)
    if prepared.summary.subgroups:
        metrics["subgroups"] = {
            split: _subgroups(scorer, outputs[split], regions[split], prepared)
            for split, scorer in scorers.items()
            if len(scorer.y)
        }
    if model.used and (linear := coefficients(model)) is not None:
        metrics["coefficients"] = linear.reset_index().to_dict("records")
    others: dict[str, Outputs] = {}
    if references is not None:
        for name, own in references.outputs.items():
            others[name] = {split: torch.from_numpy(values) for split, values in own.items()}
        metrics["references"] = {name: scored(name) for name in others}
        metrics["data"]["reference_rows"] = references.rows
    if baseline:
        others["erm"] = {split: baseline[split].outputs(s.rows.x) for split, s in scorers.items()}
        metrics["baseline"] = scored("erm")
    if others:
        metrics["differences"] = {
            name: {
                split: s.differences(outputs[split], own[split], scorer_of(name, split))
                for split, s in scorers.items()
            }
            for name, own in others.items()
        }
    return metrics


def goal_of(model: Model) -> Json | None:
    """Give the `name` and `value` of the sensitivity or specificity that set the threshold."""
    for name in ("sensitivity", "specificity"):
        if (value := getattr(model.params.evaluation, name)) is not None:
            return {"name": name, "value": value}
    return None


def _lost_links(model: Model, prepared: Prepared, metrics: Json) -> Json:
    """Look for a cause in each unseen domain whose error is above that of held-out rows."""
    test, held_out = prepared.test, metrics["validation"]
    error = "brier" if test.classes else "rmse"
    return {
        name: lost_links(model, prepared.training, test.take(test.u == test.domains.index(name)))
        for name, own in (metrics["test"] or {}).get("per_domain", {}).items()
        if name in test.domains and (held_out is None or own[error] > held_out[error])
    }


def _subgroups(scorer: Scorer, output: Tensor, regions: Array | None, prepared: Prepared) -> Json:
    origin, order = scorer.rows.origin.numpy(), prepared.summary.subgroup_order
    columns = {
        name: pd.Series(pd.Categorical(values, order[name])).iloc[origin]
        for name, values in prepared.summary.subgroups.items()
    }
    return scores_by(scorer, as_array(output), regions, columns, LEVEL)


def data_summary(model: Model, prepared: Prepared) -> Json:
    target, refit = model.preprocessing.target, model.params.predictor.refit
    seen = _without_inputs(prepared.training).joined(_without_inputs(prepared.validation))
    summary: Json = {
        "rows": prepared.summary.rows,
        "training_rows": len(prepared.training) + refit * len(prepared.validation),
        "searched_for_shortcuts": model.params.predictor.correction,
        "skipped": prepared.summary.skipped,
        "task": target.task,
        "target": model.params.data.target,
        "domains": prepared.training.domains,
        "notes": [*prepared.summary.notes, *model.predictor.notes],
        "weighted": prepared.training.weight is not None,
        "mostly_missing": _mostly_missing(model, prepared),
        "label_copies": label_copies(model, prepared.training),
        "shares_subjects": any(GROUP_ADVICE in note for note in prepared.summary.notes),
        **_for_advice(model, seen),
        **class_summary(target, {split: getattr(prepared, split) for split in SPLITS}),
    }
    if target.labels is not None:
        test = _without_inputs(prepared.test)
        summary["one_class_domains"] = one_class_domains(seen, summary["classes"])
        summary["unseen_domains"] = {
            name: class_summary(target, {"test": test.take(torch.from_numpy(rows))})
            for name, rows in Scorer(test, target).shareable_domains().items()
        }
    return summary


def _without_inputs(rows: Rows) -> Rows:
    return rows.with_x(rows.x[:, :0])


def _for_advice(model: Model, seen: Rows) -> Json:
    """Record what decides which options would be accepted. It holds no path."""
    params, reader = model.params, model.preprocessing.reader
    learner = chosen_values(params).get("predictor.learner")
    options = {"method": [params.method], "learner": [learner] if learner else []}
    for name in ADVISED:
        value = getattr(params.data, name)
        options[name] = [value] if isinstance(value, str) else list(value or ())
    options["nuisance"] = [name for name in options["nuisance"] if not is_file_name(name)]
    is_table = reader.given_names is not None
    are_latents = is_table and model.representation.vae is None
    return {
        "options": options,
        "is_table": is_table,
        "columns": len(reader.fields),
        "inputs": {field.name: field.kind for field in model.needed_fields() if are_latents},
        "spare_domain": _spare_domain(seen),
    }


def _spare_domain(seen: Rows) -> str | None:
    """Name the last domain that could be unseen: it has new people, and the rest has all labels."""
    visits = pd.DataFrame({"person": seen.group.numpy(), "u": seen.u.numpy()}).drop_duplicates()
    own_people = visits if seen.hints.time_ordered else visits.drop_duplicates("person", keep=False)
    for u in sorted(own_people["u"].unique().tolist(), reverse=True):
        if len(seen.y[seen.u != u].unique()) >= (seen.classes or 2):
            return str(seen.domains[u])
    return None


def class_summary(target: Target, splits: dict[str, Rows]) -> Json:
    """Name the classes, with their rows in each split and their shares of its weight."""
    if target.labels is None:
        return {}
    counts, shares, classes = {}, {}, len(target.labels)
    for split, rows in splits.items():
        counts[split] = rows.y.bincount(minlength=classes).tolist()
        weights = rows.y.bincount(rows.weight, classes).double()
        shares[split] = (weights / weights.sum().clamp(min=1e-300)).tolist()
    names = [str(label) for label in target.labels]
    found = {"classes": names, "class_counts": counts, "class_shares": shares}
    return found | {"positive_is_known": target.positive_is_known}


def _mostly_missing(model: Model, prepared: Prepared) -> dict[str, list[int]]:
    """List the important columns that most unseen rows lack, with how many do of how many."""
    reliance, found = model.expectations.reliance if model.expectations else {}, {}
    for name, counts in prepared.summary.missing.items():
        for empty, rows in (counts[domain] for domain in prepared.test.domains if domain in counts):
            if 2 * empty > rows and reliance.get(name, 0) >= IMPORTANT:
                found[name] = [empty, rows]
    return found


def blanket_summary(model: Model) -> Json:
    blanket, names = model.blanket, model.latent_names()
    tested, members = blanket.level is not None, set(blanket.members)
    return {
        "size": len(blanket.selected),
        "latents": blanket.selected,
        "names": [names[i] for i in blanket.selected] if tested else [],
        "tested_size": len(members),
        "read": len(model.used),
        "beyond": [names[i] for i in model.used if i not in members],
        "candidates": blanket.latents,
        "tests": len({(test.latent, tuple(test.given)) for test in blanket.decisions}),
        "encoder": model.representation.encoder,
    }


def latents_summary(model: Model, latents: Rows) -> list[Json]:
    """List the rows of `latents_`, each with its position and the name that strikes it out."""
    table, found = latent_table(model), model.representation
    own = [] if found.vae is None else tags(latents)[: len(found.kept)]
    table["strike"] = pd.Series([f"z{i}@{tag}" for i, tag in enumerate(own)], dtype=object)
    table = table.reset_index(names="latent").astype(object)
    return list(table.where(table.notna(), None).to_dict("records"))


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
    """Describe each finding by the `SHORTCUT_FIELDS`, and by the user's `column` that it is of.

    Format version 1 stored only the columns that were left out, or that a direction was ignored.
    """
    predictor, selected = model.predictor, model.blanket.selected
    findings = predictor.findings
    if predictor.status == "corrected" and not findings:
        old = partial(Finding, p_value=predictor.p_value, removed=True, evidence=NO_EVIDENCE)
        findings = [old("column", [selected[i]]) for i in predictor.left_out]
        findings = findings or [old("direction", selected)]
    named = [{**vars(finding), "name": model.name_of(finding)} for finding in findings]
    return [
        {key: own[key] for key in SHORTCUT_FIELDS} | {"column": column_of(model, own["latents"])}
        for own in named
    ]

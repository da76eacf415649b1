"""The content of a run's metrics.json: its scores, the references', the blanket and the data."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from torch import Tensor

from cmbrl.concepts.reliance import unexplained
from cmbrl.evaluation.diagnosis import (
    column_of,
    label_copies,
    lost_links,
    one_class_domains,
    telling_domains,
)
from cmbrl.evaluation.nuisances import nuisance_groups
from cmbrl.evaluation.references import SPLITS, References
from cmbrl.evaluation.scores import Predictions, shareable_domains, split_scores
from cmbrl.evaluation.subgroups import scores_by
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.nuisance import is_file_name
from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.reader import GROUP_ADVICE
from cmbrl.inputs.target import Target
from cmbrl.model.conformal import LEVEL
from cmbrl.model.explanation import coefficients
from cmbrl.model.latents import latent_table
from cmbrl.model.trained import Model
from cmbrl.params.methods import chosen_values
from cmbrl.params.schema import Params
from cmbrl.storage.records import Json
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.outputs import as_array
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread

SHORTCUT_FIELDS = ("name", "kind", "p_value", "removed", "cost", "evidence")
ADVISED = ("target", "domain", "group", "weight", "nuisance", "drop", "keep", "text", "categorical")
"""The options that the report's advice must neither repeat nor contradict."""
IMPORTANT = 0.02
"""A column is important from this share of the prediction's variance."""
Outputs = dict[str, Tensor]
"""A model's outputs for each of the `SPLITS`."""


@one_thread()
def evaluate(
    model: Model,
    prepared: Prepared,
    outputs: Outputs,
    regions: dict[str, Array | None],
    baseline: Outputs | None = None,
    references: References | None = None,
    nuisances: Sequence[Nuisance] = (),
) -> Json:
    """Score the held-out rows and the unseen domain. `test` is None if none was left out."""
    target, splits = model.preprocessing.target, {s: getattr(prepared, s) for s in SPLITS}
    predicted = {
        split: Predictions.of(rows, outputs[split], target, model.threshold, regions[split])
        for split, rows in splits.items()
    }
    metrics: Json = {
        **{split: split_scores(rows, predicted[split]) for split, rows in splits.items()},
        "threshold": model.threshold,
        "goal": goal_of(model),
        "blanket": _blanket_summary(model),
        "invariance": invariance_summary(model),
        "shortcuts": shortcuts_summary(model),
        "reliance": [asdict(own) for own in model.reliance or []],
        "reliance_unexplained": None if model.reliance is None else unexplained(model.reliance),
        "data": _data_summary(model, prepared, predicted),
    }
    metrics["lost_links"] = _lost_links(model, prepared, metrics)
    if prepared.summary.subgroups:
        # A nuisance's validation groups take in training rows too, so only the test's can be
        # subtracted from the subgroups.
        shared = {"validation": (), "test": nuisances}
        metrics["subgroups"] = {
            split: _subgroups(prepared, rows, predicted[split], shared[split])
            for split, rows in splits.items()
            if len(rows)
        }
    if model.used and (linear := coefficients(model)) is not None:
        metrics["coefficients"] = linear.reset_index().to_dict("records")

    def compare(name: str, other: dict[str, Array]) -> Json:
        """Score another model, and record this one's differences from it."""
        scores, differences = {}, metrics.setdefault("differences", {}).setdefault(name, {})
        for split, own in predicted.items():
            theirs = replace(own, output=other[split], fixed=name == "constant", regions=None)
            scores[split] = split_scores(splits[split], theirs)
            differences[split] = own.differences(theirs)
        return scores

    if references is not None:
        metrics["references"] = {name: compare(name, o) for name, o in references.outputs.items()}
        metrics["data"]["reference_rows"] = references.rows
    if baseline:
        metrics["baseline"] = compare("erm", {s: as_array(own) for s, own in baseline.items()})
    return metrics


def goal_of(model: Model) -> Json | None:
    """Give the `name` and `value` of the sensitivity or specificity that set the threshold."""
    for name in ("sensitivity", "specificity"):
        if (value := getattr(model.params.evaluation, name)) is not None:
            return {"name": name, "value": value}
    return None


def _lost_links(model: Model, prepared: Prepared, metrics: Json) -> Json:
    """Look for a cause in each unseen domain whose error is above that of held-out rows.

    A column that is mostly missing there has lost its values, which does not make it a shortcut.
    """
    test, held_out = prepared.test, metrics["validation"]
    error = "brier" if test.classes else "rmse"
    found = {}
    for name, own in (metrics["test"] or {}).get("per_domain", {}).items():
        if name in test.domains and (held_out is None or own[error] > held_out[error]):
            rows = test.take(test.u == test.domains.index(name))
            links, missing = lost_links(model, prepared.training, rows), _missing_in(prepared, name)
            found[name] = [link for link in links if link["column"] not in missing]
    return found


def _subgroups(
    prepared: Prepared, rows: Rows, predicted: Predictions, nuisances: Sequence[Nuisance]
) -> Json:
    origin, order = rows.origin.numpy(), prepared.summary.subgroup_order
    columns = {
        name: pd.Series(pd.Categorical(values, order[name])).iloc[origin]
        for name, values in prepared.summary.subgroups.items()
    }
    labels, shared = prepared.preprocessing.target.labels, [shareable_domains(rows)]
    for nuisance in nuisances:
        if groups := nuisance_groups(nuisance, prepared.training, rows, labels):
            rest = np.delete(np.arange(len(rows)), np.concatenate([*groups.values()]))
            shared.append({str(key): own for key, own in groups.items()} | {"": rest})
    return scores_by(predicted, columns, LEVEL, {}, shared)


def _data_summary(model: Model, prepared: Prepared, predicted: dict[str, Predictions]) -> Json:
    target, reader = model.preprocessing.target, model.preprocessing.reader
    seen = prepared.training.with_columns([]).joined(prepared.validation.with_columns([]))
    are_latents = reader.given_names is not None and model.representation.keeps_columns
    reliance = model.expectations.reliance if model.expectations else {}
    summary: Json = {
        "rows": prepared.summary.rows,
        "training_rows": len(seen if model.params.predictor.refit else prepared.training),
        "searched_for_shortcuts": model.params.predictor.correction,
        "skipped": prepared.summary.skipped,
        "task": target.task,
        "target": model.params.data.target,
        "domains": prepared.training.domains,
        "notes": [*prepared.summary.notes, *model.predictor.notes],
        "weighted": prepared.training.weight is not None,
        "mostly_missing": {
            name: counts
            for domain in prepared.test.domains
            for name, counts in _missing_in(prepared, domain).items()
            if reliance.get(name, 0) >= IMPORTANT
        },
        "label_copies": label_copies(model, prepared.training),
        "shares_subjects": any(GROUP_ADVICE in note for note in prepared.summary.notes),
        "options": _given_options(model.params),
        "is_table": reader.given_names is not None,
        "columns": len(reader.fields),
        "inputs": {field.name: field.kind for field in model.needed_fields() if are_latents},
        "spare_domain": _spare_domain(seen),
        **class_summary(target, predicted),
    }
    if target.labels is not None:
        summary["one_class_domains"] = one_class_domains(seen, summary["classes"])
        summary["telling_domains"] = telling_domains(seen, summary["classes"])
        summary["unseen_domains"] = {
            name: class_summary(target, {"test": predicted["test"].take(rows)})
            for name, rows in shareable_domains(prepared.test).items()
        }
    return summary


def _given_options(params: Params) -> dict[str, list[str]]:
    """Record the `ADVISED` options, the method and any learner that was chosen, but no path."""
    learner = chosen_values(params).get("predictor.learner")
    options = {"method": [params.method], "learner": [learner] if learner else []}
    for name in ADVISED:
        value = getattr(params.data, name)
        options[name] = [value] if isinstance(value, str) else list(value or ())
    return options | {"nuisance": [own for own in options["nuisance"] if not is_file_name(own)]}


def _spare_domain(seen: Rows) -> str | None:
    """Name the last domain that has people of its own, and without which every class remains."""
    visits = pd.DataFrame({"person": seen.group.numpy(), "u": seen.u.numpy()}).drop_duplicates()
    own_people = visits if seen.hints.time_ordered else visits.drop_duplicates("person", keep=False)
    for u in sorted(own_people["u"].unique().tolist(), reverse=True):
        if len(seen.y[seen.u != u].unique()) >= (seen.classes or 2):
            return str(seen.domains[u])
    return None


def class_summary(target: Target, splits: dict[str, Predictions]) -> Json:
    """Name the classes, with their rows in each split and their shares of its weight."""
    if target.labels is None:
        return {}
    counts, shares, classes = {}, {}, len(target.labels)
    for split, rows in splits.items():
        counts[split] = np.bincount(rows.y, minlength=classes).tolist()
        weights = np.bincount(rows.y, rows.weight, classes)
        shares[split] = (weights / (weights.sum() or 1)).tolist()
    names = [str(label) for label in target.labels]
    found = {"classes": names, "class_counts": counts, "class_shares": shares}
    return found | {"positive_is_known": target.positive_is_known}


def _missing_in(prepared: Prepared, domain: str) -> dict[str, list[int]]:
    """List the columns that most of a domain's rows lack, each as [missing rows, all rows]."""
    counts = {name: own[domain] for name, own in prepared.summary.missing.items() if domain in own}
    return {name: [empty, rows] for name, (empty, rows) in counts.items() if 2 * empty > rows}


def _blanket_summary(model: Model) -> Json:
    blanket, names = model.blanket, model.latent_names()
    tested, members = blanket.level is not None, set(model.members)
    return {
        "size": len(model.selected),
        "latents": model.selected,
        "names": [names[i] for i in model.selected] if tested else [],
        "tested_size": len(members),
        "read": len(model.used),
        "beyond": [names[i] for i in model.used if i not in members],
        "candidates": model.latent_count,
        "tests": len({(test.latent, tuple(test.given)) for test in blanket.decisions}),
        "encoder": model.representation.encoder,
    }


def latents_summary(model: Model, latents: Rows) -> list[Json]:
    """List the rows of `latents_`, each with its position and the name that strikes it out."""
    table, tags = latent_table(model), model.representation.tags(latents)
    table["strike"] = pd.Series([f"z{i}@{tag}" for i, tag in enumerate(tags)], dtype=object)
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
        "left_out": [names[model.selected[i]] for i in predictor.left_out],
        "untested": predictor.untested,
    }


def shortcuts_summary(model: Model) -> list[Json]:
    """Describe each finding by the `SHORTCUT_FIELDS`, and by the user's `column` that it is of."""
    found: list[Json] = [
        {key: getattr(finding, key) for key in SHORTCUT_FIELDS}
        | {"name": model.name_of(finding), "column": column_of(model, finding.latents)}
        for finding in model.predictor.findings
    ]
    if concepts := (model.removed_reliance or [])[:3]:
        words = ", ".join(f"{own.name!r} ({own.share:.0%})" for own in concepts)
        for own in found:
            if own["removed"] and own["kind"] != "nuisance":
                own["evidence"] += f" What the removal took out is best described by {words}."
    return found

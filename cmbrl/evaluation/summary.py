"""The content of a run's metrics.json: its scores, the references', the blanket and the data."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from cmbrl.evaluation.diagnosis import column_of, label_copies, lost_links, one_class_domains
from cmbrl.evaluation.references import SPLITS, References
from cmbrl.evaluation.scores import Scorer
from cmbrl.evaluation.subgroups import nuisance_groups, scores_by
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
    target = model.preprocessing.target
    scorers = {split: Scorer(getattr(prepared, split), target, model.threshold) for split in SPLITS}
    metrics: Json = {
        **{split: own.scores(outputs[split], regions[split]) for split, own in scorers.items()},
        "threshold": model.threshold,
        "goal": goal_of(model),
        "blanket": _blanket_summary(model),
        "invariance": invariance_summary(model),
        "shortcuts": shortcuts_summary(model),
        "data": _data_summary(model, prepared),
    }
    metrics["lost_links"] = _lost_links(model, prepared, metrics)
    if prepared.summary.subgroups:
        # A nuisance's validation groups take in training rows too, so only the test's can be
        # subtracted from the subgroups.
        shared = {"validation": (), "test": nuisances}
        metrics["subgroups"] = {
            split: _subgroups(scorer, outputs[split], regions[split], prepared, shared[split])
            for split, scorer in scorers.items()
            if len(scorer.y)
        }
    if model.used and (linear := coefficients(model)) is not None:
        metrics["coefficients"] = linear.reset_index().to_dict("records")

    def compare(name: str, other: Outputs) -> Json:
        """Score another model, and record this one's differences from it."""
        scores, differences = {}, metrics.setdefault("differences", {}).setdefault(name, {})
        for split, scorer in scorers.items():
            theirs = Scorer(scorer.rows, target, fixed=True) if name == "constant" else scorer
            scores[split] = theirs.scores(other[split])
            differences[split] = scorer.differences(outputs[split], other[split], theirs)
        return scores

    if references is not None:
        metrics["references"] = {
            name: compare(name, {split: torch.from_numpy(own[split]) for split in SPLITS})
            for name, own in references.outputs.items()
        }
        metrics["data"]["reference_rows"] = references.rows
    if baseline:
        metrics["baseline"] = compare("erm", baseline)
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
    scorer: Scorer,
    output: Tensor,
    regions: Array | None,
    prepared: Prepared,
    nuisances: Sequence[Nuisance],
) -> Json:
    origin, order = scorer.rows.origin.numpy(), prepared.summary.subgroup_order
    columns = {
        name: pd.Series(pd.Categorical(values, order[name])).iloc[origin]
        for name, values in prepared.summary.subgroups.items()
    }
    labels = prepared.preprocessing.target.labels
    groups = [nuisance_groups(own, prepared.training, scorer.rows, labels) for own in nuisances]
    return scores_by(scorer, as_array(output), regions, columns, LEVEL, also_shared=groups)


def _data_summary(model: Model, prepared: Prepared) -> Json:
    target = model.preprocessing.target
    seen = _without_inputs(prepared.training).joined(_without_inputs(prepared.validation))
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
    """Record what the report needs to advise only options that would be accepted, but no path."""
    params, reader = model.params, model.preprocessing.reader
    learner = chosen_values(params).get("predictor.learner")
    options = {"method": [params.method], "learner": [learner] if learner else []}
    for name in ADVISED:
        value = getattr(params.data, name)
        options[name] = [value] if isinstance(value, str) else list(value or ())
    options["nuisance"] = [name for name in options["nuisance"] if not is_file_name(name)]
    is_table = reader.given_names is not None
    are_latents = is_table and model.representation.keeps_columns
    return {
        "options": options,
        "is_table": is_table,
        "columns": len(reader.fields),
        "inputs": {field.name: field.kind for field in model.needed_fields() if are_latents},
        "spare_domain": _spare_domain(seen),
    }


def _spare_domain(seen: Rows) -> str | None:
    """Name the last domain that has people of its own, and without which every class remains."""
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


def _missing_in(prepared: Prepared, domain: str) -> dict[str, list[int]]:
    """List the columns that most of a domain's rows lack, each as [missing rows, all rows]."""
    counts = {name: own[domain] for name, own in prepared.summary.missing.items() if domain in own}
    return {name: [empty, rows] for name, (empty, rows) in counts.items() if 2 * empty > rows}


def _mostly_missing(model: Model, prepared: Prepared) -> dict[str, list[int]]:
    """List the important columns that most rows of an unseen domain lack."""
    reliance = model.expectations.reliance if model.expectations else {}
    return {
        name: counts
        for domain in prepared.test.domains
        for name, counts in _missing_in(prepared, domain).items()
        if reliance.get(name, 0) >= IMPORTANT
    }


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
    return [
        {key: getattr(finding, key) for key in SHORTCUT_FIELDS}
        | {"name": model.name_of(finding), "column": column_of(model, finding.latents)}
        for finding in model.predictor.findings
    ]

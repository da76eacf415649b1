"""The concerns about a run's training: its data, its shortcuts, and what it did not test."""

from collections.abc import Iterator

from cmbrl.errors import listing
from cmbrl.report import advice
from cmbrl.report.verdicts import Concern
from cmbrl.storage.records import Json

DOMAINS_COUNTED = 3


def kept_suspects(metrics: Json) -> list[Json]:
    """List the possible shortcuts that were found, and that the model still uses."""
    return [own for own in metrics["shortcuts"] if not own["removed"] and own["kind"] != "nuisance"]


def is_doubtful_copy(copy: Json, data: Json) -> bool:
    """Say whether the model reads a copy of the label that the user has not vouched for."""
    return bool(copy["read"]) and not advice.given_for(data, copy["column"], "keep")


def of_training(metrics: Json) -> Iterator[Concern]:
    yield from _of_columns(metrics["data"])
    yield from _of_check(metrics["invariance"], metrics["data"])
    yield from _of_shortcuts(metrics)
    yield from _of_test(metrics)


def _of_columns(data: Json) -> Iterator[Concern]:
    copies = [own["column"] for own in data["label_copies"] if is_doubtful_copy(own, data)]
    if copies:
        name, *others = copies
        text = f"Is the column {name!r} a copy of the label, or only known after the outcome?"
        if others:
            text += f" The same goes for {listing(others)}."
        cure = f"If so, the figures are too good: {advice.drop(data, name)}."
        if keep := advice.keep(data, name):
            cure += f" If it is a real measurement that is known beforehand, {keep}."
        cause = "In the training rows, it alone matches the label almost exactly."
        yield Concern("amber", "label copy", text, cure, cause)
    for name, (empty, rows) in data["mostly_missing"].items():
        how_many = f"{empty:,} of the {rows:,} unseen rows"
        text = f"The model relies on {name!r}, which is missing for {how_many}."
        cure = f"Collect it there, or {advice.drop(data, name)}."
        yield Concern("amber", "missing column", text, cure)


def _of_check(check: Json, data: Json) -> Iterator[Concern]:
    """Say why the training domains, or some of them, could not be compared."""
    failed, untested = check["status"] == "inconclusive", check["untested"]
    unchecked = "The model could not be checked for shortcuts."
    one_class = [d for d in data.get("one_class_domains", []) if failed or d["domain"] in untested]
    names = [own["domain"] for own in one_class]
    if one_class:
        share = "nearly all" if any(own["others"] for own in one_class) else "all"
        text = (
            f"The training rows of {listing(names)} are {share} of one class, so the model may "
            "learn to recognise the domain instead of the class."
        )
        cure = "Add rows of the other classes from there, or train on the other domains alone."
        cause = " ".join(_counts(own, data["classes"]) for own in one_class[:DOMAINS_COUNTED])
        if failed:
            cause += f" {unchecked}"
        yield Concern("amber", "one-class domain", text, cure, cause)
    elif failed:
        cause = ""
        if len(data["domains"]) == 1:
            cause = "The check compares training domains, and there is only one."
        elif untested:
            cause = f"There are too few rows, or too little variation, in {listing(untested)}."
        cure = f"{advice.name_domain(data)} {advice.name_nuisance(data)}"
        yield Concern("amber", "unchecked", unchecked, cure, cause)
    if not failed and (small := [name for name in untested if name not in names]):
        text = f"Some domains could not be checked for shortcuts: {listing(small)}."
        cause = "They have too few rows, or too little variation."
        yield Concern("amber", "unchecked", text, "Merge small domains that are alike.", cause)


def _counts(domain: Json, classes: list[str]) -> str:
    others = [name for name in classes if name != domain["class"]]
    what = repr(others[0]) if len(others) == 1 else f"not {domain['class']!r}"
    count, total = domain["elsewhere"]
    return (
        f"In {domain['domain']!r}, {domain['others']:,} of {domain['rows']:,} rows are {what}, "
        f"against {count:,} of {total:,} in the other training domains."
    )


def _of_shortcuts(metrics: Json) -> Iterator[Concern]:
    status, data = metrics["invariance"]["status"], metrics["data"]
    if suspects := kept_suspects(metrics):
        text = f"The model uses what may be a shortcut: {listing(s['name'] for s in suspects)}."
        cure = advice.remove(metrics, suspects[0])
        yield Concern("amber", "suspect", text, cure, suspects[0]["evidence"])
    elif status == "differs":
        text = "The model behaves differently from one training domain to another."
        cure = advice.name_nuisance(data) if data["searched_for_shortcuts"] else advice.search(data)
        yield Concern("amber", "differs", text, cure)
    elif status == "invariant" and not data["searched_for_shortcuts"]:
        text = "The model was not searched for shortcuts."
        yield Concern("amber", "unchecked", text, advice.search(data))
    for own in metrics["shortcuts"]:
        if own["kind"] == "nuisance" and not own["removed"]:
            cure = "Add training rows that break its link with the label."
            if metrics.get("nuisances", {}).get(own["name"], {}).get("probe"):
                cure = "Give its value for more rows."
            text = f"The model may still rely on {own['name']!r}."
            yield Concern("amber", "nuisance", text, cure, own["evidence"])


def _of_test(metrics: Json) -> Iterator[Concern]:
    """Say what the scores do not show."""
    data = metrics["data"]
    if not metrics["test"]:
        text = "No domain was kept unseen, so nothing here shows how the model does in a new one."
        cure = f"That is as it should be for the final model. {advice.hold_out(data)}"
        yield Concern("amber", "untested", text, cure)
    elif data["test_has_returning"]:
        text = "These figures do not show how the model does for new people."
        cause = "Too few of the people in these rows are new to be scored separately."
        yield Concern("amber", "untested", text, advice.score_more(data), cause)
    if data["shares_subjects"]:
        text = "Several training rows seem to be of one subject, so the figures may be too good."
        yield Concern("amber", "subjects", text, advice.name_group(data))
    if "references" not in metrics and (metrics["test"] or metrics["validation"]):
        text = "The model was not compared with simpler models."
        yield Concern("amber", "untested", text, advice.fit_references(data))

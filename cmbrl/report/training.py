"""What speaks against a model in its training: its data, and what the checks left open."""

from collections.abc import Iterator

from cmbrl.errors import listing
from cmbrl.report import advice
from cmbrl.report.concerns import Concern
from cmbrl.storage.records import Json

SHOWN = 3


def was_searched(metrics: Json) -> bool:
    return bool(metrics["data"].get("searched_for_shortcuts"))


def kept(metrics: Json, named: bool = False) -> list[Json]:
    """List the suspects that were kept, or the `named` nuisances that could not be removed."""
    found = (own for own in metrics["shortcuts"] if not own["removed"])
    return [own for own in found if (own["kind"] == "nuisance") == named]


def of_training(metrics: Json) -> Iterator[Concern]:
    yield from _of_columns(metrics["data"])
    yield from _of_check(metrics)
    yield from _of_shortcuts(metrics)
    yield from _of_test(metrics)


def _of_columns(data: Json) -> Iterator[Concern]:
    copies = [own["column"] for own in data.get("label_copies", []) if _is_in_doubt(own, data)]
    if copies:
        name, keep = copies[0], advice.keep(data, copies[0])
        more = f" The same goes for {listing(copies[1:])}." * (len(copies) > 1)
        yield Concern(
            "amber",
            f"Is the column {name!r} a copy of the label, or known only afterwards?{more}",
            "In the training rows, it alone matches the label almost exactly.",
            f"If so, the figures are too good: {advice.drop(data, name)}."
            + f" If it is a real measurement that is known in time, {keep}." * bool(keep),
            "label copy",
        )
    for name, (empty, rows) in data["mostly_missing"].items():
        text = f"It relies on {name!r}, which is missing for {empty:,} of the {rows:,} unseen rows."
        cure = f"Collect it there, or {advice.drop(data, name)}."
        yield Concern("amber", text, "", cure, "missing column")


def _is_in_doubt(copy: Json, data: Json) -> bool:
    """A column that gives the label away does no harm if it is not read, or is known to be real."""
    return bool(copy["read"]) and not advice.given_for(data, copy["column"], "keep")


def harmless_copies(data: Json) -> Iterator[str]:
    for own in data.get("label_copies", []):
        if not _is_in_doubt(own, data):
            fate = "It was kept, as asked." if own["read"] else "The model does not read it."
            yield f"The column {own['column']!r} alone matches the label almost exactly. {fate}"


def _counts(domains: list[Json], classes: list[str]) -> str:
    """Give the counts of the domains that have one class, or nearly."""
    parts = []
    for own in domains[:SHOWN]:
        others = [repr(name) for name in classes if name != own["class"]]
        what = others[0] if len(others) == 1 else f"not {own['class']!r}"
        parts.append(
            f"In {own['domain']!r}, {own['others']:,} of {own['rows']:,} rows are {what}, against "
            f"{own['elsewhere'][0]:,} of {own['elsewhere'][1]:,} in the other training domains."
        )
    return " ".join(parts)


def _of_check(metrics: Json) -> Iterator[Concern]:
    """Say why the domains, or some of them, could not be compared."""
    check, data = metrics["invariance"], metrics["data"]
    failed, untested = check["status"] == "inconclusive", check["untested"]
    lopsided = [
        own for own in data.get("one_class_domains", []) if failed or own["domain"] in untested
    ]
    names = [own["domain"] for own in lopsided]
    if lopsided:
        nearly = "nearly " * any(own["others"] for own in lopsided)
        yield Concern(
            "amber",
            f"The training rows of {listing(names)} are {nearly}all of one class, so the model may "
            "take what marks that domain for a sign of that class.",
            _counts(lopsided, data["classes"]) + " It could not be checked for shortcuts." * failed,
            "Add rows of the other classes from there, or train on the other domains' rows alone.",
            "one-class domain",
        )
    elif failed:
        cause = "There is one training domain." * (len(data["domains"]) == 1)
        if untested and not cause:
            cause = f"Too few rows, or too few that differ, are in {listing(untested)}."
        cure = (
            f"{advice.name_domain(data)} If you know of a shortcut, {advice.name_nuisance(data)}."
        )
        yield Concern("amber", "It could not be checked for shortcuts.", cause, cure)
    if not failed and (small := [name for name in untested if name not in names]):
        yield Concern(
            "amber",
            f"Some domains could not be checked: {listing(small)}.",
            "They have too few rows, or too little variation.",
            "Merge small domains that are alike.",
        )


def _of_shortcuts(metrics: Json) -> Iterator[Concern]:
    status, data, suspects = metrics["invariance"]["status"], metrics["data"], kept(metrics)
    if suspects:
        names, first = [own["name"] for own in suspects], suspects[0]
        which = "it" if len(names) == 1 else "the first"
        cure = f"If you know {which} to be no cause, {advice.remove(metrics, first)}."
        text = f"It uses what may be a shortcut: {listing(names)}."
        yield Concern("amber", text, first["evidence"], cure, "suspect")
    elif status == "differs":
        cure = f"If you know of a shortcut, {advice.name_nuisance(data)}."
        yield Concern(
            "amber",
            "It works differently from one training domain to another.",
            "",
            cure if was_searched(metrics) else advice.search(data),
        )
    elif status == "invariant" and not was_searched(metrics):
        yield Concern("amber", "It was not searched for shortcuts.", "", advice.search(data))
    for own in kept(metrics, named=True):
        probe = metrics.get("nuisances", {}).get(own["name"], {}).get("probe")
        more = "Add rows in which it disagrees with the label."
        cure = "Give its value for more rows." if probe else more
        yield Concern("amber", f"It may still lean on {own['name']!r}.", own["evidence"], cure)


def _of_test(metrics: Json) -> Iterator[Concern]:
    """List what the scores do not show."""
    data = metrics["data"]
    if not metrics["test"]:
        text = "No domain was kept unseen, so nothing here tests the model in a new one."
        cure = f"That is right for the final model. {advice.hold_out(data)}"
        yield Concern("amber", text, "", cure)
    elif data.get("test_has_returning"):
        yield Concern(
            "amber",
            "These figures do not show how it does for new people.",
            "Too few of the people in these rows are new to be scored apart.",
            advice.score_more(data),
        )
    if data.get("shares_subjects"):
        yield Concern(
            "amber",
            "Several training rows seem to be of one subject, so the figures may be too good.",
            "",
            advice.name_group(data),
        )
    if "references" not in metrics and (metrics["test"] or metrics["validation"]):
        text = "It was not compared with simpler models."
        yield Concern("amber", text, "", advice.fit_references(data))

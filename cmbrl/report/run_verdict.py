"""The verdict on a run, from its metrics.json. Green needs an unseen domain, and no concern."""

from collections import defaultdict
from collections.abc import Iterator

from cmbrl.errors import listing
from cmbrl.report import advice, concerns
from cmbrl.report.training import is_doubtful_copy, of_training
from cmbrl.report.verdicts import (
    WITH_CARE,
    Concern,
    Judged,
    Verdict,
    colour_of,
    gravest_first,
    without_consequences,
)
from cmbrl.report.wording import (
    METRIC_INFO,
    OUTCOMES,
    REFERENCES,
    comparison,
    format_metric,
    joined,
    with_interval,
)
from cmbrl.storage.records import Json

HEADLINES = {
    "red": "Do not rely on this model as it is.",
    "amber": WITH_CARE,
    "green": "This model held up in a domain that it had not seen.",
}
FAILURES = ("reversed", "no skill", "constant", "accuracy", "goal", "slope", "coverage")
"""The kinds of concern that a lost link between an input and the label can explain."""
NAMED = 5
"""A sentence names at most this many domains or inputs."""


def run_verdict(metrics: Json) -> Verdict:
    """Judge the unseen domain's rows or, without one, the held-out training rows."""
    split = next((split for split in ("test", "validation") if metrics[split]), None)
    rows = Judged(metrics, split) if split else None
    subject, remarks = _subject(metrics["data"]), [*_of_rows_set_aside(metrics), *_notes(metrics)]
    found: list[Concern] = []
    if rows is not None:
        outcomes = {
            name: comparison(differences[rows.split], rows.error)
            for name, differences in metrics.get("differences", {}).items()
        }
        found = gravest_first(_of_scores(metrics, rows, outcomes))
        subject += f" {_scored_on(rows)}"
        if outcomes:
            remarks.append(_comparisons(outcomes, rows.error))
    found = _with_training(found, metrics)
    return Verdict(HEADLINES[colour_of(found)], subject, rows, remarks, found)


def _of_scores(metrics: Json, rows: Judged, outcomes: dict[str, str]) -> Iterator[Concern]:
    """Judge the rows as a whole, and each of several unseen domains, since a mean may hide one."""
    by = metrics.get("subgroups", {}).get(rows.split, {})
    whole = without_consequences(
        [
            *concerns.of_skill(rows),
            *concerns.of_drift(rows, rows.to_check),
            *_of_constant(rows, outcomes),
            *concerns.of_subgroups(rows, by, rows.to_check),
        ]
    )
    domains = list(rows.scores["per_domain"])
    each = _of_each_domain(metrics) if rows.split == "test" and len(domains) > 1 else []
    whole = [own for own in whole if not any(d.replaces(own) or d.repeats(own) for d in each)]
    found = [own for own in each if not any(other.repeats(own) for other in whole)]
    found += _with_cause(whole, metrics, rows, domains[0] if len(domains) == 1 else None)
    yield from found
    if metrics.get("returning") and colour_of(found) != "red":
        returning = Judged(metrics, "returning")
        if not returning.may_be_chance:
            yield from (own.at("For returning people") for own in concerns.of_chance(returning))
    others = metrics.get("references", {}) | {"erm": metrics.get("baseline")}
    better = [
        name
        for name, outcome in outcomes.items()
        if outcome == "worse" and Judged(metrics, rows.split, others[name][rows.split]).has_skill
    ]
    if better:
        text = f"The model did worse here than {joined([REFERENCES[name] for name in better])}."
        has_domains = rows.split == "test" or len(rows.data["domains"]) > 1
        yield Concern("amber", "references", text, advice.compare(rows.data, better, has_domains))


def _of_constant(rows: Judged, outcomes: dict[str, str]) -> Iterator[Concern]:
    outcome = outcomes.get("constant")
    if outcome in ("unclear", "worse") and rows.scores["intervals"][rows.error]:
        how = "worse" if outcome == "worse" else "not clearly better"
        text = f"The model is {how} than a constant guess, the training average."
        cure = advice.adapt(rows.data) if outcome == "worse" else advice.score_more(rows.data)
        yield Concern("red", "constant", text, cure)


def _of_each_domain(metrics: Json) -> list[Concern]:
    """Give each kind of concern once, with the unseen domains that have it.

    A domain that is too small to show whether the model works raises a doubt, and is no failure.
    """
    data, by_kind = metrics["data"], defaultdict(list)
    for name, scores in metrics["test"]["per_domain"].items():
        counts = data.get("unseen_domains", {}).get(name, {})
        rows = Judged(metrics | {"data": data | counts}, "test", scores)
        found = [*concerns.of_skill(rows), *concerns.of_drift(rows, rows.to_check)]
        if rows.may_be_chance and any(own.kind == "few rows" for own in found):
            found = [c._replace(colour="amber") if c.kind == "no skill" else c for c in found]
        found = [own for own in without_consequences(found) if own.kind != "few rows"]
        for concern in _with_cause(found, metrics, rows, name):
            by_kind[concern.colour, concern.kind].append((name, concern))
    merged = []
    for (name, first), *rest in by_kind.values():
        others = [other for other, _ in rest if other != name]
        text = f"{first.text} The same holds in {listing(others)}." if others else first.text
        merged.append(first._replace(text=text).at(f"In {name!r}"))
    return merged


def _with_cause(
    found: list[Concern], metrics: Json, rows: Judged, domain: str | None
) -> list[Concern]:
    """Give a measured cause to the first failure that lacks one."""
    failure = next((own for own in found if own.kind in FAILURES and not own.cause), None)
    if failure is None:
        return found
    cause, cure = "", failure.cure
    links = metrics["lost_links"].get(domain)
    if links and (failure.kind != "slope" or rows.scores["calibration_slope"] < 1):
        cause = _lost_links(links, rows.classes)
        cure = advice.remove(metrics, links[0])
        cure += " Then test in another domain, since this one has guided that choice."
    elif failure.kind in ("reversed", "no skill") and rows.split == "test":
        cause, cure = _from_held_out_rows(failure, metrics)
    few = next((own for own in found if own.kind == "few rows"), None)
    is_doubt = failure.kind == "no skill" and rows.may_be_chance
    if few and not cause and (is_doubt or cure == few.cure):
        cause, cure = few.text, few.cure
    explained = failure._replace(cause=cause, cure=cure)
    return without_consequences(explained if own is failure else own for own in found)


def _from_held_out_rows(failure: Concern, metrics: Json) -> tuple[str, str]:
    """Give a cause and a cure for a lack of skill, if the held-out training rows suggest them."""
    held_out = Judged(metrics, "validation")
    if not held_out.scores or held_out.scores[held_out.skill] is None:
        return "", failure.cure
    value = format_metric(held_out.scores[held_out.skill], held_out.skill)
    score = f"its {METRIC_INFO[held_out.skill].title} is {value}"
    if not held_out.has_skill:
        cause = f"It is no better than chance on held-out training rows either, where {score}."
        return cause, "Train with more rows, or with more informative inputs."
    cause = (
        f"On held-out training rows {score}. So either the classes are swapped here, or something "
        "that it relies on, such as a shortcut, has the opposite link with the label."
    )
    return cause if failure.kind == "reversed" else "", failure.cure


def _lost_links(links: list[Json], classes: list[str]) -> str:
    first, *others = links
    what = "the label" if first["class"] is None else repr(classes[first["class"]])
    cause = (
        f"It relies on {first['name']!r}, which may be a shortcut: its correlation with {what} is "
        f"{first['training']:+.2f} in training, and {first['unseen']:+.2f} here."
    )
    if others:
        names = listing(own["name"] for own in others)
        which = names if len(others) <= NAMED else f"{len(others)} other inputs"
        cause += f" The link is also lost for {which}, so check that the label means the same here."
    return cause


def _with_training(found: list[Concern], metrics: Json) -> list[Concern]:
    """Add the concerns about training. One that explains the gravest failure is joined to it."""
    more = list(of_training(metrics))
    if not found or found[0].kind not in (*FAILURES, "level"):
        return found + more
    failure, unseen = found[0], (metrics["test"] or {}).get("per_domain", {})
    explains = {
        "one-class domain": metrics["invariance"]["status"] == "inconclusive",
        "missing column": len(unseen) == 1 and failure.kind != "reversed" and not failure.cause,
    }
    cause = next((own for own in more if explains.get(own.kind)), None)
    if cause is None:
        return found + more
    both = cause._replace(colour=failure.colour, text=f"{failure.text} {cause.text}")
    return [both, *found[1:], *(own for own in more if own is not cause)]


def _subject(data: Json) -> str:
    what = repr(data["target"]) if data["target"] else "the label"
    classes, domains = data.get("classes", []), data["domains"]
    if len(classes) == 2:
        what = f"whether {what} is {classes[1]!r} rather than {classes[0]!r}"
    elif classes:
        what = f"{what}, one of {len(classes):,} classes"
    where = "one domain" if len(domains) == 1 else f"{len(domains):,} domains"
    if 1 < len(domains) <= NAMED:
        where = joined([repr(name) for name in domains])
    return f"The model predicts {what}. It learnt from {data['training_rows']:,} rows of {where}."


def _scored_on(rows: Judged) -> str:
    start = f"It was scored on {rows.scores['rows']:,}"
    if rows.split != "test":
        return f"{start} held-out rows of the same domains."
    start += f" rows of {listing(rows.scores['per_domain'])}"
    if rows.data["test_has_returning"]:
        return f"{start}, which include people from training."
    return f"{start}, which it had not seen."


def _comparisons(outcomes: dict[str, str], metric: str) -> str:
    phrases = []
    for outcome, words in OUTCOMES.items():
        if names := [REFERENCES[name] for name, own in outcomes.items() if own == outcome]:
            phrases.append(f"{words} {joined(names)}")
    return f"By its {METRIC_INFO[metric].title}, the model is {'. It is '.join(phrases)}."


def _of_rows_set_aside(metrics: Json) -> Iterator[str]:
    """Count the unseen domain's rows that were not scored, and score those of returning people."""
    aside, parts = metrics["data"]["set_aside"], []
    if aside.get("copies"):
        parts.append(f"{aside['copies']:,} that copy a training row")
    if aside.get("returning"):
        who = "person who is" if aside["people"] == 1 else "people who are"
        parts.append(f"{aside['returning']:,} from {aside['people']:,} {who} also in training")
    if parts:
        yield f"Some rows were set aside, and are not in these figures: {joined(parts)}."
    new, returning = metrics["test"], metrics.get("returning")
    if new and returning:
        names = ("auroc", "accuracy") if "auroc" in new else ("r2", "mae")
        name = next(name for name in names if None not in (new[name], returning[name]))
        yield (
            f"{METRIC_INFO[name].title} is {with_interval(returning, name)} for the people who "
            f"return from training, and {with_interval(new, name)} for new people."
        )


def _notes(metrics: Json) -> Iterator[str]:
    """Mention the copies of the label that do no harm, and the positive class."""
    data = metrics["data"]
    for own in data["label_copies"]:
        if not is_doubtful_copy(own, data):
            fate = "It was kept, as asked." if own["read"] else "The model does not read it."
            yield f"The column {own['column']!r} alone matches the label almost exactly. {fate}"
    if len(data.get("classes", [])) == 2:
        named = f"The positive class is {data['classes'][1]!r}"
        if data["positive_is_known"]:
            yield f"{named}."
        else:
            yield f"{named}, a guess from the order of the names. {advice.name_positive(data)}"

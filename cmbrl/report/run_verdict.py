"""The verdict on a run, from its metrics.json. Green needs an unseen domain, and no concern."""

from collections import defaultdict
from collections.abc import Iterator

from cmbrl.errors import listing
from cmbrl.report import wording
from cmbrl.report.advice import Advice
from cmbrl.report.verdicts import (
    WITH_CARE,
    Concern,
    Judged,
    Verdict,
    colour_of,
    gravest_first,
    without_consequences,
)
from cmbrl.report.wording import METRIC_INFO, REFERENCES, joined, with_interval
from cmbrl.storage.records import Json

HEADLINES = {
    "red": "Do not rely on this model as it is.",
    "amber": WITH_CARE,
    "green": "This model held up in a domain that it had not seen.",
}
OUTCOMES = {
    "better": "clearly better than",
    "unclear": "not clearly different from",
    "worse": "clearly worse than",
}
FAILURES = ("reversed", "no skill", "constant", "accuracy", "goal", "slope", "coverage")
"""The kinds of concern that a lost link between an input and the label can explain."""
FIRST_CONCEPTS = 4
UNCHECKED = "The model could not be checked for shortcuts."


def run_verdict(metrics: Json) -> Verdict:
    """Judge the unseen domain's rows or, without one, the held-out training rows."""
    data, rows, found = metrics["data"], None, []
    remarks, advice = list(_remarks(metrics)), Advice(data)
    if metrics[split := "test" if metrics["test"] else "validation"]:
        rows, outcomes = Judged(metrics, split), defaultdict(list)
        for name, differences in metrics.get("differences", {}).items():
            outcomes[wording.comparison(differences[split], rows.error)].append(name)
        phrases = [
            f"{words} {joined([REFERENCES[name] for name in outcomes[outcome]])}"
            for outcome, words in OUTCOMES.items()
            if outcomes[outcome]
        ]
        if phrases:
            title = METRIC_INFO[rows.error].title
            remarks.append(f"By its {title}, the model is {'. It is '.join(phrases)}.")
        found = gravest_first(_of_scores(metrics, rows, outcomes))
    checks = _of_columns, _of_domains, _of_shortcuts, _of_test
    training = [concern for check in checks for concern in check(metrics, advice)]
    if found and found[0].kind in (*FAILURES, "level"):
        # A concern about training that explains the gravest failure is joined to it.
        failure, unseen = found[0], (metrics["test"] or {}).get("per_domain", {})
        explains = {
            "one-class domain": metrics["invariance"]["status"] == "inconclusive",
            "missing column": len(unseen) == 1 and failure.kind != "reversed" and not failure.cause,
        }
        if cause := next((own for own in training if explains.get(own.kind)), None):
            found[0] = cause._replace(colour=failure.colour, text=f"{failure.text} {cause.text}")
            training.remove(cause)
    found += training
    return Verdict(HEADLINES[colour_of(found)], _subject(metrics), rows, remarks, found)


def asks_about_reliance(metrics: Json) -> bool:
    """Whether no check could run, so that the reader must judge what the model relies on."""
    return len(metrics["data"]["domains"]) == 1 and bool(metrics.get("reliance"))


def _subject(metrics: Json) -> str:
    """Say what the model predicts, what it learnt from, and what it was scored on."""
    data, test, held_out = metrics["data"], metrics["test"], metrics["validation"]
    what = repr(data["target"]) if data["target"] else "the label"
    if len(classes := data.get("classes", [])) == 2:
        what = f"whether {what} is {classes[1]!r} rather than {classes[0]!r}"
    elif classes:
        what = f"{what}, one of {len(classes):,} classes"
    where = listing(data["domains"]) if len(data["domains"]) > 1 else "one domain"
    text = f"The model predicts {what}. It learnt from {data['training_rows']:,} rows of {where}."
    if test:
        which = "include people from training" if data["test_has_returning"] else "it had not seen"
        domains = listing(test["per_domain"])
        text += f" It was scored on {test['rows']:,} rows of {domains}, which {which}."
    elif held_out:
        text += f" It was scored on {held_out['rows']:,} held-out rows of the same domains."
    return text


def _remarks(metrics: Json) -> Iterator[str]:
    """Mention the rows set aside, the returning people, harmless copies and the positive class."""
    data, new, returning = metrics["data"], metrics["test"], metrics.get("returning")
    aside, advice, parts = data["set_aside"], Advice(data), []
    if aside.get("copies"):
        parts.append(f"{aside['copies']:,} that copy a training row")
    if aside.get("returning"):
        who = "person who is" if aside["people"] == 1 else "people who are"
        parts.append(f"{aside['returning']:,} from {aside['people']:,} {who} also in training")
    if parts:
        yield f"Some rows were set aside, and are not in these figures: {joined(parts)}."
    if new and returning:
        names = ("auroc", "accuracy") if "auroc" in new else ("r2", "mae")
        name = next(name for name in names if None not in (new[name], returning[name]))
        yield (
            f"{METRIC_INFO[name].title} is {with_interval(returning, name)} for the people who "
            f"return from training, and {with_interval(new, name)} for new people."
        )
    for own in data["label_copies"]:
        if not own["read"] or advice.given("keep", column=own["column"]):
            fate = "It was kept, as asked." if own["read"] else "The model does not read it."
            yield f"The column {own['column']!r} alone matches the label almost exactly. {fate}"
    if len(data.get("classes", [])) == 2:
        named = f"The positive class is {data['classes'][1]!r}"
        if data["positive_is_known"]:
            yield f"{named}."
        else:
            yield f"{named}, a guess from the order of the names. {advice.name_positive()}"


def _of_scores(metrics: Json, rows: Judged, outcomes: dict[str, list[str]]) -> Iterator[Concern]:
    """Judge the rows as a whole, and each of several unseen domains, since a mean may hide one."""
    by, advice = metrics.get("subgroups", {}).get(rows.split, {}), rows.advice
    whole = [*rows.of_skill(), *rows.of_drift(rows.to_check)]
    if "constant" in outcomes["worse"]:
        text = "The model is worse than a constant guess, the training average."
        whole.append(Concern("red", "constant", text, advice.adapt()))
    elif "constant" in outcomes["unclear"] and rows.scores["intervals"][rows.error]:
        text = "The model is not clearly better than a constant guess, the training average."
        whole.append(Concern("red", "constant", text, advice.score_more()))
    whole = without_consequences([*whole, *rows.of_subgroups(by, rows.to_check)])
    first, *more = rows.scores["per_domain"]
    each = list(_of_each_domain(metrics)) if rows.split == "test" and more else []
    whole = [own for own in whole if not any(d.replaces(own) or d.repeats(own) for d in each)]
    found = each + _with_cause(whole, metrics, rows, None if more else first)
    yield from found
    if metrics.get("returning") and colour_of(found) != "red":
        returning = Judged(metrics, "returning")
        if not returning.may_be_chance:
            yield from (own.at("For returning people") for own in returning.of_chance())
    others, split = metrics.get("references", {}) | {"erm": metrics.get("baseline")}, rows.split
    better = [n for n in outcomes["worse"] if Judged(metrics, split, others[n][split]).has_skill]
    if better:
        text = f"The model did worse here than {joined([REFERENCES[name] for name in better])}."
        has_domains = split == "test" or len(rows.data["domains"]) > 1
        yield Concern("amber", "references", text, advice.compare(better, has_domains))


def _of_each_domain(metrics: Json) -> Iterator[Concern]:
    """Give each kind of concern once, with the unseen domains that have it.

    A domain that is too small to show whether the model works raises a doubt, and is no failure.
    """
    data, by_kind = metrics["data"], defaultdict(list)
    for name, scores in metrics["test"]["per_domain"].items():
        counts = data.get("unseen_domains", {}).get(name, {})
        rows = Judged(metrics | {"data": data | counts}, "test", scores)
        found = [*rows.of_skill(), *rows.of_drift(rows.to_check)]
        if rows.may_be_chance and any(own.kind == "few rows" for own in found):
            found = [c._replace(colour="amber") if c.kind == "no skill" else c for c in found]
        found = [own for own in without_consequences(found) if own.kind != "few rows"]
        for concern in _with_cause(found, metrics, rows, name):
            by_kind[concern.colour, concern.kind].append((name, concern))
    for (name, first), *rest in by_kind.values():
        others = [other for other, _ in rest if other != name]
        text = f"{first.text} The same holds in {listing(others)}." if others else first.text
        yield first._replace(text=text).at(f"In {name!r}")


def _with_cause(
    found: list[Concern], metrics: Json, rows: Judged, domain: str | None
) -> list[Concern]:
    """Give a measured cause to the first failure that lacks one."""
    failure = next((own for own in found if own.kind in FAILURES and not own.cause), None)
    if failure is None:
        return found
    cause, cure, links = "", failure.cure, metrics["lost_links"].get(domain)
    held_out, skill = metrics["validation"], rows.skill
    if links and (failure.kind != "slope" or rows.scores["calibration_slope"] < 1):
        link, others = links[0], [own["name"] for own in links[1:]]
        what = "the label" if link["class"] is None else repr(rows.classes[link["class"]])
        cause = (
            f"It relies on {link['name']!r}, which may be a shortcut: its correlation with {what} "
            f"is {link['training']:+.2f} in training, and {link['unseen']:+.2f} here."
        )
        if others:
            cause += f" The link is also lost for {listing(others)}, so check that the label means"
            cause += " the same here."
        cure = rows.advice.remove(link, metrics["latents"])
        cure += " Then test in another domain, since this one has guided that choice."
    elif failure.kind in ("reversed", "no skill") and rows.split == "test" and held_out:
        score = f"its {METRIC_INFO[skill].title} is {wording.format_metric(held_out[skill], skill)}"
        has_learnt = Judged(metrics, "validation").has_skill
        if not has_learnt and held_out[skill] is not None:
            cause = f"It is no better than chance on held-out training rows either, where {score}."
            cure = "Train with more rows, or with more informative inputs."
        elif has_learnt and failure.kind == "reversed":
            cause = (
                f"On held-out training rows {score}. So either the classes are swapped here, or "
                "something that it relies on, such as a shortcut, has the opposite link here."
            )
    return [own._replace(cause=cause, cure=cure) if own is failure else own for own in found]


def _of_columns(metrics: Json, advice: Advice) -> Iterator[Concern]:
    read = [own["column"] for own in metrics["data"]["label_copies"] if own["read"]]
    if copies := [name for name in read if not advice.given("keep", column=name)]:
        name, *others = copies
        text = f"Is the column {name!r} a copy of the label, or only known after the outcome?"
        if others:
            text += f" The same goes for {listing(others)}."
        cure = f"If so, the figures are too good: {advice.drop(name)}."
        if keep := advice.keep(name):
            cure += f" If it is a real measurement that is known beforehand, {keep}."
        cause = "In the training rows, it alone matches the label almost exactly."
        yield Concern("amber", "label copy", text, cure, cause)
    for name, (empty, rows) in metrics["data"]["mostly_missing"].items():
        how_many = f"{empty:,} of the {rows:,} unseen rows"
        text = f"The model relies on {name!r}, which is missing for {how_many}."
        yield Concern("amber", "missing column", text, f"Collect it there, or {advice.drop(name)}.")


def _of_domains(metrics: Json, advice: Advice) -> Iterator[Concern]:
    """Say why the training domains, or some of them, could not be compared."""
    data, check = metrics["data"], metrics["invariance"]
    failed, untested = check["status"] == "inconclusive", check["untested"]
    one_class = [d for d in data.get("one_class_domains", []) if failed or d["domain"] in untested]
    if names := [own["domain"] for own in one_class]:
        share = "nearly all" if any(own["here"][0] for own in one_class) else "all"
        text = (
            f"The training rows of {listing(names)} are {share} of one class, so the model may "
            "learn to recognise the domain instead of the class."
        )
        cure = "Add rows of the other classes from there, or train on the other domains alone."
        first = one_class[0]
        others = [name for name in data["classes"] if name != first["class"]]
        what = repr(others[0]) if len(others) == 1 else f"not {first['class']!r}"
        here, elsewhere = ("{:,} of {:,}".format(*first[key]) for key in ("here", "elsewhere"))
        cause = f"In {names[0]!r}, {here} rows are {what}, against {elsewhere} in the others."
        if failed:
            cause += f" {UNCHECKED}"
        yield Concern("amber", "one-class domain", text, cure, cause)
    elif asks_about_reliance(metrics):
        first = metrics["reliance"][:FIRST_CONCEPTS]
        text = (
            f"The model relies most on {wording.concepts_with_shares(first)}. Is each a real sign "
            "of the label, or does it only go with the label in this data?"
        )
        cause = "With one training domain, only a person can tell a cause from a shortcut."
        cure = f"{advice.remove_concept(first[0])} {advice.name_domain()}"
        yield Concern("amber", "unchecked", text, cure, cause)
    elif failed:
        cause = ""
        if len(data["domains"]) == 1:
            cause = "The check compares training domains, and there is only one."
        elif untested:
            cause = f"There are too few rows, or too little variation, in {listing(untested)}."
        cure = f"{advice.name_domain()} {advice.name_nuisance()}"
        yield Concern("amber", "unchecked", UNCHECKED, cure, cause)
    if telling := data.get("telling_domains"):
        counts = [
            f"{own['rows']:,} of {own['of']:,} rows of {own['domain']!r} are {own['class']!r}"
            for own in telling
        ]
        text = "The domain gives the label away, so the model may learn to recognise the domain."
        if not names and (balance := advice.balance_domains()):
            yield Concern(
                "amber", "telling domain", text, balance, f"In training, {joined(counts)}."
            )
    if not failed and (small := [name for name in untested if name not in names]):
        text = f"Some domains could not be checked for shortcuts: {listing(small)}."
        cause = "They have too few rows, or too little variation."
        yield Concern("amber", "unchecked", text, "Merge small domains that are alike.", cause)


def _of_shortcuts(metrics: Json, advice: Advice) -> Iterator[Concern]:
    status, searched = metrics["invariance"]["status"], metrics["data"]["searched_for_shortcuts"]
    kept = [own for own in metrics["shortcuts"] if not own["removed"]]
    if suspects := [own for own in kept if own["kind"] != "nuisance"]:
        text = f"The model uses what may be a shortcut: {listing(s['name'] for s in suspects)}."
        cure = advice.remove(suspects[0], metrics["latents"])
        yield Concern("amber", "suspect", text, cure, suspects[0]["evidence"])
    elif status == "differs":
        text = "The model behaves differently from one training domain to another."
        cure = advice.name_nuisance() if searched else advice.search()
        yield Concern("amber", "differs", text, cure)
    elif status == "invariant" and not searched:
        text = "The model was not searched for shortcuts."
        yield Concern("amber", "unchecked", text, advice.search())
    for own in kept:
        if own["kind"] == "nuisance":
            cure = "Add training rows that break its link with the label."
            if metrics.get("nuisances", {}).get(own["name"], {}).get("probe"):
                cure = "Give its value for more rows."
            text = f"The model may still rely on {own['name']!r}."
            yield Concern("amber", "nuisance", text, cure, own["evidence"])


def _of_test(metrics: Json, advice: Advice) -> Iterator[Concern]:
    """Say what the scores do not show."""
    if not metrics["test"]:
        text = "No domain was kept unseen, so nothing here shows how the model does in a new one."
        cure = f"That is as it should be for the final model. {advice.hold_out()}"
        yield Concern("amber", "untested", text, cure)
    elif metrics["data"]["test_has_returning"]:
        text = "These figures do not show how the model does for new people."
        cause = "Too few of the people in these rows are new to be scored separately."
        yield Concern("amber", "untested", text, advice.score_more(), cause)
    if metrics["data"]["shares_subjects"]:
        text = "Several training rows seem to be of one subject, so the figures may be too good."
        yield Concern("amber", "subjects", text, advice.name_group())
    if "references" not in metrics and (metrics["test"] or metrics["validation"]):
        text = "The model was not compared with simpler models."
        yield Concern("amber", "untested", text, advice.fit_references())

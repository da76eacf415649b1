"""Answer "can I use this model?" from metrics.json: a verdict, a few figures, and the warnings.

Green needs an unseen domain, and no concern at all.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cmbrl.errors import listing
from cmbrl.evaluation.subgroups import drift
from cmbrl.model.conformal import LEVEL
from cmbrl.report import advice, concerns, training
from cmbrl.report.concerns import Colour, Concern, commonest
from cmbrl.report.wording import (
    ABOUT,
    REFERENCES,
    against,
    comparison,
    format_interval,
    joined,
    spelt,
    with_interval,
)
from cmbrl.storage.records import Json

HEADLINES = {
    "red": "Do not rely on this model as it is.",
    "amber": "Use this model only with care.",
    "green": "This model held up in a domain that it had not seen.",
}
FAILURES = ("reversed", "no skill", "constant", "accuracy", "goal", "slope", "coverage")
"""The kinds of concern that a lost link between an input and the label explains."""


class Figure(NamedTuple):
    title: str
    value: str
    interval: str
    note: str

    def __str__(self) -> str:
        interval = f" (95% interval {self.interval})" * bool(self.interval)
        return f"{self.title}: {self.value}{interval}. {self.note}"


@dataclass(frozen=True)
class Answer:
    colour: Colour
    headline: str
    subject: str
    """What the model is, and which rows the figures are from."""
    figures: list[Figure]
    concerns: list[Concern]
    comparison: str = ""
    remarks: list[str] = field(default_factory=list)
    """What a reader needs to know about the figures, and is no fault."""

    def lines(self) -> list[str]:
        """Spell it for a terminal."""
        return [
            f"{self.headline} {self.subject}",
            *(f"  {figure}" for figure in self.figures),
            *self.remarks,
            *filter(None, [self.comparison]),
            *(" ".join(filter(None, ["-", c.text, c.cause, c.cure])) for c in self.concerns),
        ]


def main_split(metrics: Json) -> str | None:
    return next((split for split in ("test", "validation") if metrics[split]), None)


def gravest_first(found: Iterable[Concern]) -> tuple[Colour, list[Concern]]:
    ordered = sorted(found, key=lambda concern: concern.colour != "red")
    return ordered[0].colour if ordered else "green", ordered


def answer(metrics: Json) -> Answer:
    split, subject, data = main_split(metrics), _subject(metrics), metrics["data"]
    found: list[Concern] = []
    figures, compared = [], ""
    if split is not None:
        own, error = metrics[split], "brier" if data.get("classes") else "rmse"
        differences = metrics.get("differences", {})
        outcomes = {name: comparison(d[split], error) for name, d in differences.items()}
        found = _of_scores(metrics, split, outcomes)
        figures = key_figures(own, data, split, metrics.get("threshold"), LEVEL)
        if phrase := against({REFERENCES[name]: outcome for name, outcome in outcomes.items()}):
            compared = f"By its {ABOUT[error].title} it is {phrase}."
        subject += f" {_scored_on(metrics, split)}"
    colour, found = gravest_first(_with_training(found, metrics))
    remarks = [*_set_aside(metrics), *training.harmless_copies(data), *_positive_class(data)]
    return Answer(colour, HEADLINES[colour], subject, figures, found, compared, remarks)


def _with_training(found: list[Concern], metrics: Json) -> list[Concern]:
    """Add the concerns about training. One that explains the gravest failure is joined to it."""
    found, more = gravest_first(found)[1], list(training.of_training(metrics))
    if not found or found[0].kind not in (*FAILURES, "level"):
        return found + more
    failure, unseen = found[0], (metrics["test"] or {}).get("per_domain", {})
    explains = {
        "one-class domain": metrics["invariance"]["status"] == "inconclusive",
        "missing column": len(unseen) == 1 and failure.kind != "reversed" and not failure.cause,
    }
    if (cause := next((own for own in more if explains.get(own.kind)), None)) is None:
        return found + more
    both = cause._replace(colour=failure.colour, text=f"{failure.text} {cause.text}")
    return [both, *found[1:], *(own for own in more if own is not cause)]


def _of_scores(metrics: Json, split: str, outcomes: dict[str, str]) -> list[Concern]:
    """Judge the rows as a whole, and each of several unseen domains, since a mean may hide one."""
    own, data = metrics[split], metrics["data"]
    whole = _of_rows(metrics, own, data, split)
    whole += concerns.of_constant(outcomes["constant"], own, data) if "constant" in outcomes else []
    by = metrics.get("subgroups", {}).get(split, {})
    whole += concerns.of_wrong_subgroups(by, own)
    whole += concerns.of_subgroups(by, drift(own, LEVEL), data)
    whole, domains = concerns.without_consequences(whole), list(own["per_domain"])
    each = _of_each_domain(metrics) if split == "test" and len(domains) > 1 else []
    whole = [
        concern
        for concern in whole
        if not any(other.replaces(concern) or other.repeats(concern) for other in each)
    ]
    each = [concern for concern in each if not any(other.repeats(concern) for other in whole)]
    only = domains[0] if len(domains) == 1 else None
    found = each + _explained(whole, metrics, own, split, only)
    if returning := metrics.get("returning"):
        found += [
            concern._replace(text=f"Among returning people: {concern.text}")
            for concern in concerns.of_ranking(returning, data)
            if not concerns.is_unclear(returning) and all(c.colour != "red" for c in found)
        ]
    others = metrics.get("references", {}) | {"erm": metrics.get("baseline")}
    worse = [name for name, outcome in outcomes.items() if outcome == "worse"]
    better = [name for name in worse if concerns.has_skill(others[name][split])]
    has_domains = split == "test" or len(data["domains"]) > 1
    return [*found, *concerns.of_references(better, data, has_domains)]


def _of_rows(metrics: Json, own: Json, data: Json, split: str) -> list[Concern]:
    return [
        *concerns.of_skill(own, data, split, metrics.get("threshold") is not None),
        *concerns.of_goal(own, metrics.get("goal"), data),
        *concerns.of_drift(own, drift(own, LEVEL), data.get("classes", []), LEVEL, data),
    ]


def _of_each_domain(metrics: Json) -> list[Concern]:
    """Give each kind of concern once, with the domains that have it.

    A domain that is too small to show whether the model works is a doubt, and no failure.
    """
    data, kinds = metrics["data"], defaultdict(list)
    for name, own in metrics["test"]["per_domain"].items():
        counts = data.get("unseen_domains", {}).get(name)
        found = _of_rows(metrics, own, data | (counts or {}), "test")
        if data.get("classes") and counts is None:  # These two need the domain's own counts.
            found = [concern for concern in found if concern.kind not in ("accuracy", "new class")]
        is_small = any(concern.kind == "few rows" for concern in found)
        if is_small and concerns.is_unclear(own):
            found = [c._replace(colour="amber") if c.kind == "no skill" else c for c in found]
        found = [c for c in concerns.without_consequences(found) if c.kind != "few rows"]
        for concern in _explained(found, metrics, own, "test", name):
            kinds[concern.colour, concern.kind].append((name, concern))
    merged = []
    for (name, first), *rest in kinds.values():
        names = [other for other, _ in rest if other != name]
        more = f" The same fault is in {listing(names)}." * bool(names)
        merged.append(first._replace(text=f"In {name!r}: {first.text}{more}"))
    return merged


def _explained(
    found: list[Concern], metrics: Json, own: Json, split: str, domain: str | None
) -> list[Concern]:
    """Give the first failure of skill the cause that was measured, unless it has one."""
    failures = (i for i, c in enumerate(found) if c.kind in FAILURES and not c.cause)
    if (first := next(failures, None)) is None:
        return found
    concern, data = found[first], metrics["data"]
    links = metrics.get("lost_links", {}).get(domain) if split == "test" else None
    held_out, name = metrics["validation"], "auroc" if data.get("classes") else "r2"
    if links and (concern.kind != "slope" or own["calibration_slope"] < 1):
        cure = f"If it is no cause of the label, {advice.remove(metrics, links[0])}."
        cure += " Then test in another domain, since this one has guided the choice."
        concern = concern._replace(cause=_lost_links(links, data), cure=cure)
    elif concern.kind in ("reversed", "no skill") and split == "test" and held_out:
        concern = _beside_training(concern, held_out, name)
    few = next((other for other in found if other.kind == "few rows"), None)
    is_doubt = concern.kind == "no skill" and concerns.is_unclear(own)
    if few and not concern.cause and (is_doubt or concern.cure == few.cure):
        concern = concern._replace(cause=few.text, cure=few.cure)
    return concerns.without_consequences([*found[:first], concern, *found[first + 1 :]])


def _beside_training(concern: Concern, held_out: Json, metric: str) -> Concern:
    """Explain a lack of skill by the score on held-out training rows, where that says something."""
    if held_out[metric] is None:
        return concern
    score = f"its {ABOUT[metric].title} is {spelt(held_out[metric], metric)}"
    if not concerns.has_skill(held_out):
        cause = f"It shows no skill on held-out training rows either, where {score}."
        return concern._replace(cause=cause, cure="Add more rows, or inputs that say more.")
    cause = (
        f"On held-out training rows {score}. So something that it leans on, such as a shortcut, "
        "has the opposite link with the label here, or the classes are swapped."
    )
    return concern._replace(cause=cause) if concern.kind == "reversed" else concern


def _lost_links(links: list[Json], data: Json) -> str:
    first, others = links[0], [own["name"] for own in links[1:]]
    what = "the label" if first["class"] is None else repr(data["classes"][first["class"]])
    cause = (
        f"It leans on {first['name']!r}, which may be a shortcut: its correlation with {what} is "
        f"{first['training']:+.2f} in training, and {first['unseen']:+.2f} here."
    )
    if others:
        cause += f" The link is also lost for {listing(others[: training.SHOWN])}"
        cause += f" and {len(others) - training.SHOWN} more" * (len(others) > training.SHOWN)
        cause += ", so check too that the label means the same here."
    return cause


def _scored_on(metrics: Json, split: str) -> str:
    own = metrics[split]
    if split != "test":
        return f"It was scored on {own['rows']:,} held-out rows of the same domains."
    where = listing(own["per_domain"])
    if metrics["data"].get("test_has_returning"):
        return f"It was scored on {own['rows']:,} rows of {where}, with people from training too."
    return f"It was scored on {own['rows']:,} rows of {where}, which it had not seen."


def _set_aside(metrics: Json) -> Iterator[str]:
    """Count the unseen domain's rows that were not scored, and score those of returning people."""
    data, returning = metrics["data"], metrics.get("returning")
    aside = data.get("set_aside") or {}
    parts = [f"{aside['copies']:,} that copy a training row"] if aside.get("copies") else []
    if aside.get("returning"):
        who = "person who is" if aside["people"] == 1 else "people who are"
        parts.append(f"{aside['returning']:,} from {aside['people']:,} {who} also in training")
    if parts:
        yield f"These rows were set aside, and are not in the figures: {joined(parts)}."
    if returning and metrics["test"]:
        names = ("auroc", "accuracy") if data.get("classes") else ("r2", "mae")
        name = next(n for n in names if None not in (returning[n], metrics["test"][n]))
        yield (
            f"{ABOUT[name].title} is {with_interval(returning, name)} for the people who return "
            f"from training, and {with_interval(metrics['test'], name)} for new people."
        )


def _positive_class(data: Json) -> Iterator[str]:
    if len(classes := data.get("classes", [])) == 2:
        named = f"The positive class is {classes[1]!r}"
        if data.get("positive_is_known", True):
            yield f"{named}."
        else:
            yield f"{named}, a guess from the order of the names. {advice.name_positive(data)}"


def _subject(metrics: Json) -> str:
    data = metrics["data"]
    what, classes = repr(data["target"]) if data["target"] else "the label", data.get("classes")
    if classes and len(classes) == 2:
        what = f"whether {what} is {classes[1]!r} rather than {classes[0]!r}"
    elif classes:
        what = f"{what}, one of {len(classes):,} classes"
    domains = data["domains"]
    where = (
        joined([repr(name) for name in domains])
        if 1 < len(domains) <= 5
        else f"{len(domains):,} domains"
    )
    where = "one domain" if len(domains) == 1 else where
    return f"The model predicts {what}. It learnt from {data['training_rows']:,} rows of {where}."


def key_figures(
    own: Json, data: Json, split: str, threshold: float | None, level: float
) -> list[Figure]:
    """Choose up to four: how well it predicts, whether its level is right, and its coverage."""
    classes = data.get("classes", [])
    notes = {"mae": "How far off it is on average.", "r2": "0 is no better than the rows' mean."}
    if classes:
        top, share = commonest(data, split)
        notes = {"auroc": "0.5 is chance, and 1 is perfect."}
        if threshold is None:
            notes["accuracy"] = f"Always answering {top!r} would be right for {share:.1%}."
        else:
            notes["sensitivity"] = (
                f"From a probability of {threshold:.3g}, at a specificity of "
                f"{spelt(own['specificity'], 'specificity')}."
            )
    if own.get("prevalence") is not None:
        notes["prevalence"] = f"The model expects {own['prevalence'] + own['mean_error']:.1%}."
    elif not classes:
        notes["mean_error"] = "Predicted less observed."
    ranking = "auroc" if classes else "r2"
    within = [part[ranking] for part in own.get("per_domain", {}).values()]
    if len(within := [value for value in within if value is not None]) > 1:
        # Pooled, it also gets credit for telling the domains apart.
        ends = (spelt(end, ranking) for end in (min(within), max(within)))
        notes[ranking] = f"Within a domain it is {' to '.join(ends)}."
    if size := own.get("set_size"):
        notes["coverage"] = f"By {100 * level:g}% sets, of {size:.2f} classes on average."
    elif width := own.get("interval_width"):
        notes["coverage"] = f"By {100 * level:g}% intervals, {spelt(width, 'mae')} wide on average."
    return [
        Figure(ABOUT[name].title, spelt(own[name], name), format_interval(own, name), note)
        for name, note in notes.items()
        if own[name] is not None
    ]

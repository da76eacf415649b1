"""Answer "can I use this model?" from metrics.json: a verdict, a few figures, and the warnings.

Green needs an unseen domain, and no concern at all.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from cmbrl.errors import listing
from cmbrl.evaluation.drift import drift
from cmbrl.model.conformal import LEVEL
from cmbrl.report import concerns
from cmbrl.report.concerns import Colour, Concern, commonest
from cmbrl.report.wording import (
    ABOUT,
    REFERENCES,
    against,
    comparison,
    format_interval,
    joined,
    spelt,
)
from cmbrl.storage.records import Json

HEADLINES = {
    "red": "Do not rely on this model as it is.",
    "amber": "Use this model only with care.",
    "green": "This model held up in a domain that it had not seen.",
}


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

    def lines(self) -> list[str]:
        """Spell it for a terminal."""
        return [
            f"{self.headline} {self.subject}",
            *(f"  {figure}" for figure in self.figures),
            *filter(None, [self.comparison]),
            *(f"- {concern.text} {concern.cause} {concern.cure}" for concern in self.concerns),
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
        own, classes, threshold = metrics[split], data.get("classes", []), metrics.get("threshold")
        error, off = "brier" if classes else "rmse", drift(own, LEVEL)
        differences = metrics.get("differences", {})
        outcomes = {name: comparison(d[split], error) for name, d in differences.items()}
        unseen = own["per_domain"] if split == "test" else {}
        found += _of_each(unseen, classes) or concerns.of_drift(own, off, classes, LEVEL)
        found += concerns.of_skill(own, data, split, threshold is not None)
        found += concerns.of_references(outcomes)
        found += concerns.of_subgroups(metrics.get("subgroups", {}).get(split, {}), off)
        figures = key_figures(own, data, split, threshold, LEVEL)
        if phrase := against({REFERENCES[name]: outcome for name, outcome in outcomes.items()}):
            compared = f"By its {ABOUT[error].title} it is {phrase}."
        subject += (
            f" It was scored on the {own['rows']:,} rows of {listing(own['per_domain'])}, which "
            "it had not seen."
            if split == "test"
            else f" It was scored on {own['rows']:,} held-out rows of the same domains."
        )
    colour, found = gravest_first([*found, *concerns.of_training(metrics)])
    return Answer(colour, HEADLINES[colour], subject, figures, found, compared)


def _of_each(unseen: Json, classes: list[str]) -> list[Concern]:
    """Judge several unseen domains one by one, since their biases may cancel."""
    return [
        concern._replace(text=f"In {name!r}: {concern.text}")
        for name, own in unseen.items()
        for concern in concerns.of_drift(own, drift(own, LEVEL), classes, LEVEL)
        if len(unseen) > 1
    ]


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

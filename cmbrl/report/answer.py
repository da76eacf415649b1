"""Answer "can I use this model?" from metrics.json, in plain words and with a colour.

Red means that something measured speaks against the model. Amber means that something is doubtful
or was not measured. Green needs an unseen domain, and no concern at all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from cmbrl.errors import listing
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

Colour = Literal["red", "amber", "green"]
HEADLINES = {
    "red": "Do not rely on this model as it is.",
    "amber": "Use this model only with care.",
    "green": "This model held up in a domain that it had not seen.",
}
FEW_ROWS = 100
"""Of the rarer class. Validation studies commonly ask for at least this many."""
LOW_RECALL = 0.2
OFF_LEVEL, OFF_SLOPE = 0.05, (0.8, 1.25)


class Concern(NamedTuple):
    colour: Colour
    text: str
    leads: bool = False
    """Whether the scores would mislead without it, so that it belongs beside them."""


@dataclass(frozen=True)
class Answer:
    colour: Colour
    paragraph: str
    concerns: list[Concern]
    """Those that the paragraph does not hold."""

    @property
    def headline(self) -> str:
        return HEADLINES[self.colour]


def main_split(metrics: Json) -> str | None:
    return next((split for split in ("test", "validation") if metrics[split]), None)


def answer(metrics: Json) -> Answer:
    split, sentences = main_split(metrics), [_subject(metrics)]
    concerns: list[Concern] = []
    if split is not None:
        measured = _Measured(metrics, split)
        concerns = list(measured.concerns())
        sentences += [
            measured.scores(),
            *(c.text for c in concerns if c.leads),
            measured.references(),
        ]
    if split != "test":
        text = "No domain was kept unseen, so nothing here tests the model in a new one."
        concerns.append(Concern("amber", text, True))
        sentences.append(text)
    for name, (empty, rows) in metrics["data"]["mostly_missing"].items():
        text = f"It relies on {name!r}, which is missing for {empty:,} of the {rows:,} unseen rows."
        concerns.append(Concern("amber", text))
    concerns += _of_the_check(metrics)
    colours = {concern.colour for concern in concerns}
    colour: Colour = "red" if "red" in colours else "amber" if colours else "green"
    rest = sorted((c for c in concerns if not c.leads), key=lambda c: c.colour != "red")
    return Answer(colour, " ".join(filter(None, sentences)), rest)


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


@dataclass
class _Measured:
    metrics: Json
    split: str

    def __post_init__(self) -> None:
        self.own, data = self.metrics[self.split], self.metrics["data"]
        self.classes: list[str] = data.get("classes", [])
        self.counts = np.array(data["class_counts"][self.split] if self.classes else [])
        self.error = "brier" if self.classes else "rmse"
        differences = self.metrics.get("differences", {})
        self.against = {n: comparison(d[self.split], self.error) for n, d in differences.items()}

    def scores(self) -> str:
        own = self.own
        place = f"On {own['rows']:,} held-out rows of the same domains"
        if self.split == "test":
            name = listing(own["per_domain"])
            place = f"On the {own['rows']:,} rows of {name}, which it had not seen"
        if not self.classes:
            r2 = "" if own["r2"] is None else f", and R² is {with_interval(own, 'r2')}"
            return f"{place}, it is off by {with_interval(own, 'mae')} on average{r2}."
        auroc = (
            ""
            if own["auroc"] is None
            else f" Its AUROC is {with_interval(own, 'auroc')}, where 0.5 is chance."
        )
        top = int(self.counts[: len(self.classes)].argmax())
        return (
            f"{place}, it is right for {with_interval(own, 'accuracy')}. Always answering "
            f"{self.classes[top]!r} would be right for {self.counts[top] / own['rows']:.1%}.{auroc}"
        )

    def references(self) -> str:
        phrase = against({REFERENCES[name]: outcome for name, outcome in self.against.items()})
        return f"By its {ABOUT[self.error].title} it is {phrase}." if phrase else ""

    def concerns(self) -> Iterator[Concern]:
        yield from self._of_classes() if self.classes else self._of_numbers()
        if self.against.get("constant", "better") != "better":
            yield Concern("red", "It is not shown to do better than guessing the training average.")
        elif "constant" not in self.against:
            yield Concern("amber", "It was not compared with simpler models.")
        if worse := [
            REFERENCES[n] for n, o in self.against.items() if o == "worse" and n != "constant"
        ]:
            yield Concern("amber", f"It would be better to use {joined(worse, 'or')} here.")
        fewest = int(self.counts.min()) if len(self.classes) == 2 else self.own["rows"]
        if fewest < FEW_ROWS:
            which = (
                f" are {self.classes[self.counts[:2].argmin()]!r}"
                if len(self.classes) == 2
                else " were scored"
            )
            yield Concern("amber", f"Only {fewest} of these rows{which}, so the figures are rough.")
        if not self.own["intervals"][self.error]:
            yield Concern("amber", "These rows are all of one group, so there are no intervals.")

    def _ends(self, metric: str) -> list[float]:
        return self.own["intervals"].get(metric) or [-np.inf, np.inf]

    def _of_numbers(self) -> Iterator[Concern]:
        if self.own["r2"] is not None and self.own["r2"] <= 0:
            yield Concern("red", "That is worse than always answering these rows' own mean.", True)
        low, high = self._ends("mean_error")
        if low * high > 0 and abs(bias := self.own["mean_error"]) > self.own["rmse"] / 3:
            way = "high" if bias > 0 else "low"
            text = f"Its predictions are too {way}, by {spelt(abs(bias), 'mae')} on average."
            yield Concern(
                "amber", f"{text} A few labels from there would let adaptation mend that.", True
            )

    def _of_classes(self) -> Iterator[Concern]:
        own, majority = self.own, self.counts.max() / self.own["rows"]
        low, high = self._ends("accuracy")
        if high < majority:
            yield Concern("red", "It is right less often than that one fixed answer.", True)
        elif low <= majority:
            yield Concern(
                "amber", "It is not shown to be right more often than that one fixed answer.", True
            )
        if own["auroc"] is not None and self._ends("auroc")[0] <= 0.5:
            yield Concern("red", "It is not shown to rank the rows better than chance.", True)
        for metric, label in zip(("specificity", "sensitivity"), self.classes, strict=False):
            if (recall := own.get(metric)) is not None and recall < LOW_RECALL:
                found = f"only {recall:.0%}" if recall else "none"
                text = (
                    f"It catches {found} of the rows that are {label!r}, so use its probabilities "
                    "with a threshold of your own, and not its answers."
                )
                yield Concern("amber", text, True)
        if len(self.classes) == 2:
            rate, (low, high) = self.counts[1] / own["rows"], self._ends("mean_error")
            if low * high > 0 and abs(own["mean_error"]) > min(OFF_LEVEL, min(rate, 1 - rate) / 3):
                text = (
                    f"It expects {rate + own['mean_error']:.0%} to be {self.classes[1]!r}, "
                    f"and {rate:.0%} are. A few labels from there would let adaptation mend that."
                )
                yield Concern("amber", text, True)
        slope, (low, high) = own["calibration_slope"], self._ends("calibration_slope")
        if slope is not None and not (OFF_SLOPE[0] < slope < OFF_SLOPE[1] or low < 1 < high):
            way, interval = (
                "sure" if slope < 1 else "timid",
                format_interval(own, "calibration_slope"),
            )
            yield Concern(
                "amber",
                f"Its probabilities are too {way}: the calibration slope is {interval}, not 1.",
            )


def was_searched(metrics: Json) -> bool:
    return bool(metrics["data"].get("searched_for_shortcuts"))


def _of_the_check(metrics: Json) -> Iterator[Concern]:
    check = metrics["invariance"]
    if check["status"] == "differs":
        text = (
            "It works differently from one training domain to another, and a shortcut may remain."
        )
        yield Concern("amber", text)
    if check["status"] == "inconclusive":
        text = "It could not be checked for shortcuts, for want of two large enough domains."
        yield Concern("amber", text)
    if check["status"] == "invariant" and not was_searched(metrics):
        text = "It was not searched for shortcuts, which takes the method cmbrl."
        yield Concern("amber", text)
    if kept := [found["name"] for found in metrics["shortcuts"] if not found["removed"]]:
        yield Concern("amber", f"It uses what may be a shortcut: {listing(kept)}.")
    if check["untested"] and check["status"] != "inconclusive":
        text = f"Too few rows, or too little variation, to check: {listing(check['untested'])}."
        yield Concern("amber", text)

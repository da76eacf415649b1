"""What the verdicts of a run and of the monitor are made of: key figures, and concerns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cmbrl.evaluation.subgroups import drift
from cmbrl.model.conformal import LEVEL
from cmbrl.report.wording import METRIC_INFO, format_metric, percent, with_interval
from cmbrl.storage.records import Json

Colour = Literal["red", "amber", "green"]
WITH_CARE = "Use this model only with care."
_ERRORS = {"constant", "accuracy", "recall", "goal", "level", "slope", "coverage", "subgroups"}
CONSEQUENCES = {
    "reversed": {"no skill", "few rows", *_ERRORS},
    "no skill": _ERRORS,
    "accuracy": {"constant"},
    "constant": {"slope", "coverage"},
    "level": {"coverage"},
    "slope": {"coverage"},
    "recall": {"accuracy"},
    "one class": {"few rows"},
    "no intervals": {"few rows"},
}
"""For a kind of concern, the kinds that merely follow from it."""


class Concern(NamedTuple):
    """A warning. It is red if a measurement speaks against the model, and amber for a doubt."""

    colour: Colour
    kind: str
    text: str
    cure: str
    cause: str = ""
    """Empty unless it was measured."""

    def at(self, place: str) -> "Concern":
        """Say where it holds, as in "In 'north', the model ..."."""
        return self._replace(text=f"{place}, {self.text[0].lower()}{self.text[1:]}")

    def replaces(self, other: "Concern") -> bool:
        """Say whether the other is no graver, and follows from this one or is its cause."""
        follows = other.kind in CONSEQUENCES.get(self.kind, ()) or other.text == self.cause
        return follows and self._is_as_grave(other)

    def repeats(self, other: "Concern") -> bool:
        return other.kind == self.kind and self._is_as_grave(other)

    def _is_as_grave(self, other: "Concern") -> bool:
        return self.colour == "red" or other.colour != "red"


def without_consequences(concerns: Iterable[Concern]) -> list[Concern]:
    """Leave out each concern that follows from another about the same rows."""
    concerns = list(concerns)
    return [own for own in concerns if not any(other.replaces(own) for other in concerns)]


def gravest_first(concerns: Iterable[Concern]) -> list[Concern]:
    return sorted(concerns, key=lambda concern: concern.colour != "red")


def colour_of(concerns: list[Concern]) -> Colour:
    return gravest_first(concerns)[0].colour if concerns else "green"


def commonest(data: Json, split: str) -> tuple[str, float]:
    """Give the commonest class that the model knows, and its share of a split's rows."""
    shares = data["class_shares"][split]
    top = max(shares[: len(data["classes"])])
    return data["classes"][shares.index(top)], top


class Judged:
    """A set of scores that a verdict judges: those of a `split` of metrics.json, or of a part."""

    def __init__(self, metrics: Json, split: str, scores: Json | None = None) -> None:
        self.split = split
        self.scores: Json = scores or metrics[split]
        self.data: Json = metrics["data"]
        self.threshold: float | None = metrics["threshold"]
        self.goal: Json | None = metrics["goal"]
        self.level: float = metrics.get("level", LEVEL)
        self.classes: list[str] = self.data.get("classes", [])
        self.skill = "auroc" if self.classes else "r2"
        self.error = "brier" if self.classes else "rmse"

    def ends(self, metric: str) -> list[float]:
        """Give a metric's interval, or its value twice if it has none."""
        return list(self.scores["intervals"].get(metric) or [self.scores[metric]] * 2)

    @property
    def has_skill(self) -> bool:
        """Whether AUROC is significantly above 0.5, or R² is above 0."""
        if self.scores[self.skill] is None:
            return False
        return bool(self.ends("auroc")[0] > 0.5 if self.classes else self.scores["r2"] > 0)

    @property
    def may_be_chance(self) -> bool:
        """Whether the interval of AUROC or R² holds the value of a model that knows nothing."""
        low, high = self.ends(self.skill)
        return low is not None and low <= (0.5 if self.classes else 0) <= high

    @property
    def to_check(self) -> list[str]:
        """The metrics that have drifted, and that of the goal, which is always checked."""
        drifted = self.scores["drift"] if "drift" in self.scores else drift(self.scores, self.level)
        return [self.goal["name"], *drifted] if self.goal else drifted

    def key_figures(self) -> dict[str, str]:
        """Choose up to four metrics, each with a note that says how to read it."""
        scores, skill = self.scores, self.skill
        if not self.classes:
            notes = {name: METRIC_INFO[name].meaning for name in ("mae", "r2", "mean_error")}
        elif self.threshold is None:
            top, share = commonest(self.data, self.split)
            notes = {"accuracy": f"Always answering {top!r} would be right for {share:.1%}."}
        else:
            specificity = format_metric(scores["specificity"], "specificity")
            at = f"At a threshold of {percent(self.threshold)}"
            notes = {"sensitivity": f"{at}, where the specificity is {specificity}."}
        if self.classes:
            notes = {"auroc": "0.5 is chance, and 1 is perfect."} | notes
        if scores.get("prevalence") is not None:
            expected = scores["prevalence"] + scores["mean_error"]
            notes["prevalence"] = f"The model expects {expected:.1%}."
        # A pooled score also gets credit for telling the domains apart.
        each = (own[skill] for own in scores.get("per_domain", {}).values())
        within = sorted(value for value in each if value is not None)
        if len(within) > 1:
            low, high = format_metric(within[0], skill), format_metric(within[-1], skill)
            notes[skill] = f"In single domains it is {low} to {high}."
        aim = f"The aim is {percent(self.level)}."
        if size := scores.get("set_size"):
            notes["coverage"] = f"{aim} A prediction set has {size:.2f} classes on average."
        elif width := scores.get("interval_width"):
            wide = format_metric(width, "interval_width")
            notes["coverage"] = f"{aim} A prediction interval is {wide} wide on average."
        return {name: note for name, note in notes.items() if scores[name] is not None}


@dataclass(frozen=True)
class Verdict:
    """The answer to "can I use this model?", for the top of a page or for a terminal."""

    headline: str
    subject: str
    """What the model is, and which rows the figures are from."""
    judged: Judged | None
    """None if no row was scored."""
    remarks: list[str]
    """What a reader needs to know about the figures, and is no fault."""
    concerns: list[Concern]

    @property
    def colour(self) -> Colour:
        return colour_of(self.concerns)

    def lines(self) -> list[str]:
        lines = [f"{self.headline} {self.subject}"]
        if self.judged is not None:
            for name, note in self.judged.key_figures().items():
                value = with_interval(self.judged.scores, name)
                lines.append(f"  {METRIC_INFO[name].title}: {value}. {note}")
        warnings = (filter(None, ["-", own.text, own.cause, own.cure]) for own in self.concerns)
        return [*lines, *self.remarks, *map(" ".join, warnings)]

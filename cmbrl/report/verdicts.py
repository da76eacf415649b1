"""What the verdicts of a run and of the monitor are made of: key figures, and concerns."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from cmbrl.errors import listing
from cmbrl.evaluation.subgroups import TOLERANCE, drift
from cmbrl.model.conformal import LEVEL
from cmbrl.report import wording
from cmbrl.report.advice import Advice
from cmbrl.report.wording import METRIC_INFO, format_metric, percent, with_interval
from cmbrl.storage.records import Json

Colour = Literal["red", "amber", "green"]
WITH_CARE = "Use this model only with care."
FEW_ROWS = 100
"""Validation studies commonly ask for at least this many cases of the rarer class."""
LOW_RECALL = 0.2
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
        """Say whether the other follows from this one, and is no graver."""
        return other.kind in CONSEQUENCES.get(self.kind, ()) and self._is_as_grave(other)

    def repeats(self, other: "Concern") -> bool:
        return other.kind == self.kind and self._is_as_grave(other)

    def _is_as_grave(self, other: "Concern") -> bool:
        return self.colour == "red" or other.colour != "red"


def without_consequences(concerns: list[Concern]) -> list[Concern]:
    """Leave out each concern that follows from another about the same rows."""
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
        self.split, self.scores, self.data = split, scores or metrics[split], metrics["data"]
        self.threshold, self.goal = metrics["threshold"], metrics["goal"]
        self.level, self.advice = metrics.get("level", LEVEL), Advice(self.data)
        self.classes = self.data.get("classes", [])
        self.skill, self.error = ("auroc", "brier") if self.classes else ("r2", "rmse")

    def ends(self, metric: str) -> list[float]:
        """Give a metric's interval, or its value twice if it has none."""
        return self.scores["intervals"].get(metric) or [self.scores[metric]] * 2

    @property
    def has_skill(self) -> bool:
        """Whether AUROC is significantly above 0.5, or R² is above 0."""
        if self.scores[self.skill] is None:
            return False
        return self.ends("auroc")[0] > 0.5 if self.classes else self.scores["r2"] > 0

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
        names = ["auroc"] if self.classes else ["mae", "r2", "mean_error"]
        notes = {name: METRIC_INFO[name].meaning for name in names}
        if self.threshold is not None:
            specificity = format_metric(scores["specificity"], "specificity")
            at = f"At a threshold of {percent(self.threshold)}"
            notes["sensitivity"] = f"{at}, where the specificity is {specificity}."
        elif self.classes:
            top, share = commonest(self.data, self.split)
            notes["accuracy"] = f"Always answering {top!r} would be right for {share:.1%}."
        if (rate := scores.get("prevalence")) is not None:
            notes["prevalence"] = f"The model expects {rate + scores['mean_error']:.1%}."
        # A pooled score also gets credit for telling the domains apart.
        each = [own[skill] for own in scores.get("per_domain", {}).values()]
        if len(within := [value for value in each if value is not None]) > 1:
            ends = wording.format_ends([min(within), max(within)], skill)
            notes[skill] = f"In single domains it is {ends}."
        aim = f"The aim is {percent(self.level)}."
        if size := scores.get("set_size"):
            notes["coverage"] = f"{aim} A prediction set has {size:.2f} classes on average."
        elif width := scores.get("interval_width"):
            notes["coverage"] = f"{aim} The mean width is {format_metric(width, 'mae')}."
        return {name: note for name, note in notes.items() if scores[name] is not None}

    def of_skill(self) -> list[Concern]:
        """Check whether the model is of any use, and whether the rows are enough to show it."""
        answers = self._of_answers() if self.classes else ()
        return without_consequences([*self.of_chance(), *self._of_sample(), *answers])

    def of_chance(self) -> Iterator[Concern]:
        """Check AUROC or R² against a model that knows nothing."""
        scores, audit = self.scores, self.advice.audit
        if scores[self.skill] is None or self.has_skill:
            return
        auroc = f"AUROC is {with_interval(scores, 'auroc')}, and chance is 0.5"
        if not self.classes:
            text = f"The model is worse than predicting these rows' mean: R² is {scores['r2']:.2f}."
            share = scores["mean_error"] ** 2 / scores["rmse"] ** 2
            bias = f"{self._bias()} That explains {share:.0%} of its squared error."
            cure = f"{audit} {self.advice.adapt()}"
            yield Concern("red", "no skill", text, cure, bias if share > 0.5 else "")
        elif self.may_be_chance:
            text = f"The model is not clearly better than chance: {auroc}."
            yield Concern("red", "no skill", text, audit)
        else:
            text = f"The model ranks the rows the wrong way round: {auroc}."
            yield Concern("red", "reversed", text, audit)

    def _of_sample(self) -> Iterator[Concern]:
        scores, classes, more = self.scores, self.classes, self.advice.score_more()
        if scores[self.skill] is None:
            text = "The labels of these rows hardly vary, so they cannot show that the model works."
            yield Concern("amber", "one class", text, more)
        if not scores["intervals"][self.error]:
            text = "The figures have no confidence intervals."
            yield Concern("amber", "no intervals", text, more, "All these rows are of one group.")
        counts = self.data["class_counts"][self.split] if classes else []
        sizes = {"rows": scores["rows"], "people or groups": scores["groups"]}
        if len(classes) == 2:
            sizes |= {f"rows of the class {classes[k]!r}": counts[k] for k in (0, 1)}
        if sizes[what := min(sizes, key=sizes.__getitem__)] < FEW_ROWS:
            text = f"Only {sizes[what]} {what} were scored, so the figures are uncertain."
            yield Concern("amber", "few rows", text, f"{more} Aim for {FEW_ROWS} or more.")
        if new := sum(counts[len(classes) :]):
            text = f"{new:,} of these rows have a class that the model never predicts."
            cure = "Check its spelling, or train with rows of that class."
            yield Concern("amber", "new class", text, cure, "No training row has that class.")

    def _of_answers(self) -> Iterator[Concern]:
        """Check the predicted classes: against one fixed answer, and for a class that is missed."""
        scores, (top, share) = self.scores, commonest(self.data, self.split)
        low, high = self.ends("accuracy")
        # A threshold gives up accuracy on purpose. On rows of one class, a fixed answer is perfect.
        if self.threshold is None and low <= (share if share < 1 else 0.5):
            how = "less accurate" if high < share else "not clearly more accurate"
            text = f"The model is {how} than always answering {top!r}."
            cure, cause = "Use its probabilities, and not its predicted class.", ""
            if abs(scores.get("mean_error", 0)) > TOLERANCE:
                cure, cause = self.advice.adapt(), self._bias()
            yield Concern("red" if high < share else "amber", "accuracy", text, cure, cause)
        for metric, label in zip(("specificity", "sensitivity"), self.classes, strict=False):
            if (recall := scores.get(metric)) is None or recall >= LOW_RECALL:
                continue
            found = f"only {recall:.0%}" if recall else "none"
            text = f"The model finds {found} of the rows that are {label!r}."
            cure, cause = "Choose a less extreme threshold, sensitivity or specificity.", ""
            if self.threshold is None:
                positive = scores["prevalence"] + scores["mean_error"]
                rate = positive if metric == "sensitivity" else 1 - positive
                cause = f"It predicts the likelier class, and expects only {rate:.0%} of this one."
                cure = self.advice.catch_more(label)
            yield Concern("amber", "recall", text, cure, cause)

    def of_drift(self, metrics: list[str]) -> Iterator[Concern]:
        """Describe those metrics, which have drifted, and check the goal if it is among them.

        A missed goal is red if the shortfall is both significant and large, and amber if only one.
        """
        scores, adapt = self.scores, self.advice.adapt()
        if self.goal and (name := self.goal["name"]) in metrics and scores[name] is not None:
            asked, came = self.goal["value"], with_interval(scores, name)
            missed = self.ends(name)[1] < asked, scores[name] < asked - TOLERANCE
            if any(missed):
                text = f"A {name} of {percent(asked)} was asked for, but it is {came}."
                cure = self.advice.adapt(self.goal)
                yield Concern("red" if all(missed) else "amber", "goal", text, cure)
        if "mean_error" in metrics:
            yield Concern("amber", "level", self._bias(), f"{self.advice.audit} {adapt}")
        if "calibration_slope" in metrics:
            how = "overconfident" if scores["calibration_slope"] < 1 else "too cautious"
            slope = with_interval(scores, "calibration_slope")
            text = f"The model is {how}: its calibration slope is {slope}, and should be 1."
            yield Concern("amber", "slope", text, adapt)
        if "coverage" in metrics:
            regions = f"{percent(self.level)} prediction {'sets' if self.classes else 'intervals'}"
            text = f"The {regions} hold the true label for only {scores['coverage']:.0%} of rows."
            yield Concern("amber", "coverage", text, adapt)

    def _bias(self) -> str:
        bias, rate = self.scores["mean_error"], self.scores.get("prevalence")
        if rate is None:
            way, size = "high" if bias > 0 else "low", format_metric(abs(bias), "mae")
            return f"The predictions are too {way}, by {size} on average."
        expected = f"{rate + bias:.1%} of the rows to be {self.classes[1]!r}"
        return f"The model expects {expected}, but {rate:.1%} are."

    def of_subgroups(self, by: Json, known: list[str]) -> Iterator[Concern]:
        """Name the subgroups that are mostly wrong, or drift in a metric that is not `known`."""
        for column, parts in by.items():
            if wrong := wording.mostly_wrong(parts, self.scores):
                text = f"Most predictions are wrong where {column!r} is {listing(wrong)}."
                cure = "Do not rely on the model for such rows, or train it with more of them."
                yield Concern("amber", "subgroups", text, cure)
            if drifted := [name for name, own in parts.items() if {*own["drift"]} - {*known}]:
                text = f"The model is miscalibrated where {column!r} is {listing(drifted)}."
                cure, cause = self.advice.adapt(), ""
                if (keep := self.advice.keep(column)) and column not in self.data["inputs"]:
                    cure, cause = f"If it is allowed to, {keep}.", "It does not read that column."
                yield Concern("amber", "subgroups", text, cure, cause)


class Verdict(NamedTuple):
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

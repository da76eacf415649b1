"""What speaks against a model on the rows that it was scored on, and what to do about it.

Red means that something measured speaks against it. Amber means that something is doubtful or was
not measured. A concern gives a cause only if that was measured too.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from cmbrl.errors import listing
from cmbrl.evaluation.subgroups import TOLERANCE as OFF_SHARE
from cmbrl.report import advice
from cmbrl.report.subgroups import mostly_wrong
from cmbrl.report.wording import REFERENCES, format_interval, joined, spelt, with_interval
from cmbrl.storage.records import Json

Colour = Literal["red", "amber", "green"]
FEW_ROWS = 100
"""Of the rarer class. Validation studies commonly ask for at least this many."""
LOW_RECALL = 0.2
_OF_ERRORS = {"constant", "accuracy", "recall", "goal", "level", "slope", "coverage", "subgroups"}
CONSEQUENCES = {
    "reversed": {"no skill", "few rows", *_OF_ERRORS},
    "no skill": _OF_ERRORS,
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
    colour: Colour
    text: str
    cause: str
    """Empty unless it was measured."""
    cure: str
    kind: str = ""

    def replaces(self, other: "Concern") -> bool:
        follows = other.kind in CONSEQUENCES.get(self.kind, ()) or other.text == self.cause
        return follows and self._is_as_grave(other)

    def repeats(self, other: "Concern") -> bool:
        return self._is_as_grave(other) and other.kind == self.kind

    def _is_as_grave(self, other: "Concern") -> bool:
        return self.colour == "red" or other.colour != "red"


def without_consequences(found: Iterable[Concern]) -> list[Concern]:
    """Leave out each concern that follows from another about the same rows."""
    found = list(found)
    return [own for own in found if not any(other.replaces(own) for other in found)]


def has_skill(own: Json) -> bool:
    """Whether scores show a ranking better than chance, or an R² above 0."""
    if "r2" in own:
        return own["r2"] is not None and bool(own["r2"] > 0)
    return own.get("auroc") is not None and bool(_ends(own, "auroc")[0] > 0.5)


def _ends(own: Json, metric: str) -> list[float]:
    """Give a metric's interval, or the value itself twice if it has none."""
    return list(own["intervals"].get(metric) or [own[metric]] * 2)


def of_skill(own: Json, data: Json, split: str, has_threshold: bool) -> Iterator[Concern]:
    """Doubt whether the model is of any use, and whether the rows can show it."""
    found = [*of_ranking(own, data), *_of_sample(own, data, split)]
    if data.get("classes"):
        found += _of_answers(own, data, split, has_threshold)
    yield from without_consequences(found)


def of_ranking(own: Json, data: Json) -> Iterator[Concern]:
    cure = f"{advice.audit()} {advice.adapt(data)}"
    if own.get("r2") is not None and not has_skill(own):
        text = f"It is worse than always answering these rows' own mean: R² is {own['r2']:.2f}."
        share = own["mean_error"] ** 2 / max(own["rmse"] ** 2, 1e-300)
        cause = f"{_level(own, [])} That is {share:.0%} of its squared error." * (share > 0.5)
        yield Concern("red", text, cause, cure, "no skill")
    elif own.get("auroc") is not None and not has_skill(own):
        auroc = f"AUROC is {with_interval(own, 'auroc')}"
        if _ends(own, "auroc")[1] < 0.5:
            text = f"It ranks the rows the wrong way round: {auroc}, and chance is 0.5."
            yield Concern("red", text, "", advice.audit(), "reversed")
        else:
            text = f"It is not shown to rank the rows better than chance: {auroc}."
            yield Concern("red", text, "", advice.audit(), "no skill")


def is_unclear(own: Json) -> bool:
    """Whether the interval of AUROC or R² holds the value of a model that knows nothing."""
    metric, nothing = ("r2", 0) if "r2" in own else ("auroc", 0.5)
    return own[metric] is not None and _ends(own, metric)[0] <= nothing <= _ends(own, metric)[1]


def _of_sample(own: Json, data: Json, split: str) -> Iterator[Concern]:
    classes: list[str] = data.get("classes", [])
    counts: list[int] = data["class_counts"][split] if classes else []
    fewest, more = min(counts[:2]) if len(classes) == 2 else own["rows"], advice.score_more(data)
    people: int = own.get("groups") or own["rows"]
    if own["auroc" if classes else "r2"] is None:
        text = "These rows' labels do not vary enough to show how well it tells rows apart."
        yield Concern("amber", text, "", more, "one class")
    if not own["intervals"]["brier" if classes else "rmse"]:
        cause = "These rows are all of one group."
        yield Concern("amber", "The figures have no intervals.", cause, more, "no intervals")
    if min(fewest, people) < FEW_ROWS:
        few = f"Only {fewest} rows were scored"
        if people < fewest:
            few = f"These rows are of only {people} people or groups"
        elif len(classes) == 2:
            few = f"Only {fewest} of these rows are {classes[counts.index(fewest)]!r}"
        text = f"{few}, so the figures are rough. A validation commonly takes {FEW_ROWS}."
        yield Concern("amber", text, "", more, "few rows")
    if new := sum(counts[len(classes) :]):
        text = f"{new:,} of these rows have a class that it never answers."
        cause, cure = "No training row has that class.", "Check its spelling, or train with it."
        yield Concern("amber", text, cause, cure, "new class")


def commonest(data: Json, split: str) -> tuple[str, float]:
    """Give the commonest class that the model knows, and its share."""
    shares = (data.get("class_shares") or data["class_counts"])[split]
    top = max(shares[: len(data["classes"])])
    return data["classes"][shares.index(top)], top / sum(shares)


def _of_answers(own: Json, data: Json, split: str, has_threshold: bool) -> Iterator[Concern]:
    classes, (top, share) = data["classes"], commonest(data, split)
    low, high = _ends(own, "accuracy")
    # A threshold gives up accuracy on purpose, and no model beats one answer on one class.
    if not has_threshold and low <= (share if share < 1 else 0.5):
        how = "right less often" if high < share else "not shown to be right more often"
        text = f"It is {how} than always answering {top!r}."
        cause, cure = "", "Use its probabilities, and not its answers."
        if own.get("prevalence") is not None and abs(own["mean_error"]) > OFF_SHARE:
            cause, cure = _level(own, classes), advice.adapt(data)
        yield Concern("red" if high < share else "amber", text, cause, cure, "accuracy")
    for metric, label in zip(("specificity", "sensitivity"), classes, strict=False):
        if (recall := own.get(metric)) is not None and recall < LOW_RECALL:
            found = f"only {recall:.0%}" if recall else "none"
            text = f"It catches {found} of the rows that are {label!r}."
            cause, cure = "", "Choose a threshold, or a goal for it, that is less extreme."
            if not has_threshold:
                rate = own["prevalence"] + own["mean_error"]
                rate = rate if metric == "sensitivity" else 1 - rate
                cause = f"It answers with the more likely class, and expects {rate:.0%} of these."
                cure = advice.catch_more(data, label)
            yield Concern("amber", text, cause, cure, "recall")


def of_goal(own: Json, goal: Json | None, data: Json | None = None) -> Iterator[Concern]:
    """Compare the sensitivity or specificity with the one that was asked for.

    It is red if the shortfall is both clear and large, and amber if it is one of the two.
    """
    if goal is None or own.get(goal["name"]) is None:
        return
    name, asked = goal["name"], goal["value"]
    is_clear, is_large = _ends(own, name)[1] < asked, own[name] < asked - OFF_SHARE
    if is_clear or is_large:
        text = f"A {name} of {100 * asked:g}% was asked for, and it is {with_interval(own, name)}."
        cure = advice.adapt(data or {}, goal)
        yield Concern("red" if is_clear and is_large else "amber", text, "", cure, "goal")


def _level(own: Json, classes: list[str]) -> str:
    bias, rate = own["mean_error"], own.get("prevalence")
    if rate is None:
        way = "high" if bias > 0 else "low"
        return f"Its predictions are too {way}, by {spelt(abs(bias), 'mae')} on average."
    digits = int(rate < 0.1)
    return f"It expects {rate + bias:.{digits}%} to be {classes[1]!r}, and {rate:.{digits}%} are."


def of_drift(
    own: Json, names: list[str], classes: list[str], level: float, data: Json | None = None
) -> Iterator[Concern]:
    """Word the metrics that `drift` named."""
    adapt = advice.adapt(data or {})
    if "mean_error" in names:
        yield Concern("amber", _level(own, classes), "", f"{advice.audit()} {adapt}", "level")
    if "calibration_slope" in names:
        text = (
            f"Its probabilities are too {'sure' if own['calibration_slope'] < 1 else 'timid'}: "
            f"the calibration slope is {format_interval(own, 'calibration_slope')}, not 1."
        )
        yield Concern("amber", text, "", adapt, "slope")
    if "coverage" in names:
        text = (
            f"Its {100 * level:g}% {'sets' if classes else 'intervals'} hold only "
            f"{own['coverage']:.0%} of the labels."
        )
        yield Concern("amber", text, "", adapt, "coverage")


def of_subgroups(by: Json, overall: list[str], data: Json | None = None) -> Iterator[Concern]:
    """Name the subgroups that are off in a way that the rows as a whole are not."""
    data = data or {}
    for column, parts in by.items():
        if off := [name for name, own in parts.items() if set(own["drift"]) - set(overall)]:
            cause, cure = "", advice.adapt(data)
            if column not in data.get("inputs", {}) and (keep := advice.keep(data, column)):
                cause, cure = "The model does not read that column.", f"If it may, {keep}."
            text = f"It is miscalibrated where {column!r} is {listing(off)}."
            yield Concern("amber", text, cause, cure, "subgroups")


def of_wrong_subgroups(by: Json, whole: Json) -> Iterator[Concern]:
    for column, parts in by.items():
        if wrong := mostly_wrong(parts, whole):
            text = f"Most of its answers are wrong where {column!r} is {listing(wrong)}."
            cure = "Do not rely on it for such rows, or train it with more of them."
            yield Concern("amber", text, "", cure, "subgroups")


def of_constant(outcome: str, own: Json, data: Json) -> Iterator[Concern]:
    """`outcome` is the `comparison` with the constant. Without intervals it shows nothing."""
    if outcome != "better" and own["intervals"]["brier" if "brier" in own else "rmse"]:
        text = "It is not shown to do better than guessing the training average."
        cure = advice.adapt(data) if outcome == "worse" else advice.score_more(data)
        yield Concern("red", text, "", cure, "constant")


def of_references(better: list[str], data: Json, has_domains: bool) -> Iterator[Concern]:
    """`better` names the references that are of use here, and clearly beat the model."""
    if better:
        text = f"It did worse here than {joined([REFERENCES[name] for name in better])}."
        yield Concern("amber", text, "", advice.compare(data, better, has_domains), "references")

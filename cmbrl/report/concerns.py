"""The concerns that a set of scores can raise, alike for a run and for the monitor."""

from collections.abc import Iterable, Iterator

from cmbrl.errors import listing
from cmbrl.evaluation.subgroups import TOLERANCE
from cmbrl.report import advice
from cmbrl.report.subgroups import mostly_wrong
from cmbrl.report.verdicts import Concern, Judged, commonest, without_consequences
from cmbrl.report.wording import format_metric, percent, with_interval
from cmbrl.storage.records import Json

FEW_ROWS = 100
"""Validation studies commonly ask for at least this many cases of the rarer class."""
LOW_RECALL = 0.2


def of_skill(rows: Judged) -> list[Concern]:
    """Check whether the model is of any use, and whether the rows are enough to show it."""
    return without_consequences([*of_chance(rows), *_of_sample(rows), *_of_answers(rows)])


def of_chance(rows: Judged) -> Iterator[Concern]:
    """Check AUROC or R² against a model that knows nothing."""
    scores = rows.scores
    if scores[rows.skill] is None or rows.has_skill:
        return
    if not rows.classes:
        text = f"The model is worse than predicting these rows' mean: R² is {scores['r2']:.2f}."
        cause = ""
        if (share := scores["mean_error"] ** 2 / scores["rmse"] ** 2) > 0.5:
            cause = f"{_bias(rows)} That explains {share:.0%} of its squared error."
        cure = f"{advice.audit()} {advice.adapt(rows.data)}"
        yield Concern("red", "no skill", text, cure, cause)
        return
    auroc = f"AUROC is {with_interval(scores, 'auroc')}, and chance is 0.5"
    if rows.may_be_chance:
        text = f"The model is not clearly better than chance: {auroc}."
        yield Concern("red", "no skill", text, advice.audit())
    else:
        text = f"The model ranks the rows the wrong way round: {auroc}."
        yield Concern("red", "reversed", text, advice.audit())


def _of_sample(rows: Judged) -> Iterator[Concern]:
    scores, classes, more = rows.scores, rows.classes, advice.score_more(rows.data)
    if scores[rows.skill] is None:
        text = "The labels of these rows hardly vary, so they cannot show whether the model works."
        yield Concern("amber", "one class", text, more)
    if not scores["intervals"][rows.error]:
        text = "The figures have no confidence intervals."
        yield Concern("amber", "no intervals", text, more, "All these rows are of one group.")
    counts: list[int] = rows.data["class_counts"][rows.split] if classes else []
    fewest = min(counts[:2]) if len(classes) == 2 else scores["rows"]
    people = scores["groups"]
    if min(fewest, people) < FEW_ROWS:
        few = f"Only {fewest} rows were scored"
        if people < fewest:
            few = f"These rows come from only {people} people or groups"
        elif len(classes) == 2:
            few = f"Only {fewest} of these rows are {classes[counts.index(fewest)]!r}"
        text = f"{few}, so the figures are uncertain. A validation usually needs {FEW_ROWS}."
        yield Concern("amber", "few rows", text, more)
    if new := sum(counts[len(classes) :]):
        text = f"{new:,} of these rows have a class that the model never predicts."
        cure = "Check its spelling, or train with rows of that class."
        yield Concern("amber", "new class", text, cure, "No training row has that class.")


def _of_answers(rows: Judged) -> Iterator[Concern]:
    """Check the predicted classes: against one fixed answer, and for a class that is missed."""
    if not rows.classes:
        return
    scores, (top, share) = rows.scores, commonest(rows.data, rows.split)
    low, high = rows.ends("accuracy")
    # A threshold gives up accuracy on purpose, and on rows of one class a fixed answer is perfect.
    if rows.threshold is None and low <= (share if share < 1 else 0.5):
        how = "less accurate" if high < share else "not clearly more accurate"
        text = f"The model is {how} than always answering {top!r}."
        cure, cause = "Use its probabilities, and not its predicted class.", ""
        if scores.get("prevalence") is not None and abs(scores["mean_error"]) > TOLERANCE:
            cure, cause = advice.adapt(rows.data), _bias(rows)
        yield Concern("red" if high < share else "amber", "accuracy", text, cure, cause)
    for metric, label in zip(("specificity", "sensitivity"), rows.classes, strict=False):
        recall = scores.get(metric)
        if recall is None or recall >= LOW_RECALL:
            continue
        found = f"only {recall:.0%}" if recall else "none"
        text = f"The model finds {found} of the rows that are {label!r}."
        cure, cause = "Choose a less extreme threshold, sensitivity or specificity.", ""
        if rows.threshold is None:
            positive = scores["prevalence"] + scores["mean_error"]
            rate = positive if metric == "sensitivity" else 1 - positive
            cause = f"It predicts the more likely class, and expects only {rate:.0%} of this one."
            cure = advice.catch_more(rows.data, label)
        yield Concern("amber", "recall", text, cure, cause)


def of_drift(rows: Judged, metrics: list[str]) -> Iterator[Concern]:
    """Describe those metrics, which have drifted, and check the goal if it is among them.

    A missed goal is red if the shortfall is both significant and large, and amber if only one.
    """
    scores, adapt = rows.scores, advice.adapt(rows.data)
    if rows.goal and rows.goal["name"] in metrics and scores[rows.goal["name"]] is not None:
        name, asked = rows.goal["name"], rows.goal["value"]
        is_significant = rows.ends(name)[1] < asked
        is_large = scores[name] < asked - TOLERANCE
        text = (
            f"A {name} of {percent(asked)} was asked for, but it is {with_interval(scores, name)}."
        )
        cure = advice.adapt(rows.data, rows.goal)
        if is_significant or is_large:
            yield Concern("red" if is_significant and is_large else "amber", "goal", text, cure)
    if "mean_error" in metrics:
        yield Concern("amber", "level", _bias(rows), f"{advice.audit()} {adapt}")
    if "calibration_slope" in metrics:
        how = "overconfident" if scores["calibration_slope"] < 1 else "too cautious"
        slope = with_interval(scores, "calibration_slope")
        text = f"The model is {how}: its calibration slope is {slope}, and should be 1."
        yield Concern("amber", "slope", text, adapt)
    if "coverage" in metrics:
        regions = f"{percent(rows.level)} prediction {'sets' if rows.classes else 'intervals'}"
        text = f"The {regions} hold the true label for only {scores['coverage']:.0%} of the rows."
        yield Concern("amber", "coverage", text, adapt)


def _bias(rows: Judged) -> str:
    bias, rate = rows.scores["mean_error"], rows.scores.get("prevalence")
    if rate is None:
        way = "high" if bias > 0 else "low"
        return f"The predictions are too {way}, by {format_metric(abs(bias), 'mae')} on average."
    style = ".1%" if rate < 0.1 else ".0%"
    expected = f"{rate + bias:{style}} of the rows to be {rows.classes[1]!r}"
    return f"The model expects {expected}, but {rate:{style}} are."


def of_subgroups(whole: Judged, by: Json, known: Iterable[str]) -> Iterator[Concern]:
    """Name the subgroups that are mostly wrong, or have drifted in a metric that is not `known`."""
    data, known = whole.data, set(known)
    for column, parts in by.items():
        if wrong := mostly_wrong(parts, whole.scores):
            text = f"Most predictions are wrong where {column!r} is {listing(wrong)}."
            cure = "Do not rely on the model for such rows, or train it with more of them."
            yield Concern("amber", "subgroups", text, cure)
        if drifted := [name for name, own in parts.items() if set(own["drift"]) - known]:
            cure, cause = advice.adapt(data), ""
            if column not in data.get("inputs", {}) and (keep := advice.keep(data, column)):
                cure = f"If it is allowed to, {keep}."
                cause = "The model does not read that column."
            text = f"The model is miscalibrated where {column!r} is {listing(drifted)}."
            yield Concern("amber", "subgroups", text, cure, cause)

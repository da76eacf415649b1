"""What speaks against a model, each with its likely cause and its cure.

Red means that something measured speaks against it. Amber means that something is doubtful or was
not measured.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from cmbrl.errors import listing
from cmbrl.report.wording import REFERENCES, format_interval, joined, spelt
from cmbrl.storage.records import Json

Colour = Literal["red", "amber", "green"]
FEW_ROWS = 100
"""Of the rarer class. Validation studies commonly ask for at least this many."""
LOW_RECALL = 0.2
ADAPT = "Give `cmbrl adapt` 50 or more labelled rows from there."
NO_SIGNAL = (
    "The columns say little about the label, or mean something else in these rows.",
    "Check the rows with `cmbrl audit`. Then add better columns, or more domains.",
)
SET_THRESHOLD = "Use its probabilities, or set a threshold with `--sensitivity` or `--threshold`."


class Concern(NamedTuple):
    colour: Colour
    text: str
    cause: str
    cure: str


def of_skill(own: Json, data: Json, split: str, has_threshold: bool) -> Iterator[Concern]:
    """Doubt whether the model is of any use, and whether the rows can show it."""
    classes: list[str] = data.get("classes", [])
    counts: list[int] = data["class_counts"][split] if classes else []
    if own.get("r2") is not None and own["r2"] <= 0:
        yield Concern(
            "red",
            "It is worse than always answering these rows' own mean.",
            "The label has another level here, or follows the columns differently.",
            f"Check the rows with `cmbrl audit`. {ADAPT}",
        )
    if own.get("auroc") is not None and (own["intervals"]["auroc"] or [0])[0] <= 0.5:
        yield Concern("red", "It is not shown to rank the rows better than chance.", *NO_SIGNAL)
    if classes and not has_threshold:  # A threshold gives up accuracy on purpose.
        yield from _of_answers(own, classes, *commonest(data, split))
    fewest = min(counts[:2]) if len(classes) == 2 else own["rows"]
    if fewest < FEW_ROWS:
        which = f"are {classes[counts.index(fewest)]!r}" if len(classes) == 2 else "were scored"
        yield Concern(
            "amber",
            f"Only {fewest} of these rows {which}, so the figures are rough.",
            f"A validation commonly takes {FEW_ROWS}.",
            "Score it on more rows with `cmbrl evaluate`, or on every domain with `cmbrl sweep`.",
        )
    if not own["intervals"]["brier" if classes else "rmse"]:
        yield Concern(
            "amber",
            "The figures have no intervals.",
            "These rows are all of one group.",
            "Score it on several groups, or check `--group`.",
        )


def commonest(data: Json, split: str) -> tuple[str, float]:
    """Give the commonest class that the model knows, and its share."""
    shares = (data.get("class_shares") or data["class_counts"])[split]
    top = max(shares[: len(data["classes"])])
    return data["classes"][shares.index(top)], top / sum(shares)


def _of_answers(own: Json, classes: list[str], top: str, share: float) -> Iterator[Concern]:
    low, high = own["intervals"]["accuracy"] or [0, 1]
    if low <= share:
        how = "right less often" if high < share else "not shown to be right more often"
        yield Concern(
            "red" if high < share else "amber",
            f"It is {how} than always answering {top!r}.",
            "That class is commoner here than the model expects, or the columns say little.",
            SET_THRESHOLD if len(classes) == 2 else "Use its probabilities, and not its answers.",
        )
    for metric, label in zip(("specificity", "sensitivity"), classes, strict=False):
        if (recall := own.get(metric)) is not None and recall < LOW_RECALL:
            found = f"only {recall:.0%}" if recall else "none"
            cause = "It answers with the more likely class, which a rare one seldom is."
            text = f"It catches {found} of the rows that are {label!r}."
            yield Concern("amber", text, cause, SET_THRESHOLD)


def of_drift(own: Json, names: list[str], classes: list[str], level: float) -> Iterator[Concern]:
    """Word the metrics that `drift` named."""
    if "mean_error" in names:
        bias, rate = own["mean_error"], own.get("prevalence")
        text = (
            f"Its predictions are too {'high' if bias > 0 else 'low'}, by "
            f"{spelt(abs(bias), 'mae')} on average."
        )
        if rate is not None:
            digits = int(rate < 0.1)
            text = (
                f"It expects {rate + bias:.{digits}%} to be {classes[1]!r}, and "
                f"{rate:.{digits}%} are."
            )
        cause = "Something that no column records differs from training, or a column is broken."
        yield Concern("amber", text, cause, f"Check the rows with `cmbrl audit`. {ADAPT}")
    if "calibration_slope" in names:
        sure = own["calibration_slope"] < 1
        yield Concern(
            "amber",
            f"Its probabilities are too {'sure' if sure else 'timid'}: the calibration slope is "
            f"{format_interval(own, 'calibration_slope')}, not 1.",
            f"The columns tell {'less' if sure else 'more'} here than they did in training.",
            ADAPT,
        )
    if "coverage" in names:
        yield Concern(
            "amber",
            f"Its {100 * level:g}% {'sets' if classes else 'intervals'} hold only "
            f"{own['coverage']:.0%} of the labels.",
            "Its errors are larger here than where they were calibrated.",
            ADAPT,
        )


def of_subgroups(by: Json, overall: list[str]) -> Iterator[Concern]:
    """Name the subgroups that are off in a way that the rows as a whole are not."""
    for column, parts in by.items():
        if off := [name for name, own in parts.items() if set(own["drift"]) - set(overall)]:
            yield Concern(
                "amber",
                f"It is miscalibrated where {column!r} is {listing(off)}.",
                "The model lacks what sets those rows apart, or saw few of them.",
                "Train with that column and `--keep`, or adapt a model to those rows alone.",
            )


def of_references(outcomes: dict[str, str]) -> Iterator[Concern]:
    """`outcomes` holds the `comparison` with each reference."""
    if "constant" not in outcomes:
        text = "It was not compared with simpler models."
        yield Concern("amber", text, "They were turned off.", "Run without `--no-references`.")
    elif outcomes["constant"] != "better":
        text = "It is not shown to do better than guessing the training average."
        yield Concern("red", text, *NO_SIGNAL)
    if worse := [REFERENCES[n] for n, o in outcomes.items() if o == "worse" and n != "constant"]:
        yield Concern(
            "amber",
            f"It did worse here than {joined(worse)}.",
            "What suited the training domains may not suit this one.",
            "Compare them on every domain with `cmbrl sweep`, and use the better.",
        )


def was_searched(metrics: Json) -> bool:
    return bool(metrics["data"].get("searched_for_shortcuts"))


def kept_names(metrics: Json, named: bool = False) -> list[str]:
    """List the suspects that were kept, or the `named` nuisances that could not be removed."""
    kept = (found for found in metrics["shortcuts"] if not found["removed"])
    return [found["name"] for found in kept if (found["kind"] == "nuisance") == named]


def of_training(metrics: Json) -> Iterator[Concern]:
    """List what was not measured, what the unseen rows lack, and what the check left open."""
    check = metrics["invariance"]
    if not metrics["test"]:
        yield Concern(
            "amber",
            "No domain was kept unseen, so nothing here tests the model in a new one.",
            "All domains went into training, as they should for the final model.",
            "Test the same settings with `--test-domain` or `cmbrl sweep`.",
        )
    for name, (empty, rows) in metrics["data"]["mostly_missing"].items():
        yield Concern(
            "amber",
            f"It relies on {name!r}, which is missing for {empty:,} of the {rows:,} unseen rows.",
            "That domain may not record it.",
            "Collect it there, or train with `--drop` for that column.",
        )
    if check["status"] == "differs":
        yield Concern(
            "amber",
            "It works differently from one training domain to another.",
            "Some domains are harder, or a shortcut remains.",
            "Look at each column's curves, and `--drop` one that you know to be no cause.",
        )
    if check["status"] == "inconclusive":
        yield Concern(
            "amber",
            "It could not be checked for shortcuts.",
            "That takes two large enough domains.",
            "Name each row's source with `--domain`, or what you fear with `--nuisance`.",
        )
    if check["status"] == "invariant" and not was_searched(metrics):
        text = "It was not searched for shortcuts."
        yield Concern("amber", text, "This method does not search.", "Use `--method cmbrl`.")
    if kept := kept_names(metrics, named=True):
        yield Concern(
            "amber",
            f"It may still lean on {listing(kept)}.",
            "That could not be learnt from the rows in which it is known.",
            "Give it for more rows. If hundreds do not show it, the inputs hardly hold it.",
        )
    if kept := kept_names(metrics):
        yield Concern(
            "amber",
            f"It uses what may be a shortcut: {listing(kept)}.",
            "Its effect differs between domains, as a real cause's also may.",
            "If you know it to be no cause, name it with `--nuisance`.",
        )
    if check["untested"] and check["status"] != "inconclusive":
        yield Concern(
            "amber",
            f"Some domains could not be checked: {listing(check['untested'])}.",
            "They have too few rows, or too little variation.",
            "Merge small domains that are alike.",
        )

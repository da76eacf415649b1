"""The page and the summary of `cmbrl evaluate`. By batch it is a monitor."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from cmbrl.errors import listing
from cmbrl.evaluation.labelled import ALL, Labelled
from cmbrl.evaluation.subgroups import RARE
from cmbrl.inputs.subgroups import EMPTY
from cmbrl.model.trained import Model
from cmbrl.report import concerns
from cmbrl.report.answer import Answer, gravest_first, key_figures
from cmbrl.report.concerns import Concern
from cmbrl.report.performance import performance_plots
from cmbrl.report.templates import render
from cmbrl.report.wording import ABOUT, advice, findings, spelt_in, watched
from cmbrl.storage.records import Json

SHOWN_LINES = 24


def batches(metrics: Json) -> dict[str, Json]:
    """Give the parts of each column of batches that have a place in time."""
    found = {
        column: {
            name: own for name, own in metrics["by"][column].items() if name not in (EMPTY, RARE)
        }
        for column in metrics["batches"]
    }
    return {column: parts for column, parts in found.items() if len(parts) > 1}


def verdict(metrics: Json) -> Answer:
    """With batches, the latest one says whether to act now."""
    own, data, level = metrics[ALL], metrics["data"], metrics["level"]
    classes, threshold, timed = data.get("classes", []), metrics["threshold"], batches(metrics)
    drifting: list[Concern] = []
    broken: list[Concern] = []
    for parts in timed.values():
        if scored := {name: part for name, part in parts.items() if part["rows"]}:
            last = scored[list(scored)[-1]]
            off = concerns.of_drift(last, last["drift"], classes, level)
            drifting += _dated(off, scored, "drift")
        broken += _dated(_of_findings(parts[list(parts)[-1]]), parts, "findings")
    drifting = drifting or list(concerns.of_drift(own, own["drift"], classes, level))
    broken = broken or list(_of_findings(own))
    others = {column: parts for column, parts in metrics["by"].items() if column not in timed}
    colour, found = gravest_first(
        [
            *broken,
            *drifting,
            *concerns.of_skill(own, data, ALL, threshold is not None),
            *concerns.of_subgroups(others, own["drift"]),
            *_of_other_parts(metrics["by"], timed),
        ]
    )
    headline = {
        "red": "Do not rely on this model for these rows.",
        "amber": "Use this model only with care.",
        "green": "The model holds up on these rows.",
    }[colour]
    if drifting:
        headline = "Check the inputs, and adapt." if broken else "It is time to adapt this model."
    elif broken:
        headline = "Check the inputs."
    unscored = data["rows"] - own["rows"]
    subject = f"It was scored on {own['rows']:,} rows{', by their weights' * data['weighted']}."
    subject += f" {unscored:,} more have no label or cannot be scored." * bool(unscored)
    return Answer(colour, headline, subject, key_figures(own, data, ALL, threshold, level), found)


def _dated(found: Iterable[Concern], parts: Json, key: str) -> Iterator[Concern]:
    """Name the last batch in its concerns, and say since when each batch has had some."""
    run = list(takewhile(lambda name: parts[name][key], reversed(parts)))
    for number, concern in enumerate(found):
        since = f" Each batch since {run[-1]!r} was off." * (len(run) > 1 and not number)
        yield concern._replace(text=f"In {run[0]!r}: {concern.text}{since}")


def _of_findings(part: Json) -> Iterator[Concern]:
    if part["findings"]:
        yield Concern(
            "red",
            f"The inputs differ from training: {findings(part)}.",
            "A unit, a code or the way of recording has changed, or the rows really have.",
            "See `cmbrl audit`, and mend the column. If the change is real, adapt with labels.",
        )


def _of_other_parts(by: Json, timed: Json) -> Iterator[Concern]:
    """Name the subgroups with severe findings, and the batches that were off and recovered."""
    for column, parts in by.items():
        last = list(timed.get(column, [None]))[-1]
        flags = ("drift", "findings") if column in timed else ("findings",)
        off = [name for name, own in parts.items() if any(own[flag] for flag in flags)]
        if off and last not in off:
            yield Concern(
                "amber",
                f"Some rows are off where {column!r} is {listing(off)}.",
                "Something differed there alone.",
                "The table below says what. Run `cmbrl audit` on those rows.",
            )


def summary_lines(metrics: Json) -> list[str]:
    lines = verdict(metrics).lines()
    for column, parts in metrics["by"].items():
        shown = list(parts.items())[-SHOWN_LINES:]
        last = f", the last {len(shown)} of {len(parts):,}" * (len(parts) > len(shown))
        lines.append(f"\nBy {column!r}{last}:")
        for name, own in shown:
            figures = [f"{ABOUT[m].title} {spelt_in(own, m)}" for m in watched(own)]
            figures = [f"{own['rows']:,} scored rows", *figures]
            lines.append(f"  {name}: {', '.join(figures)}. {advice(own)}".rstrip())
    return [*lines, ""]


def render_evaluation(model: Model, labelled: Labelled, metrics: Json, source: str) -> str:
    return render(
        "evaluation.html",
        source=source,
        model=model,
        metrics=metrics,
        answer=verdict(metrics),
        batches=batches(metrics),
        level=metrics["level"],
        plots=performance_plots(labelled.output, labelled.scorer, model),
    )

"""The verdict, the summary and the page of `cmbrl evaluate`, which by batch is a monitor."""

from collections.abc import Iterator
from textwrap import indent

from tabulate import tabulate

from cmbrl.errors import listing
from cmbrl.evaluation.labelled import ALL
from cmbrl.evaluation.monitor import PRESENT, alarms_of, dated
from cmbrl.model.trained import Model
from cmbrl.report import verdicts, wording
from cmbrl.report.advice import Advice
from cmbrl.report.figures import Picture
from cmbrl.report.templates import render
from cmbrl.report.verdicts import Concern, Judged, Verdict
from cmbrl.report.wording import METRIC_INFO, format_findings
from cmbrl.storage.records import Json

HEADLINES = {
    "red": "Do not rely on this model for {}.",
    "amber": verdicts.WITH_CARE,
    "green": "The model holds up on {}.",
}
PAST_ALARMS = 3


def summary_lines(metrics: Json) -> list[str]:
    """Give the verdict, and a table of the parts of each column."""
    lines = monitor_verdict(metrics).lines()
    for column, parts in metrics["by"].items():
        names, timed, table = wording.shown_metrics(parts), column in metrics["batches"], []
        for name, own in wording.shown_parts(parts, timed).items():
            figures = [wording.format_score(own, metric)[0] for metric in names]
            table.append([name, f"{own['rows']:,}", *figures, wording.problems_of(own)])
        titles = ["", "Scored rows", *(METRIC_INFO[metric].title for metric in names), ""]
        align = ["left", *["right"] * (len(names) + 1), "left"]
        text = tabulate(table, titles, "plain", disable_numparse=True, colalign=align)
        lines += ["", f"By {column!r}, {wording.order_of(parts, timed)}:", indent(text, "  ")]
    return [*lines, ""]


def render_evaluation(model: Model, metrics: Json, plots: list[Picture], source: str) -> str:
    found = {"metrics": metrics, "verdict": monitor_verdict(metrics), "batches": _batches(metrics)}
    return render("evaluation.html", source=source, model=model, plots=plots, **found)


def monitor_verdict(metrics: Json) -> Verdict:
    """Judge the latest batches, or all rows. An alarm that is over is only mentioned."""
    rows = Judged(metrics, PRESENT if PRESENT in metrics else ALL)
    scores, active, past = rows.scores, set(), []
    broken: list[Concern] = []
    drifting: list[Concern] = []
    for batches in _batches(metrics).values():
        for alarm in alarms_of(batches):
            first, last, found = alarm.batches[0], alarm.batches[-1], [vars(alarm)]
            if alarm.is_over:
                what = format_findings(found) if alarm.column else METRIC_INFO[alarm.problem].title
                when = f"in {first!r}" if first == last else f"from {first!r} to {last!r}"
                past.append(f"{what} {when}")
            elif (alarm.problem, alarm.column) not in active:
                active.add((alarm.problem, alarm.column))
                if alarm.column:
                    broken.append(_during(_of_findings(found, rows.advice), first, last))
                else:
                    batch = Judged(metrics, ALL, batches[last])
                    drifting += (_during(c, first, last) for c in batch.of_drift([alarm.problem]))
    # A change that is too slight to show in one batch may show in all the latest ones together.
    if slight := [f for f in scores["findings"] or [] if (f["problem"], f["column"]) not in active]:
        broken.append(_of_findings(slight, rows.advice))
    skill = []
    if not broken and not scores["rows"]:
        text = f"No batch since {scores['since']!r} has enough labels to be scored."
        skill = [Concern("amber", "untested", text, "Score it again when their labels are known.")]
    elif not broken:  # Scores on broken inputs say nothing about the model.
        drifting += rows.of_drift([name for name in rows.to_check if (name, None) not in active])
        skill = rows.of_skill()
    of_scores = verdicts.without_consequences(drifting + skill)
    concerns = verdicts.gravest_first([*broken, *of_scores, *_of_subgroups(metrics)])
    judged = "the latest batches" if rows.split == PRESENT else "these rows"
    headline = HEADLINES[verdicts.colour_of(concerns)].format(judged)
    if broken:
        headline = "Check the inputs."
        if scores["drift"]:
            headline += " If they are right, adapt the model."
    elif drifting and all(own.kind not in ("reversed", "no skill") for own in concerns):
        headline = "It is time to adapt this model."
    remarks = [f"This problem has ended: {text}." for text in past[-PAST_ALARMS:]]
    return Verdict(headline, _subject(metrics), rows if scores["rows"] else None, remarks, concerns)


def _batches(metrics: Json) -> dict[str, Json]:
    return {column: dated(metrics["by"][column]) for column in metrics["batches"]}


def _subject(metrics: Json) -> str:
    scored, kind = metrics[ALL]["rows"], "weighted rows" if metrics["data"]["weighted"] else "rows"
    subject = f"It was scored on {scored:,} {kind}."
    if unscored := metrics["data"]["rows"] - scored:
        subject += f" {unscored:,} more have no label or cannot be scored."
    if PRESENT in metrics and metrics[PRESENT]["rows"]:
        latest = f"{metrics[PRESENT]['rows']:,} rows since {metrics[PRESENT]['since']!r}"
        subject += f" This verdict and its figures are about the {latest}."
    return subject


def _during(concern: Concern, first: str, last: str) -> Concern:
    """Date a concern by the last batch that showed it, and say when it began."""
    since = "" if first == last else f" That began in {first!r}."
    return concern._replace(text=concern.text + since).at(f"In {last!r}")


def _of_findings(findings: list[Json], advice: Advice) -> Concern:
    text = f"The inputs differ from training: {format_findings(findings)}."
    adapt = advice.adapt().removeprefix("Adapt")
    cure = f"{advice.audit} If they are wrong, correct them. If they are right, adapt{adapt}"
    cause = "Either a unit, a code or the way of recording has changed, or the population has."
    return Concern("red", "inputs", text, cure, cause)


def _of_subgroups(metrics: Json) -> Iterator[Concern]:
    """Name the subgroups, and the rows without a date, that have a problem of their own."""
    whole, batches, by = Judged(metrics, ALL), _batches(metrics), {}
    judged = [whole.scores, *(own for parts in batches.values() for own in parts.values())]
    known = [finding for own in judged for finding in own["findings"] or []]
    for column, parts in metrics["by"].items():
        by[column] = rest = {n: own for n, own in parts.items() if n not in batches.get(column, {})}
        if names := [n for n in rest if any(f not in known for f in rest[n]["findings"] or [])]:
            text = f"The inputs differ from training where {column!r} is {listing(names)}."
            yield Concern("amber", "inputs", text, whole.advice.audit)
    drifted = [*whole.to_check, *(name for own in judged for name in own["drift"])]
    yield from whole.of_subgroups(by, drifted)

"""The verdict, the summary and the page of `cmbrl evaluate`, which by batch is a monitor."""

from collections.abc import Iterator

from cmbrl.errors import listing
from cmbrl.evaluation.labelled import ALL
from cmbrl.evaluation.monitor import PRESENT, Alarm, alarms_of, dated
from cmbrl.model.trained import Model
from cmbrl.report import advice, concerns
from cmbrl.report.figures import Picture
from cmbrl.report.subgroups import format_findings, table_lines
from cmbrl.report.templates import render
from cmbrl.report.verdicts import (
    WITH_CARE,
    Concern,
    Judged,
    Verdict,
    colour_of,
    gravest_first,
    without_consequences,
)
from cmbrl.report.wording import METRIC_INFO
from cmbrl.storage.records import Json

HEADLINES = {
    "red": "Do not rely on this model for {}.",
    "amber": WITH_CARE,
    "green": "The model holds up on {}.",
}
PAST_ALARMS = 3


def summary_lines(metrics: Json) -> list[str]:
    lines = monitor_verdict(metrics).lines()
    for column, parts in metrics["by"].items():
        lines += ["", *table_lines(column, parts, column in metrics["batches"])]
    return [*lines, ""]


def render_evaluation(model: Model, metrics: Json, plots: list[Picture], source: str) -> str:
    return render(
        "evaluation.html",
        source=source,
        model=model,
        metrics=metrics,
        verdict=monitor_verdict(metrics),
        batches=_batches(metrics),
        plots=plots,
    )


def monitor_verdict(metrics: Json) -> Verdict:
    """Judge the latest batches, or all rows. An alarm that is over is only mentioned."""
    rows = Judged(metrics, PRESENT if PRESENT in metrics else ALL)
    active: dict[tuple[str, str | None], list[Concern]] = {}
    past = []
    for batches in _batches(metrics).values():
        for alarm in alarms_of(batches):
            if alarm.is_over:
                past.append(alarm)
            else:
                last = Judged(metrics, ALL, batches[alarm.batches[-1]])
                active.setdefault((alarm.problem, alarm.column), _of_alarm(alarm, last))
    broken = [own for (_, column), found in active.items() if column for own in found]
    drifting = [own for (_, column), found in active.items() if not column for own in found]
    # A change that is too slight to show in one batch may show in all the latest ones together.
    findings = rows.scores["findings"] or []
    if slight := [own for own in findings if (own["problem"], own["column"]) not in active]:
        broken.append(_of_findings(slight, rows.data))
    skill: list[Concern] = []
    if not broken and not rows.scores["rows"]:
        text = f"No batch since {rows.scores['since']!r} has enough labels to be scored."
        skill = [Concern("amber", "untested", text, "Score it again when their labels are known.")]
    elif not broken:  # Scores on broken inputs say nothing about the model.
        drifting += concerns.of_drift(rows, [m for m in rows.to_check if (m, None) not in active])
        skill = concerns.of_skill(rows)
    found = gravest_first(
        [*broken, *without_consequences([*drifting, *skill]), *_of_subgroups(metrics)]
    )
    judged = "the latest batches" if rows.split == PRESENT else "these rows"
    headline = HEADLINES[colour_of(found)].format(judged)
    if broken:
        headline = "Check the inputs."
        if rows.scores["drift"]:
            headline += " If they are right, adapt the model."
    elif drifting and all(own.kind not in ("reversed", "no skill") for own in found):
        headline = "It is time to adapt this model."
    scored = rows if rows.scores["rows"] else None
    return Verdict(headline, _subject(metrics), scored, _of_past(past), found)


def _batches(metrics: Json) -> dict[str, Json]:
    return {column: dated(metrics["by"][column]) for column in metrics["batches"]}


def _subject(metrics: Json) -> str:
    scored = metrics[ALL]["rows"]
    subject = (
        f"It was scored on {scored:,} {'weighted ' if metrics['data']['weighted'] else ''}rows."
    )
    if unscored := metrics["data"]["rows"] - scored:
        subject += f" {unscored:,} more have no label or cannot be scored."
    if PRESENT in metrics and metrics[PRESENT]["rows"]:
        latest = f"{metrics[PRESENT]['rows']:,} rows since {metrics[PRESENT]['since']!r}"
        subject += f" This verdict and its figures are about the {latest}."
    return subject


def _of_alarm(alarm: Alarm, last_batch: Judged) -> list[Concern]:
    """Describe an alarm by the last batch that showed it, and say when it began."""
    if alarm.column:
        found = [_of_findings([vars(alarm)], last_batch.data)]
    else:
        found = list(concerns.of_drift(last_batch, [alarm.problem]))
    first, last = alarm.batches[0], alarm.batches[-1]
    since = "" if first == last else f" That began in {first!r}."
    return [own._replace(text=own.text + since).at(f"In {last!r}") for own in found]


def _of_past(alarms: list[Alarm]) -> list[str]:
    """Mention the latest of the alarms that are over."""
    texts = []
    for alarm in alarms[-PAST_ALARMS:]:
        what = format_findings([vars(alarm)]) if alarm.column else METRIC_INFO[alarm.problem].title
        first, last = alarm.batches[0], alarm.batches[-1]
        when = f"in {first!r}" if first == last else f"from {first!r} to {last!r}"
        texts.append(f"{what} {when}")
    if len(alarms) > PAST_ALARMS:
        texts.append(f"and {len(alarms) - PAST_ALARMS:,} more")
    return [f"Earlier problems that have ended: {'; '.join(texts)}."] if texts else []


def _of_findings(findings: list[Json], data: Json) -> Concern:
    text = f"The inputs differ from training: {format_findings(findings)}."
    adapt = advice.adapt(data).removeprefix("Adapt")
    cure = f"{advice.audit()} If they are wrong, correct them. If they are right, adapt{adapt}"
    cause = "Either a unit, a code or the way of recording has changed, or the population has."
    return Concern("red", "inputs", text, cure, cause)


def _of_subgroups(metrics: Json) -> Iterator[Concern]:
    """Name the subgroups, and the rows without a date, that have a problem of their own."""
    whole, batches = Judged(metrics, ALL), _batches(metrics)
    by = {
        column: {name: own for name, own in parts.items() if name not in batches.get(column, {})}
        for column, parts in metrics["by"].items()
    }
    judged = [whole.scores, *(own for parts in batches.values() for own in parts.values())]
    known = [finding for own in judged for finding in own["findings"] or []]
    for column, parts in by.items():
        names = [
            n for n, own in parts.items() if any(f not in known for f in own["findings"] or [])
        ]
        if names:
            text = f"The inputs differ from training where {column!r} is {listing(names)}."
            yield Concern("amber", "inputs", text, advice.audit())
    drifted = [*whole.to_check, *(name for own in judged for name in own["drift"])]
    yield from concerns.of_subgroups(whole, by, drifted)

"""The page and the summary of `cmbrl evaluate`. By batch it is a monitor."""

from collections.abc import Iterator

from cmbrl.errors import listing
from cmbrl.evaluation.labelled import ALL
from cmbrl.evaluation.monitor import PRESENT, Alarm, alarms_of, dated
from cmbrl.model.trained import Model
from cmbrl.report import advice, concerns
from cmbrl.report.answer import Answer, gravest_first, key_figures
from cmbrl.report.concerns import Concern
from cmbrl.report.pictures import Picture
from cmbrl.report.subgroups import mostly_wrong, spelt_findings, table_lines
from cmbrl.report.templates import render
from cmbrl.report.wording import ABOUT
from cmbrl.storage.records import Json

HEADLINES = {
    "red": "Do not rely on this model for {}.",
    "amber": "Use this model only with care.",
    "green": "The model holds up on {}.",
}
SHOWN_PAST = 3


def batches(metrics: Json) -> dict[str, Json]:
    """Give the parts of each column of batches that have a place in time."""
    return {column: dated(metrics["by"][column]) for column in metrics["batches"]}


def verdict(metrics: Json) -> Answer:
    """With batches it is about the present: an alarm that is over is only mentioned."""
    split = PRESENT if PRESENT in metrics else ALL
    own, data, level = metrics[split], metrics["data"], metrics["level"]
    alarms = [(alarm, parts) for parts in batches(metrics).values() for alarm in alarms_of(parts)]
    standing: dict[tuple[str, str | None], tuple[Alarm, Json]] = {}
    for alarm, parts in alarms:
        if not alarm.is_over:
            standing.setdefault((alarm.problem, alarm.column), (alarm, parts[alarm.batches[-1]]))
    broken = [
        _dated(_of_findings([vars(alarm)], data), alarm)
        for alarm, _ in standing.values()
        if alarm.column
    ]
    drifting = [
        _dated(concern, alarm)
        for alarm, last in standing.values()
        if not alarm.column
        for concern in _of_drift(last, [alarm.problem], metrics)
    ]
    # What is too slight to show in one batch may show in all the present ones.
    if slight := [f for f in own["findings"] or [] if (f["problem"], f["column"]) not in standing]:
        broken.append(_of_findings(slight, data))
    skill: list[Concern] = []
    if not broken:  # Scores on broken inputs say nothing about the model.
        names = [*own["drift"], *_goals(metrics)]
        drifting += _of_drift(
            own, [name for name in names if (name, None) not in standing], metrics
        )
        skill += _of_skill(own, split, metrics)
    colour, found = gravest_first(
        [*broken, *concerns.without_consequences([*drifting, *skill]), *_of_undated_parts(metrics)]
    )
    headline = HEADLINES[colour].format("the latest batches" if split == PRESENT else "these rows")
    if broken:
        headline = "Check the inputs." + " If they are right, adapt." * bool(own["drift"])
    elif drifting and all(c.kind not in ("reversed", "no skill") for c in found):
        headline = "It is time to adapt this model."
    remarks = _past([alarm for alarm, _ in alarms if alarm.is_over])
    figures = key_figures(own, data, split, metrics["threshold"], level) if own["rows"] else []
    return Answer(colour, headline, _subject(own, metrics), figures, found, remarks=remarks)


def _subject(own: Json, metrics: Json) -> str:
    data, scored = metrics["data"], metrics[ALL]["rows"]
    subject = f"It was scored on {scored:,} rows{', by their weights' * data['weighted']}."
    if unscored := data["rows"] - scored:
        subject += f" {unscored:,} more have no label or cannot be scored."
    if "since" in own and own["rows"]:
        subject += f" These figures are of the {own['rows']:,} since {own['since']!r}."
        subject += " Those below are of all."
    return subject


def _past(alarms: list[Alarm]) -> list[str]:
    """Mention the latest of the alarms that are over."""
    texts = []
    for alarm in alarms[-SHOWN_PAST:]:
        what = spelt_findings([vars(alarm)]) if alarm.column else ABOUT[alarm.problem].title.lower()
        first, last = alarm.batches[0], alarm.batches[-1]
        when = f"in {first!r}" if first == last else f"from {first!r} to {last!r}"
        texts.append(f"{what} ({when})")
    if len(alarms) > SHOWN_PAST:
        texts.append(f"and {len(alarms) - SHOWN_PAST:,} more")
    return [f"No longer off: {'; '.join(texts)}."] if texts else []


def _dated(concern: Concern, alarm: Alarm) -> Concern:
    first, last = alarm.batches[0], alarm.batches[-1]
    since = f" That began in {first!r}." * (first != last)
    return concern._replace(text=f"In {last!r}: {concern.text}{since}")


def _goals(metrics: Json) -> list[str]:
    return [metrics["goal"]["name"]] if metrics["goal"] else []


def _of_drift(own: Json, names: list[str], metrics: Json) -> Iterator[Concern]:
    """Word those of the watched metrics, and the goal if it is among them and was missed."""
    data, goal = metrics["data"], metrics["goal"]
    yield from concerns.of_drift(own, names, data.get("classes", []), metrics["level"], data)
    yield from concerns.of_goal(own, goal if goal and goal["name"] in names else None, data)


def _of_skill(own: Json, split: str, metrics: Json) -> Iterator[Concern]:
    if own["rows"]:
        yield from concerns.of_skill(own, metrics["data"], split, metrics["threshold"] is not None)
    else:
        text = f"No batch since {own['since']!r} has enough labels to be scored."
        yield Concern("amber", text, "", "Score it again when their labels are in.")


def _of_findings(findings: list[Json], data: Json) -> Concern:
    return Concern(
        "red",
        f"The inputs differ from training: {spelt_findings(findings)}.",
        "A unit, a code or the way of recording has changed, or the rows really have.",
        f"{advice.audit()} Mend the column. Or is the change real? {advice.adapt(data)}",
    )


def _of_undated_parts(metrics: Json) -> Iterator[Concern]:
    """Name the subgroups, and the rows of no batch, that are off in a way of their own."""
    whole, timed = metrics[ALL], batches(metrics)
    by = {
        column: {name: own for name, own in parts.items() if name not in timed.get(column, {})}
        for column, parts in metrics["by"].items()
    }
    judged = [whole, *(own for parts in timed.values() for own in parts.values())]
    known = {(f["problem"], f["column"]) for own in judged for f in own["findings"] or []}
    drifts = [*_goals(metrics), *(name for own in judged for name in own["drift"])]
    for column, parts in by.items():
        if wrong := mostly_wrong(parts, whole):
            yield Concern(
                "amber",
                f"Most of its answers are wrong where {column!r} is {listing(wrong)}.",
                "",
                "Do not rely on it for such rows, or train it with more of them.",
            )
        faulty = [
            name
            for name, own in parts.items()
            if {(found["problem"], found["column"]) for found in own["findings"] or []} - known
        ]
        if faulty:
            text = f"The inputs differ from training where {column!r} is {listing(faulty)}."
            yield Concern("amber", text, "", advice.audit())
    yield from concerns.of_subgroups(by, drifts, metrics["data"])


def summary_lines(metrics: Json) -> list[str]:
    lines = verdict(metrics).lines()
    for column, parts in metrics["by"].items():
        lines += ["", *table_lines(column, parts, column in metrics["batches"])]
    return [*lines, ""]


def render_evaluation(model: Model, metrics: Json, plots: list[Picture], source: str) -> str:
    return render(
        "evaluation.html",
        source=source,
        model=model,
        metrics=metrics,
        answer=verdict(metrics),
        batches=batches(metrics),
        level=metrics["level"],
        plots=plots,
    )

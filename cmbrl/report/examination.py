"""The page and the printed summary of an examination."""

from typing import NamedTuple

from cmbrl.evaluation.outside import Examined, with_baseline_shares
from cmbrl.report.examples import ConceptExamples
from cmbrl.report.run_verdict import FIRST_CONCEPTS
from cmbrl.report.templates import render
from cmbrl.report.wording import (
    METRIC_INFO,
    comparison,
    concepts_with_shares,
    format_ends,
    format_metric,
    format_p,
    format_score,
    format_share,
    joined,
    with_interval,
)
from cmbrl.storage.records import Json

SHOWN_GROUPS, NAMED_GROUPS = 10, 3


class Summary(NamedTuple):
    colour: str
    headline: str
    lines: list[str]


def render_examination(examined: Examined, metrics: Json) -> str:
    """Write the page of these metrics, which may be the shareable part of the examination's."""
    concepts, groups = examined.concepts, metrics["groups"]
    # A group that is worse than expected is shown, even where others score lower.
    shown = sorted(groups, key=lambda own: not own["worse"])[:SHOWN_GROUPS]
    return render(
        "examination.html",
        metrics=metrics,
        summary=summary_of(metrics),
        examples=ConceptExamples(concepts.prepared, concepts.measured),
        metric=_metric(metrics),
        shown=[own for own in groups if own in shown],
        changes=_changes(metrics),
        title_of=title_of,
        as_scores=_as_scores,
    )


def summary_lines(metrics: Json) -> list[str]:
    summary = summary_of(metrics)
    return [summary.headline, *summary.lines]


def summary_of(metrics: Json) -> Summary:
    """Red if a group is worse than expected, and else amber: a person must judge the concepts."""
    metric, first = _metric(metrics), metrics["reliance"][:FIRST_CONCEPTS]
    worse, lines = [own for own in metrics["groups"] if own["worse"]], []
    headline = "No named concept explains the model's predictions."
    if first:
        headline = f"The model relies most on {concepts_with_shares(first)}."
        lines.append("Is each a real sign of the label, or does it only go with it in this data?")
    if not metrics["scores"]:
        return Summary("amber", headline, [*lines, *_compared(metrics), "There are no labels."])

    title, score = METRIC_INFO[metric].title.lower(), with_interval(metrics["scores"], metric)
    lines.append(f"On {metrics['rows']:,} rows, its {title} is {score}.")
    if worse:
        named = [
            f"{title_of(own)} ({format_metric(own['score'], metric)}, where "
            f"{format_metric(own['expected'], metric)} was expected)"
            for own in worse[:NAMED_GROUPS]
        ]
        more = len(worse) - NAMED_GROUPS
        named += [f"{more} more"] * (more > 0)
        lines.append(f"It does worse than it should for {joined(named)}.")
    elif metrics["groups"]:
        worst = metrics["groups"][0]
        lines.append(
            f"No group of the {len(metrics['groups']):,} does worse than expected. The hardest is "
            f"{title_of(worst)}, with {format_metric(worst['score'], metric)}."
        )
    if check := metrics["invariance"]:
        how = "differently" if check["differs"] else "alike, as far as a test can see,"
        p_value = format_p(check["p_value"])
        lines.append(f"The label follows its predictions {how} in the domains ({p_value}).")
    return Summary("red" if worse else "amber", headline, [*lines, *_compared(metrics)])


def title_of(group: Json) -> str:
    rows = "rows" if group["label"] is None else f"{group['label']!r} rows"
    if group["kind"] in ("phrase", "property"):
        return f"{rows} with {group['value']} of {group['concept']!r}"
    if group["kind"] == "word":
        return f"{rows} {'with' if group['value'] == 'used' else 'without'} {group['concept']!r}"
    return f"{rows} whose {group['concept']} is {group['value']!r}"


def _metric(metrics: Json) -> str:
    return "accuracy" if metrics["classes"] else "mae"


def _compared(metrics: Json) -> list[str]:
    """Compare with the baseline: in all rows, in its worst group, and in what they rely on."""
    metric, lines = _metric(metrics), []
    if difference := metrics.get("difference"):
        value, interval = format_score(difference, metric, signed=True)
        unit, title = " points" * (metric == "accuracy"), METRIC_INFO[metric].title.lower()
        verdict = comparison(difference, metric).replace("unclear", "within chance")
        lines.append(
            f"Against the baseline, its {title} changes by {value}{unit} (95% interval "
            f"{interval}), which is {verdict}."
        )
    if difference and metrics["groups"]:
        given = [own for own in metrics["groups"] if own["kind"] == "attribute"]
        worst = (min if metrics["classes"] else max)(
            given or metrics["groups"], key=lambda own: own["baseline"]
        )
        before, after = (format_metric(worst[key], metric) for key in ("baseline", "score"))
        ends = _as_scores(worst, metric, "difference")["intervals"][metric]
        lines.append(
            f"The baseline's worst group, {title_of(worst)}, goes from {before} to {after}"
            + (f" (a change of {format_ends(ends, metric, signed=True)})." if ends else ".")
        )
    if changes := _changes(metrics):
        name, before_share, after_share = min(changes, key=lambda own: own[2] - own[1])
        if after_share < before_share:
            shares = f"{format_share(before_share)} to {format_share(after_share)}"
            lines.append(f"The reliance on {name!r} falls most, from {shares}.")
    return lines


def _changes(metrics: Json) -> list[tuple[str, float, float]]:
    """List each concept of either model with the baseline's share and the model's."""
    if "baseline" not in metrics:
        return []
    changes = [(own["name"], share, own["share"]) for own, share in with_baseline_shares(metrics)]
    return sorted(changes, key=lambda own: -max(own[1:]))


def _as_scores(group: Json, metric: str, key: str = "score") -> Json:
    """Give a group's score or difference in the form that the pages' macros take."""
    prefix = "" if key == "score" else f"{key}_"
    ends = [group[f"{prefix}low"], group[f"{prefix}high"]]
    return {metric: group[key], "intervals": {metric: None if None in ends else ends}}

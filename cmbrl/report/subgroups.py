"""List the scores of subgroups or batches, for a page or a terminal."""

from cmbrl.report.wording import METRIC_INFO, format_score, joined
from cmbrl.storage.records import Json

SHOWN_PARTS = 50


def shown_metrics(parts: Json) -> list[str]:
    """Choose the metrics to compare the parts by: the usual ones, and any that has drifted."""
    names = ["accuracy", "auroc", "brier", "mae", "mean_error", "coverage"]
    if all(own.get("auroc") is None and "mae" not in own for own in parts.values()):
        names = ["accuracy", "brier"]  # Each part has one class, which the rest would only reflect.
    names += [name for own in parts.values() for name in own["drift"]]
    return [n for n in dict.fromkeys(names) if any(p.get(n) is not None for p in parts.values())]


def shown_parts(parts: Json, timed: bool) -> Json:
    """Choose the parts to show: the latest batches in order, or subgroups with the worst first."""
    if timed:
        return dict(list(parts.items())[-SHOWN_PARTS:])

    def merit(name: str) -> tuple[float, ...]:
        own = parts[name]
        return not own["rows"], own.get("accuracy", 0), -own.get("brier", own.get("mae", 0))

    return {name: parts[name] for name in sorted(parts, key=merit)[:SHOWN_PARTS]}


def order_of(parts: Json, timed: bool) -> str:
    if len(parts) > SHOWN_PARTS:
        which = "last" if timed else "worst"
        return f"the {which} {SHOWN_PARTS} of {len(parts):,} (metrics.json has all)"
    return "in time order" if timed else "worst first"


def mostly_wrong(parts: Json, whole: Json) -> list[str]:
    """Name the subgroups whose accuracy is significantly under 50%, unless the whole's is too."""
    return [
        name
        for name, own in shown_parts(parts, timed=False).items()
        if (own["intervals"].get("accuracy") or [0, 1])[1] < 0.5 <= whole["accuracy"]
    ]


def format_findings(findings: list[Json]) -> str:
    return joined([f"{finding['column']!r} ({finding['problem']})" for finding in findings])


def problems_of(scores: Json) -> str:
    """Say what is wrong in a subgroup or a batch, if anything."""
    sentences = []
    if scores.get("findings"):
        sentences.append(f"Unlike training: {format_findings(scores['findings'])}.")
    if scores["drift"]:
        sentences.append(
            f"Off target: {joined([METRIC_INFO[m].title.lower() for m in scores['drift']])}."
        )
    return " ".join(sentences)


def table_lines(column: str, parts: Json, timed: bool) -> list[str]:
    """Lay out a column's parts as a table, with a line for each."""
    metrics = shown_metrics(parts)
    table = [["", "Scored rows", *(METRIC_INFO[metric].title for metric in metrics), ""]]
    for name, own in shown_parts(parts, timed).items():
        figures = [format_score(own, metric)[0] for metric in metrics]
        table.append([name, f"{own['rows']:,}", *figures, problems_of(own)])
    first, *widths = (max(map(len, texts)) for texts in zip(*table, strict=True))
    lines = [
        "  ".join(["", name.ljust(first), *map(str.rjust, figures, widths), problems]).rstrip()
        for name, *figures, problems in table
    ]
    return [f"By {column!r}, {order_of(parts, timed)}:", *lines]

"""List the scores of subgroups or batches, for a page or a terminal."""

from cmbrl.report.wording import ABOUT, joined, spelt_in
from cmbrl.storage.records import Json

SHOWN_PARTS = 50
_METRICS = ("accuracy", "auroc", "brier", "mae", "mean_error", "coverage")


def watched(parts: Json) -> list[str]:
    """Choose the metrics to compare the parts by: those that some part has, and any that is off."""
    off = [name for own in parts.values() for name in own["drift"]]
    # Where no part has two classes, bias and coverage only show which class a part has.
    is_mixed = any(own.get("auroc") is not None or "mae" in own for own in parts.values())
    names = dict.fromkeys([*(_METRICS if is_mixed else ("accuracy", "brier")), *off])
    return [name for name in names if any(own.get(name) is not None for own in parts.values())]


def listed(parts: Json, timed: bool) -> Json:
    """Choose the parts to show: the latest batches in order, or subgroups with the worst first."""
    if timed:
        return dict(list(parts.items())[-SHOWN_PARTS:])

    def merit(name: str) -> tuple[float, ...]:
        own = parts[name]
        return not own["rows"], own.get("accuracy", 0), -own.get("brier", own.get("mae", 0))

    return {name: parts[name] for name in sorted(parts, key=merit)[:SHOWN_PARTS]}


def how_listed(parts: Json, timed: bool) -> str:
    if len(parts) > SHOWN_PARTS:
        which = "last" if timed else "worst"
        return f"the {which} {SHOWN_PARTS} of {len(parts):,} (metrics.json has all)"
    return "in time order" if timed else "worst first"


def mostly_wrong(parts: Json, whole: Json) -> list[str]:
    """Name the subgroups in which most answers are clearly wrong, while most of all are right."""
    return [
        name
        for name, own in listed(parts, timed=False).items()
        if (own["intervals"].get("accuracy") or [0, 1])[1] < 0.5 <= whole["accuracy"]
    ]


def spelt_findings(findings: list[Json]) -> str:
    return "; ".join(f"{found['column']!r}, {found['problem']}" for found in findings)


def remark(scores: Json) -> str:
    """Say what is off in a subgroup or a batch, if anything."""
    found = spelt_findings(scores.get("findings") or [])
    off = joined([ABOUT[name].title.lower() for name in scores["drift"]])
    return " ".join([f"Inputs: {found}."] * bool(found) + [f"Off: {off}."] * bool(off))


def table_lines(column: str, parts: Json, timed: bool) -> list[str]:
    """Spell a column's parts as a table, with a line for each."""
    shown, metrics = listed(parts, timed), watched(parts)
    table = [["", "Scored rows", *(ABOUT[metric].title for metric in metrics)]]
    table += [
        [name, f"{own['rows']:,}", *(spelt_in(own, metric) for metric in metrics)]
        for name, own in shown.items()
    ]
    first, *widths = (max(map(len, cells)) for cells in zip(*table, strict=True))
    remarks = ["", *map(remark, shown.values())]
    lines = [
        "  ".join(["", name.ljust(first), *map(str.rjust, figures, widths), text]).rstrip()
        for (name, *figures), text in zip(table, remarks, strict=True)
    ]
    return [f"By {column!r}, {how_listed(parts, timed)}:", *lines]

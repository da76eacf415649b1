"""Follow each alarm of the monitor through the batches: when it began, and whether it is over."""

from dataclasses import dataclass, replace

from cmbrl.storage.records import Json

CLEAR_ROWS = 100
"""So many later rows without an alarm end it, or as many as its last batch had."""


@dataclass(frozen=True)
class Alarm:
    problem: str
    """A problem of the audit, or a metric that has drifted."""
    column: str | None
    """The input that has the problem. None for a metric."""
    batches: list[str]
    """Those that showed it, with no clear spell between them."""
    over: bool = False


def alarms_of(batches: Json) -> list[Alarm]:
    """List the alarms of batches that are in time order, the earliest first.

    A drift that was only seen beside a broken column follows from it, and is no alarm.
    """
    found: list[Alarm] = []
    standing: dict[tuple[str, str | None], tuple[int, int]] = {}  # Its place, and rows to clear it.
    for name, own in batches.items():
        seen = [(fault["problem"], fault["column"]) for fault in own["findings"] or []]
        seen += [(metric, None) for metric in own["drift"]]
        for key in dict.fromkeys([*seen, *standing]):
            rows = own["rows" if key[1] is None else "given_rows"]
            place, needed = standing.pop(key, (len(found), 0))
            if key in seen:
                found += [Alarm(*key, [])] * (place == len(found))
                found[place].batches.append(name)
                standing[key] = place, min(rows, CLEAR_ROWS)
            elif rows < needed:
                standing[key] = place, needed - rows
            else:
                found[place] = replace(found[place], over=True)
    broken = {name for name, own in batches.items() if own["findings"]}
    return [alarm for alarm in found if alarm.column or not broken.issuperset(alarm.batches)]


def present_batches(batches: Json) -> list[str]:
    """List the latest batches, since an alarm last ended or one last began among scored rows."""
    names, starts = list(batches), [0]
    for alarm in alarms_of(batches):
        first = names.index(alarm.batches[0])
        if alarm.over:
            starts.append(names.index(alarm.batches[-1]) + 1)
        elif any(batches[name]["rows"] for name in names[first:]):
            starts.append(first)
    return names[max(starts) :]

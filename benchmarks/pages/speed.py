"""The block of docs/speed.md."""

from benchmarks.pages.tables import Results, mean, table, where
from benchmarks.speed import WORK


def speed(results: Results) -> str:
    found = results("speed")
    rows = [
        [heading, *(mean(where(found, work=work), name, 1, 1) for name in ("seconds", "gigabytes"))]
        for work, (heading, _) in WORK.items()
    ]
    return table(["Work", "Seconds", "Peak memory, GB"], rows)

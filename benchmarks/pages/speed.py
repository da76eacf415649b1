"""The blocks on speed."""

from benchmarks.interfaces import SIZES
from benchmarks.pages.tables import Results, mean, table, where
from benchmarks.speed import WORK


def speed(results: Results) -> str:
    found = results("speed")
    rows = [
        [heading, *(mean(where(found, work=work), name, 1, 1) for name in ("seconds", "gigabytes"))]
        for work, (heading, _) in WORK.items()
    ]
    return table(["Work", "Seconds", "Peak memory, GB"], rows)


def interfaces(results: Results) -> str:
    rows = [
        [f"`{work}`", *(mean(where(part, rows=size), "seconds", 2, 1) for size in SIZES)]
        for work, part in results("interfaces").groupby("work", sort=False)
    ]
    return table(["Call", *(f"{size:,} rows" for size in SIZES)], rows)

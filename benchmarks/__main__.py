"""Measure a benchmark's rows, or write the recorded ones into the docs."""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import RESULTS, Bench
from benchmarks.running import MODULES, for_readme, run
from cmbrl.errors import InputError
from cmbrl.flows.options import assignment


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "name",
        choices=[*MODULES, "readme", "pages"],
        help="`readme` measures its figures, and `pages` rewrites the docs",
    )
    parser.add_argument("--data", type=Path, default=Path("data"), help="see docs/datasets.md")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of NAME.csv")
    parser.add_argument("--seeds", type=int, help="how many; default: as published here")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--keep", action="store_true", help="run only the rows that are missing")
    parser.add_argument("--jobs", type=int, default=1, help="processes that share the rows")
    parser.add_argument("--toy", action="store_true", help="draw few rows, to see that it runs")
    for flag, text in (("--only", "rows with that value"), ("--set", "a parameter of every run")):
        parser.add_argument(flag, action="append", default=[], metavar="KEY=VALUE", help=text)
    args = parser.parse_args(argv)
    if args.name == "pages":
        import_module("benchmarks.pages.writing").write_pages(args.results)
        return 0
    if args.toy and args.results.resolve() == RESULTS.resolve():
        parser.error("--toy would replace the published rows. Name another folder with --results.")
    try:
        values, only = dict(map(assignment, args.set)), list(map(assignment, args.only))
        with tempfile.TemporaryDirectory(prefix="cmbrl-benchmark-") as scratch:
            folders = args.data.resolve(), args.results.resolve(), Path(scratch)
            bench = Bench(args.name, *folders, args.first_seed, args.seeds, values, only, args.toy)
            for own in for_readme(bench) if args.name == "readme" else [bench]:
                run(own, args.keep, args.jobs)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""python -m benchmarks NAME --data DIR"""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import RESULTS, Bench, record
from cmbrl.errors import InputError
from cmbrl.flows.options import assignment

MODULES = {
    "table1": "paper.table1",
    "irm": "paper.irm",
    "figure3": "paper.figure3",
    "table2": "paper.table2",
    "table3": "paper.table3",
    "table3-small": "paper.small",
    "table3-finetuned": "paper.finetuned",
    "ablation": "paper.ablation",
    "real": "own_data.real",
    "real-peers": "own_data.real_peers",
    "shortcuts": "own_data.shortcuts",
    "no-shortcut": "own_data.no_shortcut",
    "small-images": "own_data.small_images",
    "digits": "own_data.digits",
    "learners": "own_data.learners",
    "text": "own_data.text",
    "adapt-real": "new_domain.real",
    "adapt-peers": "new_domain.peers",
    "adapt-planted": "new_domain.planted",
    "adapt-digits": "new_domain.digits",
    "adapt-celeba": "new_domain.celeba",
    "intervals": "own_data.intervals",
    "run": "speed.run",
    "recovery": "blanket.recovery",
    "null": "blanket.null",
    "scaling": "blanket.scaling",
    "fit": "speed.fit",
    "size": "speed.size",
    "kernels": "speed.kernels",
    "phase2": "speed.phase2",
    "finetuning": "speed.finetuning",
    "pipeline": "speed.pipeline",
    "sweeps": "speed.sweeps",
    "devices": "speed.devices",
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=[*MODULES, "pages"], help="`pages` rewrites the docs")
    parser.add_argument("--data", type=Path, default=Path("data"), help="see docs/datasets.md")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of NAME.csv")
    parser.add_argument("--seeds", type=int, help="at most this many; default: as published here")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--keep", action="store_true", help="run only the rows that are missing")
    for flag, text in (("--only", "rows with that value"), ("--set", "a parameter of every run")):
        parser.add_argument(flag, action="append", default=[], metavar="KEY=VALUE", help=text)
    args = parser.parse_args(argv)
    try:
        if args.name == "pages":
            import_module("benchmarks.pages.writing").write_pages(args.results)
            return 0
        values, only = dict(map(assignment, args.set)), list(map(assignment, args.only))
        bench = Bench(args.data.resolve(), args.first_seed, args.seeds, values)
        trials = import_module(f"benchmarks.{MODULES[args.name]}").trials(bench)
        record(trials, args.results / f"{args.name}.csv", bench, args.keep, only)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

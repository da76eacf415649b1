"""The list of benchmarks, and running one in one or more processes."""

from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module

from joblib import Parallel, delayed

from benchmarks.harness import Bench, record, replacing_rows
from cmbrl.errors import InputError

MODULES = {
    "table1": "paper.table1",
    "irm": "paper.irm",
    "figure3": "paper.figure3",
    "table2": "paper.table2",
    "celeba": "paper.celeba",
    "table3": "paper.table3",
    "table3-small": "paper.small",
    "table3-finetuned": "paper.finetuned",
    "ablation": "paper.ablation",
    "real": "own_data.real",
    "real-peers": "own_data.real_peers",
    "real-seeds": "own_data.real_seeds",
    "last-period": "own_data.last_period",
    "shortcuts": "own_data.shortcuts",
    "no-shortcut": "own_data.no_shortcut",
    "small-images": "own_data.small_images",
    "digits": "own_data.digits",
    "text": "own_data.text",
    "intervals": "own_data.intervals",
    "adapt-real": "new_domain.real",
    "adapt-peers": "new_domain.peers",
    "adapt-planted": "new_domain.planted",
    "adapt-digits": "new_domain.digits",
    "adapt-celeba": "new_domain.celeba",
    "latents": "latents.truth",
    "latents-factors": "latents.factors",
    "latents-read": "latents.reading",
    "nuisance-faces": "nuisance.faces",
    "nuisance-reviews": "nuisance.reviews",
    "nuisance-planted": "nuisance.planted",
    "natural-photographs": "concepts.photographs",
    "natural-texts": "concepts.texts",
    "examine": "concepts.outside",
    "false-alarms": "concepts.false_alarms",
    "recovery": "blanket.recovery",
    "null": "blanket.null",
    "scaling": "blanket.scaling",
    "speed": "speed",
    "interfaces": "interfaces",
}
"""Each benchmark's module, which has a function `trials`."""
README: dict[str, dict[str, list[str]]] = {
    "real": {},
    "real-peers": {"model": ["boosting"]},
    "shortcuts": {},
    "no-shortcut": {},
    "adapt-real": {},
    "table1": {"method": ["cmbrl", "cmbrl-paper", "erm"]},
    "natural-photographs": {"data": ["Smiling/Male"], "method": ["nothing named", "by words"]},
}
"""The benchmarks behind the README's figures, each with the rows that it needs."""


def for_readme(bench: Bench) -> list[Bench]:
    return [
        replace(
            bench,
            name=name,
            only=[*bench.only, *((key, value) for key in rows for value in rows[key])],
            first_seed=bench.first_seed + (name == "adapt-real"),  # Other domains than `real`'s.
        )
        for name, rows in README.items()
    ]


def run(bench: Bench, keep: bool = False, jobs: int = 1) -> None:
    """Measure the selected rows again or, with `keep`, only the missing ones."""
    with nullcontext() if keep else replacing_rows(bench):
        Parallel(jobs)(delayed(_record)(bench) for _ in range(jobs))
        if not any(map(bench.selects, bench.recorded())):
            raise InputError(f"{bench.name} has no such rows. Check --only and --data.")


def _record(bench: Bench) -> None:
    record(import_module(f"benchmarks.{MODULES[bench.name]}").trials(bench), bench)

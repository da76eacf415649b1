"""Tell the files that cmbrl wrote from a user's, by their content. Only the first are replaced."""

import csv
import json
from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from cmbrl.errors import InputError
from cmbrl.storage.files import files_below, not_ours

MODEL_RECORDS = ("model", "coding", "representation", "blanket", "predictor")
RUN_FILES = {
    "metrics.json": b'"invariance": {',
    "report.html": b"<title>cmbrl report",
    "tests.csv": b"step,round,latent,name,given,",
    "plots/vae.csv": b"step,reconstruction",
    "plots/information.csv": b"latent,estimate,dependent",
    "plots/predictor.csv": b"step,held_out_loss",
}
"""The outputs of a run beside its model, each with words that every version writes into it."""
AUDIT_FILES = {"audit.html": b"<title>cmbrl audit", "audit.csv": b"column,problem,severity,"}
ADAPT_FILES = {"adaptation.json": b'"steps": ['}


def _record(path: Path) -> dict[str, Any]:
    """Read a JSON file of cmbrl's. Any other file gives an empty result."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return fields if isinstance(fields, dict) and "has_tensors" in fields else {}


def format_of(path: Path) -> int | None:
    """Read the format version of a JSON file of cmbrl's."""
    return _record(path).get("format_version")


def model_files(folder: Path) -> list[Path]:
    """List the files of the model in a folder, even of a damaged one."""
    if not any(_record(folder / f"{name}.json") for name in MODEL_RECORDS):
        return []
    stems = [*MODEL_RECORDS, *["backbone"] * bool(_record(folder / "backbone.json"))]
    names = {f"{stem}.{suffix}" for stem in stems for suffix in ("json", "safetensors")}
    names.update(_record(folder / "model.json").get("checksums", ()))
    return [name for name in files_below(folder) if name.as_posix() in names]


def run_files(folder: Path, kinds: Mapping[str, bytes] = RUN_FILES) -> list[Path]:
    """List the outputs of an earlier command. A user's file in the place of one is an error."""
    found = [Path(name) for name in kinds if (folder / name).exists()]
    for name in found:
        path = folder / name
        if not path.is_file() or kinds[name.as_posix()] not in path.read_bytes():
            raise not_ours(path)
    return found + [Path("model", name) for name in model_files(folder / "model")]


def check_output_folder(folder: Path, is_ours: bool, kind: str) -> None:
    """Refuse a folder unless it is new, empty, or an earlier output of that kind."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, so {folder} cannot be the output folder.")
    others = sorted(entry.name for entry in folder.glob("[!.]*"))
    if others and not is_ours:
        raise InputError(
            f"{folder} holds something other than a {kind}, such as {others[0]!r}. "
            "Choose a new or empty folder."
        )


def holds_predictions(path: Path, identifiers: Iterable[str] = ()) -> bool:
    """Whether a file is empty, or has the columns that `cmbrl predict` writes and no others."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            names = next(csv.reader(file), ["prediction"])
        except csv.Error:
            return False
    names = names[: -1 if names[-1:] == ["error"] else None]
    before = list(takewhile(lambda name: name != "prediction", names))
    known = {name.casefold() for name in ("path", *identifiers)}
    own = all(n.startswith(("probability_", "contribution_")) for n in names[len(before) + 1 :])
    return own and "prediction" in names and all(name.casefold() in known for name in before)

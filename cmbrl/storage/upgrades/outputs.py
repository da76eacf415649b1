"""Recognise the output folders of format versions 1 and 2, which had no manifest."""

import json
import re
from pathlib import Path
from typing import Any

from cmbrl.storage.files import checksum_of, files_below

MODEL_RECORDS = ("model", "coding", "representation", "blanket", "predictor")
_PAGE = r"<!doctype html>.*<title>cmbrl %s.*</html>\Z"
FILES = {
    "cmbrl adapt": {"adaptation.json": r'\{\n  "rows": .*"steps": \['},
    "cmbrl run": {
        "metrics.json": r'\{\n  "validation": .*"invariance": \{',
        "report.html": _PAGE % "report",
        "tests.csv": r"step,round,latent,name,given,estimate,p_value,level,dependent\n",
        "plots/vae.csv": r"step,reconstruction\n",
        "plots/information.csv": r"latent,estimate,dependent\n",
        "plots/predictor.csv": r"step,held_out_loss\n",
    },
    "cmbrl audit": {
        "audit.html": _PAGE % "audit",
        "audit.csv": r"column,problem,severity,rows,evidence\n",
    },
    "cmbrl sweep": {
        "results.csv": r"method,test_domain,seed,",
        "report.html": _PAGE % "sweep",
        "table.md": r".*\n\| Method .*\|\n\Z",
        "table.tex": r"\\begin\{table\}.*\\end\{table\}\n\Z",
        "results.png": r".PNG",
    },
}
"""For each command, the files that it wrote beside any model, and how each of them begins."""


def manifest_of(folder: Path) -> tuple[str | None, dict[str, list[str] | None]]:
    """Name the command that wrote a folder, and its files with the checksums that they may have.

    None stands for a file that looks as it should, and has no checksum to prove it.
    """
    if _record(folder / "stage.json"):
        return "cmbrl stage", _as_they_are(folder, [path.stem for path in _records(folder)])
    if model := _model_files(folder):
        return "Model.save", model
    model = {f"model/{name}": sums for name, sums in _model_files(folder / "model").items()}
    if _record(folder / "sweep.json"):
        return "cmbrl sweep", _files_of("cmbrl sweep", folder) | _as_they_are(folder, ["sweep"])
    for command in ("cmbrl adapt", "cmbrl run") if model else ("cmbrl audit",):
        if None in (files := _files_of(command, folder)).values():
            return command, files | model
    return None, {}


def mixes_versions(folder: Path) -> bool:
    """Whether a model of version 1, which has no checksums, holds a record of another version."""
    versions = {_json(folder / f"{name}.json").get("format_version") for name in MODEL_RECORDS}
    return len(versions - {None}) > 1


def _json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return fields if isinstance(fields, dict) and "has_tensors" in fields else {}


def _record(path: Path) -> dict[str, Any]:
    """Read a record of version 1 or 2. Any other file gives an empty result."""
    return fields if (fields := _json(path)).get("format_version") in (1, 2) else {}


def _records(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.json") if _record(path)]


def _as_they_are(folder: Path, stems: list[str]) -> dict[str, list[str] | None]:
    """List those records with the files beside them, which no person would edit."""
    records = rf"({'|'.join(map(re.escape, stems))})(-.*)?\.(json|safetensors|cbm|skops)"
    own = re.compile(f"{records}|(backbone|encoder)/.*")
    names = [name.as_posix() for name in files_below(folder)]
    return {name: [checksum_of(folder / name)] for name in names if own.fullmatch(name)}


def _model_files(folder: Path) -> dict[str, list[str] | None]:
    if not (model := _record(folder / "model.json")):
        return {}
    stems = ["model"] if "checksums" in model else [*MODEL_RECORDS, "backbone"]
    own = {f"{stem}.{suffix}" for stem in stems for suffix in ("json", "safetensors")}
    stored = model.get("checksums", {})
    return {
        name: [stored.get(name) or checksum_of(folder / name)]
        for name in (path.as_posix() for path in files_below(folder))
        if name in own or name in stored
    }


def _files_of(command: str, folder: Path) -> dict[str, list[str] | None]:
    """A file that does not begin as it should gets no checksum that it could have."""
    return {
        name: None if re.match(start, (folder / name).read_text("latin-1"), re.DOTALL) else []
        for name, start in FILES[command].items()
        if (folder / name).is_file()
    }

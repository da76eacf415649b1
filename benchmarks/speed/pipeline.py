"""`dvc repro` from nothing, in copies of the last commit and of the release."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Trial
from benchmarks.speed.commands import CMBRL, RELEASE, checkout, scratch, timed
from cmbrl.flows.stages.dvc_file import stage_folder
from cmbrl.steps.graph import STAGES
from cmbrl.storage.records import Json, read_record

SERVER = """
from cmbrl.flows import environment, servers
environment.set_defaults()
with servers.prefect_server(servers.free_port(), ui=False) as server:
    server.wait()
"""
STARTS = {
    "cmbrl --help": (*CMBRL, "--help"),
    "importing the library, in each stage": (
        sys.executable,
        "-c",
        "import cmbrl.flows.stages.running",
    ),
    "importing Prefect, in mi_tests": (sys.executable, "-c", "from prefect import Flow"),
    "importing MLflow, in evaluate": (sys.executable, "-c", "import mlflow"),
    "a Prefect server on a new database": (sys.executable, "-c", SERVER),
}


def _start(name: str) -> Json:
    with scratch() as folder:
        return timed(folder, *STARTS[name]).figures()


def _repro(commit: str, references: bool = True) -> Json:
    with checkout(commit) as folder:
        if not references:
            text = (folder / "params.yaml").read_text("utf-8")
            text = text.replace("references: true", "references: false")
            (folder / "params.yaml").write_text(text, "utf-8")
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
        found = timed(folder, "dvc", "repro", PYTHONPATH=str(folder)).figures()
        for name in STAGES["evaluate"].needs:
            found[name] = read_record(folder / stage_folder(name), "stage")[0]["seconds"]
        return found


def trials(bench: Bench) -> Iterator[Trial]:
    yield Trial({"part": "dvc repro"}, partial(_repro, "HEAD"))
    yield Trial({"part": "the same in release 0.1.0"}, partial(_repro, RELEASE))
    yield Trial({"part": "dvc repro, references off"}, partial(_repro, "HEAD", references=False))
    for name in STARTS:
        yield Trial({"part": name}, partial(_start, name))

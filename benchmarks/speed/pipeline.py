"""`dvc repro` from nothing in a copy of the project, and where its time goes."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, Trial
from benchmarks.speed.commands import CMBRL, scratch, timed
from cmbrl.flows.stages.dvc_file import stage_folder
from cmbrl.steps.graph import STAGES
from cmbrl.storage import Json, read_record

PROJECT = Path(__file__).parents[2]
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


def trials(bench: Bench) -> Iterator[Trial]:
    for name in STARTS:
        yield Trial({"part": name}, partial(_start, name))
    with scratch() as folder:
        for name in ("cmbrl", "flows"):
            shutil.copytree(PROJECT / name, folder / name)
        (folder / ".dvc").mkdir()
        for name in ("dvc.yaml", "params.yaml", ".dvcignore", ".gitignore", ".dvc/config"):
            shutil.copy(PROJECT / name, folder / name)
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)

        def stage(name: str) -> Json:
            return {"seconds": read_record(folder / stage_folder(name), "stage")[0]["seconds"]}

        yield Trial({"part": "dvc repro"}, lambda: timed(folder, "dvc", "repro").figures())
        for name in STAGES["evaluate"].needs:
            yield Trial({"part": f"stage {name}"}, partial(stage, name))

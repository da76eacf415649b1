"""Time a command, and follow the memory of all its processes."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.stamps import PROJECT
from cmbrl.storage.records import Json

CMBRL = (sys.executable, "-m", "cmbrl")
RELEASE = "9a9c3d5"
FIRST_SAMPLE_SECONDS, SAMPLE_SECONDS = 0.01, 0.25


class Usage(NamedTuple):
    seconds: float
    memory: list[float]
    """Resident gigabytes, sample by sample."""

    def figures(self) -> Json:
        return {"seconds": self.seconds, "gigabytes": max(self.memory, default=0.0)}


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="cmbrl-benchmark-") as folder:
        yield Path(folder)


@contextmanager
def checkout(commit: str) -> Iterator[Path]:
    """Give a folder with that commit's files, in which Python imports that commit's cmbrl."""
    with scratch() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=PROJECT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        (folder / "cmbrl" / "flows").symlink_to(folder / "flows")
        yield folder


def timed(folder: Path, *command: str | Path, **environment: str) -> Usage:
    memory, started = [], time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        env = os.environ | environment
        process = psutil.Popen(command, cwd=folder, stdout=log, stderr=log, env=env)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                memory.append(sum(member.memory_info().rss for member in family) / 1e9)
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                # A short command is sampled often, or its peak would be missed.
                so_far = time.perf_counter() - started
                process.communicate(timeout=min(FIRST_SAMPLE_SECONDS + so_far / 20, SAMPLE_SECONDS))
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read()[-3_000:]}")
    return Usage(time.perf_counter() - started, memory)

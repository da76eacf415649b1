"""Phase II, step 2: the backward and forward passes."""

from pathlib import Path

from cmbrl.blanket.screening import Screening
from cmbrl.flows.stages.job import Job
from cmbrl.training import verify


def run(job: Job, out: Path) -> None:
    verify(job.latents(), Screening.load(job.folders["mi_tests"]), job.params).save(out)

"""Phase II, step 1: test each latent given all the others, in parallel."""

from pathlib import Path

from cmbrl.flows.stages.job import Job
from cmbrl.training import screen


def run(job: Job, out: Path) -> None:
    screen(job.latents(), job.params, job.watcher.map).save(out)

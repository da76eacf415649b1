"""Phase I."""

from pathlib import Path

from cmbrl.flows.stages.job import Job
from cmbrl.training import learn_latents


def run(job: Job, out: Path) -> None:
    representation, latents = learn_latents(job.training(), job.params)
    representation.save(out)
    if representation.vae is not None:
        latents.save(out, "latents")

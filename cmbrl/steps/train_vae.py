"""Phase I: learn the latents."""

from pathlib import Path

from cmbrl.latent.phase import Latents, fit_latents
from cmbrl.latent.representation import Representation
from cmbrl.steps.job import Job
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread, resolve_device


@one_thread()
def run(job: Job) -> Latents:
    training, device = job.rows("training"), resolve_device(job.params.device)
    return fit_latents(training, job.params.latent, job.params.seed, device)


def save(latents: Latents, folder: Path) -> None:
    latents.representation.save(folder)
    if latents.rows is not None:
        latents.rows.save(folder, "latents")


def load(folder: Path) -> Latents:
    found = Representation.load(folder)
    return Latents(found, None if found.vae is None else Rows.load(folder, "latents"))

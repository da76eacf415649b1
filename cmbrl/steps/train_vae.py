"""Phase I: learn the latents."""

from cmbrl.latent.phase import Latents, fit_latents
from cmbrl.latent.representation import STORED_CLASSES
from cmbrl.steps.job import Job
from cmbrl.storage.parts import Record
from cmbrl.utils.rows import Hints, Rows
from cmbrl.utils.runtime import one_thread, resolve_device

RECORD = Record("train_vae", Latents, (*STORED_CLASSES, Rows, Hints))


@one_thread()
def run(job: Job) -> Latents:
    training, device = job.rows("training"), resolve_device(job.params.device)
    return fit_latents(training, job.params.latent, job.params.seed, device)

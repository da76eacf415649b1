"""Phase II, step 1: test each latent given all the others, in parallel."""

from cmbrl.blanket.phase import SCREENING, Screening, screen_latents
from cmbrl.steps.job import Job
from cmbrl.utils.runtime import one_thread, resolve_device

RECORD = SCREENING


@one_thread()
def run(job: Job) -> Screening:
    params, device = job.params, resolve_device(job.params.device)
    return screen_latents(job.latents(), params.blanket, params.seed, device, job.map)

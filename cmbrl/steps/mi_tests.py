"""Phase II, step 1: test each latent given all the others, in parallel."""

from cmbrl.blanket.screening import Screening, screen_latents
from cmbrl.steps.job import Job
from cmbrl.utils.runtime import one_thread, resolve_device

save, load = Screening.save, Screening.load


@one_thread()
def run(job: Job) -> Screening:
    params, device = job.params, resolve_device(job.params.device)
    return screen_latents(job.latents(), params.blanket, params.seed, device, job.map)

"""Phase II, step 2: the backward and forward passes."""

from cmbrl.blanket.verification import Blanket, verify_blanket
from cmbrl.steps.job import Job
from cmbrl.utils.runtime import one_thread, resolve_device

save, load = Blanket.save, Blanket.load


@one_thread()
def run(job: Job) -> Blanket:
    params, device = job.params, resolve_device(job.params.device)
    return verify_blanket(
        job.latents(), job.product("mi_tests"), params.blanket, params.seed, device
    )

"""Phase II, step 2: the backward and forward passes."""

from cmbrl.blanket.phase import BLANKET, Blanket, verify_blanket
from cmbrl.steps.job import Job
from cmbrl.utils.runtime import one_thread, resolve_device

RECORD = BLANKET


@one_thread()
def run(job: Job) -> Blanket:
    params, device = job.params, resolve_device(job.params.device)
    screening = job.product("mi_tests")
    return verify_blanket(job.latents(), screening, params.blanket, params.seed, device)

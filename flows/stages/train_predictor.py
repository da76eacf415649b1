"""Phase III, and ERM beside it."""

from pathlib import Path

from cmbrl.blanket.verification import Blanket
from cmbrl.flows.stages.job import Job
from cmbrl.predictor.phase import Predictor
from cmbrl.progress import meanwhile
from cmbrl.runtime import one_thread
from cmbrl.training import learn_baseline, learn_predictor


def predictor_of(job: Job) -> Predictor:
    return learn_predictor(job.latents(), Blanket.load(job.folders["verify"]), job.params)


def run(job: Job, out: Path) -> None:
    # The limit on threads is the whole process's, so it must outlast both trainings.
    with one_thread(), meanwhile(lambda: learn_baseline(job.training(), job.params)) as baseline:
        predictor_of(job).save(out)
        baseline.result().save(out, "baseline")

"""The default run on the CPU and, if there is one, on the GPU: each phase's time, and accuracy."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.harness import Bench, Trial
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.steps.job import Job
from cmbrl.storage import Json


def _phases(params: Params) -> Json:
    """Each step ends by reading a result from the device, so its time is complete."""
    job = Job(params).run_all()
    model, metrics, prepared, *_ = job.evaluation
    optimising = replace(model, params=override(params, {"inference.mode": "optimize"}))
    started = time.perf_counter()
    optimising.outputs(prepared.test.x, params.device)
    return {
        "phase_1": job.seconds["train_vae"],
        "phase_2": job.seconds["mi_tests"] + job.seconds["verify"],
        "phase_3": job.seconds["train_predictor"],
        "eq_7": time.perf_counter() - started,
        "accuracy": metrics["test"]["accuracy"],
    }


def trials(bench: Bench) -> Iterator[Trial]:
    for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
        params = apply_method(bench.params(bench.first_seed, {"device": device}))
        yield Trial({"device": device}, partial(_phases, params))

"""The default run on the CPU and, if there is one, on the GPU: each phase's time, and accuracy."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from benchmarks.harness import Bench, Trial
from cmbrl import training
from cmbrl.data.prepare import prepare
from cmbrl.data.sources import load_dataset
from cmbrl.model import Model
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.storage import Json

T = TypeVar("T")


def _phases(params: Params) -> Json:
    prepared, seconds = prepare(load_dataset(params.data, params.seed), params), {}

    def timed(name: str, work: Callable[[], T]) -> T:
        started, result = time.perf_counter(), work()
        if params.device == "cuda":
            torch.cuda.synchronize()
        seconds[name] = time.perf_counter() - started
        return result

    representation, z = timed("phase_1", lambda: training.learn_latents(prepared.training, params))
    blanket = timed("phase_2", lambda: training.verify(z, training.screen(z, params), params))
    predictor = timed("phase_3", lambda: training.learn_predictor(z, blanket, params))
    model, test = Model(params, prepared.coding, representation, blanket, predictor), prepared.test
    optimising = replace(model, params=override(params, {"inference.mode": "optimize"}))
    timed("eq_7", lambda: optimising.outputs(test.x, params.device))
    right = model.outputs(test.x, params.device).argmax(1) == test.y
    return {**seconds, "accuracy": right.float().mean().item()}


def trials(bench: Bench) -> Iterator[Trial]:
    for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
        params = apply_method(bench.params(bench.first_seed, {"device": device}))
        yield Trial({"device": device}, partial(_phases, params))

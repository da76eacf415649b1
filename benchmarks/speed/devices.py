"""The default run on the CPU and, if there is one, on the GPU: each phase's time, and accuracy."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness import Bench, Trial
from cmbrl.gpu_check import phase_times


def trials(bench: Bench) -> Iterator[Trial]:
    runs = {"cpu": ("cpu", False)}
    if torch.cuda.is_available():
        runs |= {"cuda": ("cuda", False), "cuda, graphs": ("cuda", True)}
    for name, (device, graphs) in runs.items():
        params = bench.params(bench.first_seed, {"device": device})
        yield Trial({"device": name}, partial(phase_times, params, graphs))

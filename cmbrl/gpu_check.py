"""Tests of a GPU that need no test runner, and the time of each phase on a device."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from cmbrl.estimator import CMBRLClassifier, CMBRLRegressor, load
from cmbrl.inputs.images.backbone import BackboneSpec, ImageBackbone, empty_network
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import override
from cmbrl.params.schema import ImageParams, Method, Params
from cmbrl.steps.job import Job
from cmbrl.utils.rows import Rows

SMALL = {
    "latent.encoder": "x",
    "latent.steps": 100,
    "blanket.max_steps": 200,
    "predictor.max_steps": 200,
    "predictor.hidden": 32,
    "predictor.weight": 0.2,
}
MIN_SCORE, MAX_DIFFERENCE = 0.6, 0.03


class CheckFailed(Exception):
    """Raised when a device computes a wrong result."""


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise CheckFailed(problem)


def _fitted(method: str, numbers: bool, device: str) -> tuple[Any, Callable[[Any], float]]:
    """Train on eight noisy copies of the label's cause. Return the model, and what scores one."""
    rng = np.random.default_rng(0)
    cause = rng.choice([-1.0, 1.0], 600) + rng.normal(0, 0.2, 600)
    x = cause[:, None] + rng.normal(0, 0.3, (600, 8))
    kind, y = (CMBRLRegressor, cause) if numbers else (CMBRLClassifier, cause > 0)
    model = kind(method, params=SMALL, device=device, random_state=0).fit(x, y, np.arange(600) % 3)
    return model, lambda other: float(other.score(x, y))


def trains_and_loads(method: str, numbers: bool, device: str) -> None:
    with patch.dict(os.environ, CMBRL_CUDA_GRAPHS="0"), tempfile.TemporaryDirectory() as folder:
        model, score = _fitted(method, numbers, device)
        model.save(folder)
        own = score(model)
        loaded = score(load(folder, "cpu"))
    _require(own > MIN_SCORE, f"it scores only {own:.2f}")
    _require(abs(own - loaded) < MAX_DIFFERENCE, f"it scores {own:.2f}, and loaded {loaded:.2f}")


def graphs_change_nothing(method: str, device: str) -> None:
    scores = []
    for wanted in ("0", "1"):
        with patch.dict(os.environ, CMBRL_CUDA_GRAPHS=wanted):
            model, score = _fitted(method, True, device)
        scores.append(score(model))
    _require(np.ptp(scores) < MAX_DIFFERENCE, "it scores {:.2f}, and {:.2f}".format(*scores))


def fine_tunes(swad: bool, device: str) -> None:
    from cmbrl.inputs.images.finetune import finetune

    spec = BackboneSpec("test", "test_resnet", {}, 32, [0.5] * 3, [0.5] * 3)
    backbone = ImageBackbone(spec, empty_network(spec.architecture, {}))
    numbers = torch.arange(24)
    before = torch.cat([weight.flatten() for weight in backbone.parameters()])
    labels = Rows(torch.empty(24, 0), numbers % 2, numbers // 12, numbers, numbers, 2, ["a", "b"])
    params = ImageParams(finetune_steps=5, finetune_batch_size=4, finetune_swad=swad)
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"{row}.png")) for row in range(len(labels))]
        for row, path in enumerate(paths):
            Image.new("RGB", (40, 40), ("navy", "ivory")[row % 2]).save(path)
        finetune(backbone, paths, labels, params, 0, torch.device(device))
    moved = (torch.cat([w.flatten() for w in backbone.parameters()]).cpu() - before).abs().max()
    _require(0 < float(moved) < 0.01, f"five steps moved a weight by {moved:.2g}")


CHECKS: dict[str, Callable[[str], None]] = {
    **{
        f"{method}, {task}": partial(trains_and_loads, method, task == "numbers")
        for method in get_args(Method)
        for task in ("classes", "numbers")
    },
    "fine-tuning": partial(fine_tunes, False),
    "fine-tuning with SWAD": partial(fine_tunes, True),
    # These come last, since a capture that fails can leave the device unusable.
    **{f"{m}, CUDA graphs": partial(graphs_change_nothing, m) for m in ("erm", "irm", "cmbrl")},
}
"""Each takes the name of a device, and raises if that does not work."""


def phase_times(params: Params, graphs: bool = False) -> dict[str, float]:
    """Train, and time the phases. Each ends by reading from the device, so its time is whole."""
    with patch.dict(os.environ, CMBRL_CUDA_GRAPHS="1" if graphs else "0"):
        job = Job(apply_method(params)).run_all()
    model, metrics, prepared = job.evaluation.model, job.evaluation.metrics, job.evaluation.prepared
    optimising = replace(model, params=override(model.params, {"inference.mode": "optimize"}))
    started = time.perf_counter()
    optimising.outputs(prepared.test.x, params.device)
    return {
        "phase_1": job.seconds["train_vae"],
        "phase_2": job.seconds["mi_tests"] + job.seconds["verify"],
        "phase_3": job.seconds["train_predictor"],
        "eq_7": time.perf_counter() - started,
        "accuracy": metrics["test"]["accuracy"],
    }

"""`cmbrl check-gpu`: run the GPU's tests, then time the default run there and on the CPU."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch

from cmbrl import gpu_check
from cmbrl.params.schema import Params
from cmbrl.utils.plugins import one_line
from cmbrl.utils.runtime import resolve_device

RUNS = {"CPU": ("cpu", False), "GPU": ("cuda", False), "GPU with graphs": ("cuda", True)}
ROWS = {
    "phase_1": "Phase I, seconds",
    "phase_2": "Phase II, seconds",
    "phase_3": "Phase III, seconds",
    "eq_7": "Eq. 7, seconds",
    "accuracy": "Unseen accuracy",
}


def main(_: argparse.Namespace) -> int:
    resolve_device("cuda")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    passed = [_passes(name, partial(check, "cuda")) for name, check in gpu_check.CHECKS.items()]
    times = {}

    def time(name: str, device: str, graphs: bool) -> None:
        times[name] = gpu_check.phase_times(Params(device=device), graphs)  # type: ignore[arg-type]

    for name, run in RUNS.items():
        passed.append(_passes(f"the default run, {name}", partial(time, name, *run)))
    print(f"\n{pd.DataFrame(times).rename(ROWS).to_string(float_format='{:.2f}'.format)}")
    print(f"\n{sum(passed)} of {len(passed)} passed.")
    return 0 if all(passed) else 1


def _passes(name: str, check: Callable[[], None]) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            check()
    except Exception as error:  # A device can fail in any way, and the other checks should go on.
        print(f"FAILED  {name}: {one_line(error)}", flush=True)
        return False
    print(f"passed  {name}", flush=True)
    return True

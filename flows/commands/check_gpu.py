"""`cmbrl check-gpu`: run the GPU's tests, then time the default run there and on the CPU."""

import argparse
import warnings
from functools import partial
from typing import Any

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
    times, failed = {}, 0

    def time(name: str, device: Any, graphs: bool) -> None:
        times[name] = gpu_check.phase_times(Params(device=device), graphs)

    checks = {name: partial(check, "cuda") for name, check in gpu_check.CHECKS.items()}
    checks |= {f"the default run, {name}": partial(time, name, *run) for name, run in RUNS.items()}
    for name, check in checks.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                check()
            print(f"passed  {name}", flush=True)
        except Exception as error:  # A device can fail in any way, and the other checks go on.
            print(f"FAILED  {name}: {one_line(error)}", flush=True)
            failed += 1
    print(f"\n{pd.DataFrame(times).rename(ROWS).to_string(float_format='{:.2f}'.format)}")
    print(f"\n{len(checks) - failed} of {len(checks)} passed.")
    return 1 if failed else 0

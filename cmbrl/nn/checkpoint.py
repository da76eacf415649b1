"""Resume a long training where it was stopped. Nothing is saved until a caller names a folder."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from cmbrl.nn.optimizers import AdamW
from cmbrl.storage.records import write_tensors
from cmbrl.utils.progress import progress
from cmbrl.utils.runtime import derive_seed

INTERVAL_SECONDS = 20.0

_folder: ContextVar[Path | None] = ContextVar("cmbrl_checkpoints", default=None)


@contextmanager
def checkpoints_in(folder: Path | None) -> Iterator[None]:
    """Save checkpoints in a folder, which must belong to one set of data, parameters and code."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def resumable_steps(
    label: str, steps: int, network: nn.Module, optimizer: AdamW, generator: torch.Generator
) -> Iterator[int]:
    """Yield the step numbers that remain of 1 to `steps`, and save the state between steps."""
    folder = _folder.get()
    if folder is None:
        yield from progress(range(1, steps + 1), label)
        return
    path = folder / "checkpoint.safetensors"
    # These share their memory with the network and the optimiser.
    state = network.state_dict() | {f"optimizer.{i}": t for i, t in enumerate(optimizer.state())}
    done = 0
    if path.exists():
        stored = safetensors.torch.load(path.read_bytes())
        done = int(stored["step"])
        for name, tensor in state.items():
            tensor.copy_(stored[name])
        if stored["generator"].shape == generator.get_state().shape:
            generator.set_state(stored["generator"])
        else:  # A CPU and a GPU draw by different algorithms, so the rest gets draws of its own.
            generator.manual_seed(derive_seed(generator.initial_seed(), "resumed", done))
    saved = time.monotonic()
    for step in progress(range(done + 1, steps + 1), label):
        yield step
        if time.monotonic() - saved >= INTERVAL_SECONDS:
            tensors = {"step": torch.tensor(step), "generator": generator.get_state()}
            folder.mkdir(parents=True, exist_ok=True)
            write_tensors(path.with_suffix(".partial"), tensors | state)
            path.with_suffix(".partial").replace(path)
            saved = time.monotonic()

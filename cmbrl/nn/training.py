"""The loop that trains a network, and the checkpoints from which it resumes.

The members train side by side, as one network whose weights have a first axis for the member.
"""

import copy
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cmbrl.errors import TrainingError
from cmbrl.nn.optimizers import AdamW
from cmbrl.storage.records import write_tensors
from cmbrl.utils.folds import Splits, weighted_pool
from cmbrl.utils.progress import progress
from cmbrl.utils.runtime import derive_seed, no_denormals, torch_generator

INTERVAL_SECONDS = 20.0

_folder: ContextVar[Path | None] = ContextVar("cmbrl_checkpoints", default=None)
Net = TypeVar("Net", bound=nn.Module)
Curve = list[dict[str, float]]
Step = Callable[[], None]

CHUNK_ROWS = 4096
SCORED_ROWS_PER_FOLD = 4096
AVERAGING_RATE = 8
"""Step t has the share 8 / (t + 7) in the running average, which so spans the last eighth."""
EAGER_STEPS = 3
"""These create the optimiser's state and the libraries' workspaces, which a graph cannot."""
_one_capture = threading.Lock()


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


@dataclass(frozen=True)
class Schedule:
    """The settings of one training."""

    label: str
    """Names the network in progress bars and errors, and picks its random generator."""
    max_steps: int
    batch_size: int = 128
    learning_rate: float = 3e-3
    weight_decay: float = 0.1
    warm_up: int = 0
    """No weights up to this step are scored or averaged."""
    averages: bool = True
    """Whether a running average of the weights is scored and returned."""
    patience: int = 300
    """Training stops this many steps after one and a half times the best step."""


def crossfit(
    network: Net,
    row_loss: Callable[[Net, Tensor, torch.Generator], Tensor],
    folds: Splits,
    schedule: Schedule,
    seed: int,
    weight: Tensor | None = None,
) -> tuple[Net, Curve]:
    """Train an ensemble on random batches, and return it as it was at the lowest held-out loss.

    `row_loss` takes row numbers of shape (members, batch) and returns a loss for each. Rows are
    drawn in proportion to their `weight`, so that no step is spent on those that hardly count.
    """
    device = folds.training[0].device
    generator = torch_generator(seed, schedule.label, device=device)
    parts = folds.training
    batch = (folds.count, min(schedule.batch_size, max(map(len, parts))))
    if weight is not None:
        parts = [weighted_pool(part, weight) for part in parts]
    pool = pad_sequence(parts, batch_first=True)
    pool_sizes = torch.tensor([[len(rows)] for rows in parts], device=device)
    weights = network.to(device).parameters()
    optimizer = AdamW([weights], [schedule.learning_rate], schedule.weight_decay)

    def step() -> None:
        draws = torch.randint(2**62, batch, generator=generator, device=device)
        row_loss(network, pool.gather(1, draws % pool_sizes), generator).mean().backward()
        optimizer.step()

    def held_out_loss(average: Net) -> Tensor:
        scored = scored_rows(folds)
        losses = row_loss(average, scored, torch_generator(seed, "scoring", device=device))
        return (losses if weight is None else losses * weight[scored])[scored >= 0].mean()

    scorer = held_out_loss if folds.held_out else None
    return best_checkpoint(network, step, scorer, schedule, generator)


def rows_at(x: Tensor, numbers: Tensor) -> Tensor:
    """Compute x[numbers], several times as fast. A padding of -1 gives the first row."""
    return x.index_select(0, numbers.clamp(min=0).flatten()).unflatten(0, numbers.shape)


def scored_rows(folds: Splits) -> Tensor:
    """List each member's held-out rows that choose the checkpoint, padded with -1."""
    held_out = [rows[:SCORED_ROWS_PER_FOLD] for rows in folds.held_out]
    return pad_sequence(held_out, batch_first=True, padding_value=-1)


@no_denormals()
def best_checkpoint(
    network: Net,
    update: Step,
    held_out_loss: Callable[[Net], Tensor] | None,
    schedule: Schedule,
    generator: torch.Generator,
    after_warm_up: Step = lambda: None,
) -> tuple[Net, Curve]:
    """Take steps until the held-out loss stops falling, and return the network at its lowest.

    `update` takes one step, and must suit `replayed`. Without `held_out_loss`, all steps are taken.
    What is scored and returned is a running average of the recent weights. That does the work of
    a decaying learning rate, which would need the number of steps in advance.
    """
    average = copy.deepcopy(network).requires_grad_(False).eval()
    pairs = list(zip(average.state_dict().values(), network.state_dict().values(), strict=True))
    # Counts the steps since the warm-up. Until it passes 1, the average is a copy.
    counter = torch.full((), -float(schedule.warm_up), device=generator.device, dtype=torch.float64)

    def step_and_average() -> None:
        update()
        counter.add_(schedule.averages)
        share = (AVERAGING_RATE / (counter.clamp(min=1) + AVERAGING_RATE - 1)).float()
        for mean, weight in pairs:
            mean.lerp_(weight, share)

    curve: Curve = []
    take = replayed(step_and_average, generator)
    best = average
    best_loss = math.inf
    next_score = 0
    for step in progress(range(1, schedule.max_steps + 1), schedule.label):
        take()
        counted = step - schedule.warm_up
        if counted == 0:
            after_warm_up()
        if held_out_loss is None:
            continue
        if counted < max(next_score, 1) and step < schedule.max_steps:
            continue
        next_score = math.ceil(counted * 1.25) + 2  # Ever more rarely, since scoring is slow.
        loss = held_out_loss(average).item()
        if not math.isfinite(loss):
            raise _diverged(schedule, step)
        curve.append({"step": step, "held_out_loss": loss})
        if loss < best_loss:
            best, best_loss = copy.deepcopy(average), loss
        elif step > 1.5 * best_step(curve) + schedule.patience:
            break
    if not all(weight.isfinite().all() for weight in best.parameters()):
        raise _diverged(schedule, schedule.max_steps)
    return best, curve


def _diverged(schedule: Schedule, step: int) -> TrainingError:
    return TrainingError(
        f"The loss of the {schedule.label} became NaN or infinite by step {step}. "
        f"Its learning_rate is {schedule.learning_rate:g}; try a lower one."
    )


def best_step(curve: Curve) -> int:
    """Find the step with the lowest held-out loss."""
    return int(min(curve, key=lambda point: point["held_out_loss"])["step"])


def uses_graphs(device: torch.device) -> bool:
    """Graphs have not been run on a GPU, so they are off unless CMBRL_CUDA_GRAPHS is 1."""
    return device.type == "cuda" and os.environ.get("CMBRL_CUDA_GRAPHS") == "1"


def replayed(step: Step, generator: torch.Generator) -> Step:
    """Replay a step as a CUDA graph, which launches all its kernels in one call.

    A graph repeats the kernels that it recorded, on the same memory. So the step must not read the
    device, must draw from `generator` alone, and whatever changes between steps must be a tensor
    that the step updates in place. Each call of the result takes one step.
    """
    if not uses_graphs(generator.device):
        return step

    def steps() -> Iterator[None]:
        for _ in range(EAGER_STEPS):
            _on_side_stream(step)
            yield
        replay = capture(step, generator)
        while True:
            replay()
            yield

    return steps().__next__


def capture(step: Step, generator: torch.Generator) -> Step:
    """Record a step without running it. Each replay draws new numbers from the generator."""
    graph = torch.cuda.CUDAGraph()
    if torch.__version__ < "2.14":  # Later versions find the generator by themselves.
        graph.register_generator_state(generator)
    # Another thread may be training meanwhile, and its calls are no error of this capture.
    with _one_capture, torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay


def _on_side_stream(step: Step) -> None:
    """PyTorch asks that the steps before a capture do not run on the default stream."""
    side, usual = torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(usual)
    with torch.cuda.stream(side):
        step()
    usual.wait_stream(side)

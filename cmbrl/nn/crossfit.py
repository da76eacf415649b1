"""Cross-fitting: member k of an ensemble trains on every fold but k, and is scored on fold k."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cmbrl.errors import TrainingError
from cmbrl.nn.folds import Folds
from cmbrl.nn.mlp import MLP
from cmbrl.nn.schedule import adamw, take_step
from cmbrl.progress import progress
from cmbrl.runtime import no_denormals, torch_generator

Net = TypeVar("Net", bound=nn.Module)
Curve = list[dict[str, float]]

CHUNK_ROWS = 4096
SCORED_ROWS_PER_FOLD = 4096
PATIENCE_STEPS = 300
AVERAGING_RATE = 8


@dataclass(frozen=True)
class Schedule:
    label: str
    """Names the network in progress bars and errors, and picks its random generator."""
    max_steps: int
    batch_size: int = 128
    learning_rate: float = 3e-3
    weight_decay: float = 0.1
    warm_up: int = 0
    """No weights up to this step are scored or averaged."""


@no_denormals()
def crossfit(
    network: Net,
    row_loss: Callable[[Net, Tensor, torch.Generator], Tensor],
    folds: Folds,
    schedule: Schedule,
    seed: int,
    step_loss: Callable[[Net, int, torch.Generator], Tensor] | None = None,
    helpers: Sequence[nn.Parameter] = (),
) -> tuple[Net, Curve]:
    """Train an ensemble, and return it as it was at the lowest held-out loss.

    `row_loss` takes row numbers of shape (members, batch) and returns a loss for each. What is
    scored and returned is a running average of the recent weights. That does the work of a
    decaying learning rate, which would need the number of steps in advance.

    With `step_loss`, that draws its own batches and trains the network and the `helpers`.
    """
    device = folds.training[0].device
    generator = torch_generator(seed, schedule.label, device=device)
    pool = pad_sequence(folds.training, batch_first=True)
    pool_sizes = torch.tensor([[len(rows)] for rows in folds.training], device=device)
    held_out = [rows[:SCORED_ROWS_PER_FOLD] for rows in folds.held_out]
    scored = pad_sequence(held_out, batch_first=True, padding_value=-1)
    batch = (folds.count, min(schedule.batch_size, pool.shape[1]))

    average = copy.deepcopy(network.to(device)).requires_grad_(False).eval()
    weights = [weight.detach() for weight in network.parameters()]
    averaged: list[Tensor] = list(average.parameters())
    optimizer = adamw([[*network.parameters(), *helpers]], schedule.weight_decay)

    def plain_loss(network: Net, step: int, generator: torch.Generator) -> Tensor:
        draws = torch.randint(2**62, batch, generator=generator, device=device)
        return row_loss(network, pool.gather(1, draws % pool_sizes), generator)

    curve: Curve = []
    # Right after a warm-up the predictor is still the warm-up's, so scoring waits as long again.
    best, best_loss, best_step, next_score = average, math.inf, 0, schedule.warm_up
    for step in progress(range(1, schedule.max_steps + 1), schedule.label):
        (step_loss or plain_loss)(network, step, generator).mean().backward()
        take_step(optimizer, [schedule.learning_rate])
        if (counted := step - schedule.warm_up) < 1:
            continue
        share = AVERAGING_RATE / (counted + AVERAGING_RATE - 1)
        for mean, weight in zip(averaged, weights, strict=True):
            mean.lerp_(weight, share)
        if counted < next_score and step < schedule.max_steps:
            continue
        next_score = math.ceil(counted * 1.25) + 2
        losses = row_loss(average, scored, torch_generator(seed, "scoring", device=device))
        loss = losses[scored >= 0].mean().item()
        if not math.isfinite(loss):
            raise TrainingError(
                f"The loss of the {schedule.label} became NaN or infinite by step {step}. "
                f"Its learning_rate is {schedule.learning_rate:g}; try a lower one."
            )
        curve.append({"step": step, "held_out_loss": loss})
        if loss < best_loss:
            best, best_loss, best_step = copy.deepcopy(average), loss, step
        elif step > 1.5 * best_step + PATIENCE_STEPS:
            break
    return best, curve


def out_of_fold(network: MLP, inputs: Callable[[Tensor], Tensor], folds: Folds) -> Tensor:
    """Compute each row's output from the member that never saw it.

    `inputs` maps row numbers to rows.
    """
    return folds.in_row_order(
        [
            network(inputs(chunk), member)
            for member, rows in enumerate(folds.held_out)
            for chunk in rows.split(CHUNK_ROWS)
        ]
    )

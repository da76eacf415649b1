"""The network learner: an average of multilayer perceptrons (Eq. 6), and its data augmentation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from cmbrl.learners.base import Fit, Learner, Networks, base_rate
from cmbrl.learners.objectives.objective import Objective
from cmbrl.learners.objectives.training import train_with_objective
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import Schedule, best_step, crossfit, rows_at
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.folds import DomainFolds, Splits
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator


@dataclass
class NetworkLearner(Learner):
    """Minimises cross-entropy or squared error, or else the loss of an `Objective`."""

    params: PredictorParams
    objective: type[Objective] | None = None
    patience: int = Schedule.patience
    steps: int | None = None
    """Takes the place of `params.max_steps`."""
    name = "network"

    def __post_init__(self) -> None:
        self.needs_domains = self.objective is not None and self.objective.needs_domains
        self.restarts = self.params.folds
        self.needs_held_out = self.objective is not None

    def fit(self, rows: Rows, splits: Splits, seed: int) -> Fit:
        params = self.params
        sizes = [rows.x.shape[1], params.hidden, params.hidden, rows.classes or 1]
        generator = torch_generator(seed, "predictor")
        start = MLP(sizes, generator, members=splits.count, zero_output=True)
        if isinstance(splits, DomainFolds):
            # Zero is nearer to the level of a left-out domain than its model can know. Learning
            # its own domains' level would raise the held-out loss, and stop the training at once.
            levels = torch.stack([base_rate(rows.take(part)) for part in splits.training])
            start.biases[-1].data += (levels - base_rate(rows)).cpu()[:, None]
        steps = self.steps or params.max_steps
        settings = params.batch_size, params.learning_rate, params.weight_decay
        schedule = Schedule("predictor", steps, *settings, patience=self.patience)
        if self.objective is not None:
            return train_with_objective(self.objective, start, rows, splits, params, schedule, seed)

        def loss(output: Tensor, batch: Tensor) -> Tensor:
            return prediction_loss(output, rows.y[batch])

        row_loss = augmented(loss, rows, params)
        network, curve = crossfit(start, row_loss, splits, schedule, seed, rows.weight)
        return Fit(Networks(network), curve)

    def fixed_at(self, fit: Fit, growth: float = 1.0) -> Self:
        if not fit.curve:
            return self
        steps = round(best_step(fit.curve) * max(growth, 1) ** 0.5)
        return replace(self, steps=min(steps, self.steps or self.params.max_steps))


def augmented(
    loss: Callable[[Tensor, Tensor], Tensor], rows: Rows, params: PredictorParams
) -> Callable[[nn.Module, Tensor, torch.Generator], Tensor]:
    """Make a `row_loss` for `crossfit` that adds noise or mixup in training, and not in scoring.

    `loss` maps the output for some rows, and their numbers, to a loss for each.

    Nearby latents of pixels decode to similar images, so noise keeps the network from memorising
    noisy labels. A backbone's features have many latents and few rows. There the network sees
    mixtures of two rows (mixup, Zhang et al.), which keep it nearly linear between them.
    """
    jitter = rows.jitter(rows.hints.jitter if params.jitter == "auto" else params.jitter)
    mixup = rows.hints.mixup if params.blend == "auto" else params.blend

    def row_loss(network: nn.Module, batch: Tensor, generator: torch.Generator) -> Tensor:
        z = rows_at(rows.x, batch)
        if network.training:
            z = jitter(z, generator)
        if not (network.training and mixup):
            return loss(network(z), batch)
        # The other row's share is below a half, usually far below, and `mixup` on average.
        uniform = torch.rand(batch.shape, generator=generator, device=z.device)
        share = uniform ** (0.5 / mixup - 1) / 2
        output = network(z.lerp(z.roll(1, 1), share[..., None]))
        return loss(output, batch).lerp(loss(output, batch.roll(1, 1)), share)

    return row_loss

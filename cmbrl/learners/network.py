"""The network learner: an average of multilayer perceptrons (Eq. 6)."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from cmbrl.learners.augmentation import augmented
from cmbrl.learners.objectives.objective import Objective
from cmbrl.learners.objectives.training import train_with_objective
from cmbrl.learners.protocol import Ensemble, Fit, Learner, base_rate
from cmbrl.nn.crossfit import CHUNK_ROWS, Schedule, best_step, crossfit
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.folds import DomainFolds, Splits
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator


@dataclass(frozen=True)
class Networks(Ensemble):
    """Perceptrons of any depth, whose outputs are averaged. Linear models are stored so too."""

    network: MLP

    @classmethod
    def constant(cls, rows: Rows) -> Self:
        """Predict the base rate, whatever the latents."""
        bias = base_rate(rows)[None, None]
        return cls(MLP.of_layers([(bias.new_zeros(1, rows.x.shape[1], bias.shape[2]), bias)]))

    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        network, members = self.network.cpu(), self.network.members
        if fold is not None:  # A constant has one member for all folds.
            return torch.cat([network(part, fold % members) for part in z.split(CHUNK_ROWS)])
        return torch.cat(
            [network(part.expand(members, -1, -1)).mean(0) for part in z.split(CHUNK_ROWS)]
        )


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
        self.restarts, self.needs_held_out = self.params.folds, self.objective is not None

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
        schedule = Schedule(
            "predictor",
            self.steps or params.max_steps,
            params.batch_size,
            params.learning_rate,
            params.weight_decay,
            patience=self.patience,
        )
        if self.objective is not None:
            trained, curve = train_with_objective(
                self.objective, start, rows, splits, params, schedule, seed
            )
            return Fit(Networks(trained) if isinstance(trained, MLP) else trained, curve)

        def loss(output: Tensor, batch: Tensor) -> Tensor:
            losses = prediction_loss(output, rows.y[batch])
            return losses if rows.weight is None else losses * rows.weight[batch]

        network, curve = crossfit(start, augmented(loss, rows, params), splits, schedule, seed)
        return Fit(Networks(network), curve)

    def fixed_at(self, fit: Fit, growth: float = 1.0) -> Self:
        if not fit.curve:
            return self
        steps = round(best_step(fit.curve) * max(growth, 1) ** 0.5)
        return replace(self, steps=min(steps, self.steps or self.params.max_steps))

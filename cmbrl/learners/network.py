"""The network learner: an average of cross-fitted multilayer perceptrons (Eq. 6)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from cmbrl.learners.augmentation import Loss, augmented
from cmbrl.learners.objectives.objective import Objective
from cmbrl.learners.objectives.training import train_with_objective
from cmbrl.learners.protocol import Ensemble, Fit, Learner, base_rate, domain_by_domain
from cmbrl.nn.crossfit import CHUNK_ROWS, Curve, Schedule, crossfit, out_of_fold
from cmbrl.nn.likelihoods import Gaussian, prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PredictorParams
from cmbrl.storage.records import Json, Trust, under_prefix, with_prefix
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator


@dataclass(frozen=True)
class Networks(Ensemble):
    """Perceptrons of any depth, whose outputs are averaged. Linear models are stored so too."""

    kind: ClassVar = "network"
    network: MLP

    @classmethod
    def constant(cls, rows: Rows) -> Self:
        """Predict the base rate, whatever the latents."""
        bias = base_rate(rows)[None, None]
        weight = bias.new_zeros(1, rows.x.shape[1], bias.shape[2])
        return cls(MLP.from_state({"weights.0": weight, "biases.0": bias}))

    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        network, members = self.network.cpu(), self.network.members
        if fold is not None:  # A constant has one member for all folds.
            return torch.cat([network(part, fold % members) for part in z.split(CHUNK_ROWS)])
        return torch.cat(
            [network(part.expand(members, -1, -1)).mean(0) for part in z.split(CHUNK_ROWS)]
        )

    def save(self, stem: Path) -> tuple[Json, dict[str, Tensor]]:
        return {}, with_prefix("network", self.network.state_dict())

    @classmethod
    def load(cls, stem: Path, fields: Json, tensors: Mapping[str, Tensor], trust: Trust) -> Self:
        return cls(MLP.from_state(under_prefix("network", tensors)))


def fit_constant(rows: Rows) -> Fit:
    return Fit(Networks.constant(rows), base_rate(rows).expand(len(rows), -1), [])


def as_fit(trained: MLP | Ensemble, curve: Curve, rows: Rows, folds: Folds) -> Fit:
    if isinstance(trained, MLP):
        return Fit(Networks(trained), out_of_fold(trained, rows.x.__getitem__, folds), curve)
    outputs = [
        domain_by_domain(partial(trained.outputs, fold=k), rows.x[part].cpu(), rows.u[part].cpu())
        for k, part in enumerate(folds.held_out)
    ]
    return Fit(trained, folds.in_row_order(outputs), curve)


class NetworkLearner(Learner):
    """Minimises cross-entropy or squared error, or else the loss of an `Objective`."""

    name = "network"

    def __init__(self, params: PredictorParams, objective: type[Objective] | None = None) -> None:
        self.params, self.objective = params, objective
        self.needs_domains = objective is not None and objective.needs_domains

    def fit(self, rows: Rows, folds: Folds, seed: int, offset: Tensor | None = None) -> Fit:
        if not rows.x.shape[1]:
            return fit_constant(rows)
        params = self.params
        sizes = [rows.x.shape[1], params.hidden, params.hidden, rows.classes or 1]
        start = MLP(
            sizes, torch_generator(seed, "predictor"), members=folds.count, zero_output=True
        )
        label = "predictor" if offset is None else "correction"
        schedule = Schedule(
            label, params.max_steps, params.batch_size, params.learning_rate, params.weight_decay
        )
        if offset is None and self.objective is not None:
            trained = train_with_objective(
                self.objective, start, rows, folds, params, schedule, seed
            )
            return as_fit(*trained, rows, folds)
        if offset is not None:
            # A blend of rows has no offset, and the network would learn the shortcut in its place.
            params = replace(params, blend=0)
        if offset is not None and rows.classes is None:
            row_loss = augmented(_GaussianExpert.loss_beside(offset, rows.y), rows, params)
            expert, curve = crossfit(_GaussianExpert(start), row_loss, folds, schedule, seed)
            return as_fit(expert.network, curve, rows, folds)

        def loss(output: Tensor, batch: Tensor) -> Tensor:
            return prediction_loss(
                output if offset is None else output + offset[batch], rows.y[batch]
            )

        return as_fit(
            *crossfit(start, augmented(loss, rows, params), folds, schedule, seed), rows, folds
        )

    def fit_selection(
        self, rows: Rows, selections: list[list[int]], folds: Folds, seed: int
    ) -> tuple[list[int], Fit]:
        """Fit on the blanket. Among many faint latents, take no more steps than all of them need.

        Some latents join the blanket by their luck on these very rows. Held-out loss would reward
        learning that luck, which it does not do on all latents.
        """
        learner, blanket = self, selections[0]
        if self.objective is None and rows.hints.many_faint and len(blanket) < rows.x.shape[1]:
            best = min(self.fit(rows, folds, seed).curve, key=lambda point: point["held_out_loss"])
            learner = NetworkLearner(replace(self.params, max_steps=int(best["step"])))
        return blanket, learner.fit(rows.with_columns(blanket), folds, seed)


class _GaussianExpert(nn.Module):
    """Has the natural parameters eta(z) = network(z) * (1 + tau), and a constant precision tau.

    They add to those of the offset. The network itself is the prediction eta / (1 + tau).
    """

    PACE = 10.0
    """log(tau) is one number with far to go, so it moves this much faster than a weight."""

    def __init__(self, network: MLP) -> None:
        super().__init__()
        self.network = network
        self.log_tau = nn.Parameter(torch.zeros(network.members, 1))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        tau = (self.PACE * self.log_tau).exp()
        return self.network(z)[..., 0] * (1 + tau), tau

    @staticmethod
    def loss_beside(offset: Tensor, y: Tensor) -> Loss:
        mean, variance = Gaussian().moments(offset)

        def loss(output: tuple[Tensor, Tensor], batch: Tensor) -> Tensor:
            eta, tau = output
            precision = tau + 1 / variance[batch]
            joint_mean = (eta + mean[batch] / variance[batch]) / precision
            return 0.5 * (precision * (y[batch] - joint_mean).square() - precision.log())

        return loss

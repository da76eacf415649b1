"""Eq. 6: the predictor, an average of cross-fitted networks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cmbrl.data.rows import Rows
from cmbrl.nn.crossfit import CHUNK_ROWS, Curve, Folds, Schedule, crossfit, out_of_fold
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.augmentation import augmented
from cmbrl.runtime import torch_stream


@dataclass(frozen=True)
class Fit:
    network: MLP
    """An ensemble that maps latents to logits, or to a standardised y."""
    out_of_fold: Tensor
    curve: Curve

    @property
    def best_step(self) -> int:
        return int(min(self.curve, key=lambda point: point["held_out_loss"])["step"])


def average_output(network: MLP, z: Tensor) -> Tensor:
    """The members' mean output."""
    members = network.members
    return torch.cat(
        [network(part.expand(members, -1, -1)).mean(0) for part in z.split(CHUNK_ROWS)]
    )


def new_network(rows: Rows, folds: Folds, params: PredictorParams, seed: int) -> MLP:
    sizes = [rows.x.shape[1], params.hidden, params.hidden, rows.classes or 1]
    return MLP(sizes, torch_stream(seed, "predictor"), members=folds.count, zero_output=True)


def schedule_for(label: str, params: PredictorParams) -> Schedule:
    return Schedule(
        label, params.max_steps, params.batch_size, params.learning_rate, params.weight_decay
    )


def base_rate(rows: Rows) -> Tensor:
    """The best constant output: log class frequencies, or the mean."""
    if rows.classes is None:
        return rows.y.mean()[None]
    return (rows.y.bincount(minlength=rows.classes).clamp(min=1) / len(rows)).log()


def fit_plain(rows: Rows, folds: Folds, params: PredictorParams, seed: int) -> Fit:
    """Minimise cross-entropy or squared error. With no latents, predict the base rate."""
    if rows.x.shape[1] == 0:
        network = MLP([0, rows.classes or 1], torch.Generator(), members=1, zero_output=True)
        network.to(rows.x.device).requires_grad_(False).biases[-1].add_(base_rate(rows))
        return Fit(network, average_output(network, rows.x), [])

    row_loss = augmented(lambda output, batch: prediction_loss(output, rows.y[batch]), rows, params)
    start = new_network(rows, folds, params, seed)
    network, curve = crossfit(start, row_loss, folds, schedule_for("predictor", params), seed)
    return Fit(network, out_of_fold(network, rows.x.__getitem__, folds), curve)

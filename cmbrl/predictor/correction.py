"""The correction: a product of two experts, of which only the second is used to predict.

The first expert is p(y | shift axes, u). The second is trained with the first held fixed beside it,
and so learns only what the shifting directions do not explain.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from cmbrl.data.rows import Rows
from cmbrl.nn.crossfit import Curve, Folds, Schedule, crossfit, out_of_fold
from cmbrl.nn.likelihoods import Categorical, Gaussian, likelihood_for
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.augmentation import augmented
from cmbrl.predictor.network import Fit, base_rate, new_network, schedule_for
from cmbrl.runtime import torch_stream

OFFSET_HIDDEN = 32
OFFSET_STEPS = 1_500


def fit_corrected(
    rows: Rows, axes: Tensor, folds: Folds, params: PredictorParams, seed: int
) -> Fit:
    offset = _shift_expert(rows, axes, folds, min(OFFSET_STEPS, params.max_steps), seed)
    return fit_beside(rows, offset, folds, params, seed)


def fit_beside(rows: Rows, offset: Tensor, folds: Folds, params: PredictorParams, seed: int) -> Fit:
    """The second expert, given the first one's output for each row. A blend of rows has no such
    output, and the second expert would learn the shortcut to make up for that."""
    params = replace(params, blend=0)
    train = _train_regressor if rows.classes is None else _train_classifier
    network, curve = train(
        new_network(rows, folds, params, seed), rows, offset, folds, params, seed
    )
    return Fit(network, out_of_fold(network, rows.x.__getitem__, folds), curve)


def _shift_expert(rows: Rows, axes: Tensor, folds: Folds, steps: int, seed: int) -> Tensor:
    """The out-of-fold outputs of p(y | shift axes, u)."""
    position = rows.x @ axes
    position = (position - position.mean(0)) / position.std(0).clamp(min=1e-12)
    inputs = torch.cat([position, one_hot(rows.u, len(rows.domains))], 1)
    likelihood = likelihood_for(rows.classes)

    def row_loss(network: MLP, batch: Tensor, _: torch.Generator) -> Tensor:
        return -likelihood.log_prob(network(inputs[batch]), rows.y[batch])

    sizes = [inputs.shape[1], OFFSET_HIDDEN, OFFSET_HIDDEN, likelihood.outputs]
    start = MLP(sizes, torch_stream(seed, "shift expert"), members=folds.count)
    schedule = Schedule("shift expert", steps, 256, learning_rate=0.01, weight_decay=0.01)
    network, _ = crossfit(start, row_loss, folds, schedule, seed)
    return out_of_fold(network, inputs.__getitem__, folds)


def _train_classifier(
    start: MLP, rows: Rows, offset: Tensor, folds: Folds, params: PredictorParams, seed: int
) -> tuple[MLP, Curve]:
    """The experts' logits add. The offset absorbed the class frequencies, so they go back in."""
    likelihood = Categorical(offset.shape[1])

    def loss(logits: Tensor, batch: Tensor) -> Tensor:
        return -likelihood.log_prob(logits + offset[batch], rows.y[batch])

    schedule = schedule_for("correction", params)
    network, curve = crossfit(start, augmented(loss, rows, params), folds, schedule, seed)
    network.biases[-1].add_(base_rate(rows))
    return network, curve


class _GaussianExpert(nn.Module):
    """Natural parameters: eta(z) = network(z) * (1 + tau), and a constant precision tau."""

    PACE = 10.0
    """log(tau) is one number with far to go, so it moves this much faster than a weight."""

    def __init__(self, network: MLP) -> None:
        super().__init__()
        self.network = network
        self.log_tau = nn.Parameter(torch.zeros(network.members, 1))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        tau = (self.PACE * self.log_tau).exp()
        return self.network(z)[..., 0] * (1 + tau), tau


def _train_regressor(
    start: MLP, rows: Rows, offset: Tensor, folds: Folds, params: PredictorParams, seed: int
) -> tuple[MLP, Curve]:
    """The experts' natural parameters add. The network itself is the prediction eta / (1 + tau)."""
    mean, variance = Gaussian().moments(offset)

    def loss(output: tuple[Tensor, Tensor], batch: Tensor) -> Tensor:
        eta, tau = output
        precision = tau + 1 / variance[batch]
        joint_mean = (eta + mean[batch] / variance[batch]) / precision
        return 0.5 * (precision * (rows.y[batch] - joint_mean).square() - precision.log())

    schedule, row_loss = schedule_for("correction", params), augmented(loss, rows, params)
    expert, curve = crossfit(_GaussianExpert(start), row_loss, folds, schedule, seed)
    return expert.network, curve

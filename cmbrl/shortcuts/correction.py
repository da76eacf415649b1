"""The first expert of the correction: a small model of p(y | shift axes, u).

A learner is then fitted with this model's output as a fixed offset, and so learns only what the
shifting directions do not explain. It predicts without the offset (a product of experts).
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.nn.crossfit import Schedule, crossfit, out_of_fold
from cmbrl.nn.folds import Folds
from cmbrl.nn.likelihoods import likelihood_for
from cmbrl.nn.mlp import MLP
from cmbrl.rows import Rows
from cmbrl.runtime import torch_generator

HIDDEN = 32
STEPS = 1_500


def shift_expert(rows: Rows, axes: Tensor, folds: Folds, max_steps: int, seed: int) -> Tensor:
    """Fit p(y | shift axes, u), and return its out-of-fold outputs."""
    position = rows.x @ axes
    position = (position - position.mean(0)) / position.std(0).clamp(min=1e-12)
    inputs = torch.cat([position, one_hot(rows.u, len(rows.domains))], 1)
    likelihood = likelihood_for(rows.classes)

    def row_loss(network: MLP, batch: Tensor, _: torch.Generator) -> Tensor:
        return -likelihood.log_prob(network(inputs[batch]), rows.y[batch])

    sizes = [inputs.shape[1], HIDDEN, HIDDEN, likelihood.outputs]
    start = MLP(sizes, torch_generator(seed, "shift expert"), members=folds.count)
    steps = min(STEPS, max_steps)
    schedule = Schedule("shift expert", steps, 256, learning_rate=0.01, weight_decay=0.01)
    network, _ = crossfit(start, row_loss, folds, schedule, seed)
    return out_of_fold(network, inputs.__getitem__, folds)

"""A product of experts: the learner is fitted beside a fixed model of the shortcut.

That model is p(y | position on the shift axes, u). The learner then learns only what it leaves
unexplained, and predicts without it. For classes its logits are the learner's offset.

For numbers it is N(m, v), and the learner has the natural parameters eta(z) and tau. Together they
predict (eta + m / v) / P with the precision P = tau + 1 / v. For a given tau, the best eta is thus
a least-squares fit to tau y + (y - m) / v with the weights 1 / P, which any regressor can make.
Used alone, for a standardised y, the learner predicts eta / (1 + tau).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.learners.network import Networks
from cmbrl.learners.protocol import base_rate
from cmbrl.nn.crossfit import Schedule, crossfit, out_of_fold
from cmbrl.nn.likelihoods import Gaussian, likelihood_for
from cmbrl.nn.mlp import MLP
from cmbrl.shortcuts.attempts import Fitter
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

HIDDEN, MAX_STEPS = 32, 1_500
PRECISIONS = torch.logspace(-2, 3, 60).tolist()

Position = Callable[[Tensor], Tensor]
"""Places rows of latents on the shift axes."""


@dataclass(frozen=True)
class ShiftExpert:
    inputs: Callable[[Rows], Tensor]
    networks: Networks
    out_of_fold: Tensor
    """Its outputs for the rows that it was fitted on."""
    tau: float = 0.0

    @classmethod
    def fit(cls, rows: Rows, position: Position, fitter: Fitter, max_steps: int) -> Self:
        placed, folds, likelihood = position(rows.x), fitter.folds, likelihood_for(rows.classes)
        centre, spread = placed.mean(0), placed.std(0).clamp(min=1e-12)

        def inputs_of(some: Rows) -> Tensor:
            own = placed if some is rows else position(some.x)
            return torch.cat([(own - centre) / spread, one_hot(some.u, len(rows.domains))], 1)

        def row_loss(network: MLP, batch: Tensor, _: torch.Generator) -> Tensor:
            return -likelihood.log_prob(network(inputs[batch]), rows.y[batch])

        inputs, generator = inputs_of(rows), torch_generator(fitter.seed, "shift expert")
        sizes = [inputs.shape[1], HIDDEN, HIDDEN, likelihood.outputs]
        schedule = Schedule(
            "shift expert", min(MAX_STEPS, max_steps), 256, 0.01, 0.01, patience=100
        )
        start = MLP(sizes, generator, members=folds.count)
        network, _ = crossfit(start, row_loss, folds, schedule, fitter.seed)
        outputs = out_of_fold(network, inputs.__getitem__, folds)
        tau = 0.0 if rows.classes else _best_precision(rows, outputs, fitter)
        return cls(inputs_of, Networks(network), outputs, tau)

    def beside(self, rows: Rows, *, new: bool = False) -> Rows:
        """Give the rows that it was fitted on, or `new` ones, as the learner must see them."""
        outputs = self.out_of_fold
        if new:
            outputs = self.networks.outputs(self.inputs(rows).cpu()).to(outputs.device)
        if rows.classes is not None:
            return replace(rows, offset=outputs)
        mean, variance = Gaussian().moments(outputs)
        target = (self.tau * rows.y + (rows.y - mean) / variance) / (1 + self.tau)
        usual = (1 / (self.tau + 1 / Gaussian().moments(self.out_of_fold)[1])).mean()
        return replace(rows, y=target, weight=1 / (self.tau + 1 / variance) / usual)


def intercept_after_offset(rows: Rows) -> Tensor:
    """Restore the class frequencies, which the offset takes from a classifier."""
    return base_rate(rows).cpu() * (rows.classes is not None)


def _best_precision(rows: Rows, outputs: Tensor, fitter: Fitter) -> float:
    """The target is linear in tau, so two fits show how every tau would do."""
    mean, variance = Gaussian().moments(outputs)
    label_error, surprise_error = (
        y - fitter.cross_validate(replace(rows, y=y), fitter.folds).out_of_fold[:, 0].to(y.device)
        for y in (rows.y, (rows.y - mean) / variance)
    )

    def loss(tau: float) -> float:
        precision, error = tau + 1 / variance, tau * label_error + surprise_error
        return float((error.square() / precision - precision.log()).mean())

    return min(PRECISIONS, key=loss)

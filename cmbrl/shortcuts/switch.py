"""Locate a shortcut that no latent holds, such as an image's being upside down.

It is a switch s(z), from -1 to 1, in the model   output = g(z) + a(u) s(z).   It starts as the
axis that shifts most among a Gaussian kernel's features. Only the domains' differences show that
axis, so it is rough. Training the model then sharpens it with the whole strength of the label.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cmbrl.nn.crossfit import Schedule, crossfit, rows_at
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.shortcuts.axes import shift_axes
from cmbrl.utils.folds import Splits
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

CENTRES, SHARPNESS = 256, 5.0
"""The kernel falls to exp(-SHARPNESS) at the typical distance between two rows."""
HIDDEN, STEPS = 64, 150


class _Model(nn.Module):
    def __init__(self, rows: Rows, generator: torch.Generator) -> None:
        super().__init__()
        sizes, outputs = [rows.x.shape[1], HIDDEN, HIDDEN], rows.classes or 1
        self.switch = MLP([*sizes, 1], generator)
        self.rest = MLP([*sizes, outputs], generator, zero_output=True)
        self.strengths = nn.Parameter(torch.zeros(len(rows.domains), outputs))


def fit_switch(rows: Rows, seed: int) -> Callable[[Tensor], Tensor] | None:
    """Return s, or None if nothing shifts."""
    if (start := _curved_axis(rows, seed)) is None:
        return None
    model, splits = _Model(rows, torch_generator(seed, "switch")), Splits.whole(rows)

    def inputs(batch: Tensor, generator: torch.Generator) -> Tensor:
        z = rows_at(rows.x, batch[0])
        return z + rows.hints.jitter * torch.randn(z.shape, generator=generator, device=z.device)

    def imitation(model: _Model, batch: Tensor, generator: torch.Generator) -> Tensor:
        s = model.switch(inputs(batch, generator)).tanh()
        output = 4 * model.strengths[rows.u[batch[0]]] * s.detach()
        return (s - start[batch[0]]).square()[:, 0] + prediction_loss(output, rows.y[batch[0]])

    def likelihood(model: _Model, batch: Tensor, generator: torch.Generator) -> Tensor:
        z = inputs(batch, generator)
        output = model.rest(z) + 4 * model.strengths[rows.u[batch[0]]] * model.switch(z).tanh()
        return prediction_loss(output, rows.y[batch[0]])

    for loss, steps in ((imitation, STEPS), (likelihood, 2 * STEPS)):
        schedule = Schedule("shortcut", steps, 256, 0.01)
        model, _ = crossfit(model.requires_grad_(), loss, splits, schedule, seed)
    return lambda z: model.switch.to(z.device)(z).sign()


def _curved_axis(rows: Rows, seed: int) -> Tensor | None:
    """Say on which side of the first shift axis each row lies, by Nyström's features."""
    centres = rows.sample(CENTRES, torch_generator(seed, "centres")).x
    gamma = SHARPNESS / (2 * rows.x.var(0).sum()).clamp(min=1e-12)
    among, features = ((-gamma * torch.cdist(x, centres) ** 2).exp() for x in (centres, rows.x))
    values, vectors = torch.linalg.eigh(among.double())
    features = (features - features.mean(0)) @ (vectors / values.clamp(min=1e-6).sqrt()).float()
    axis = shift_axes(rows.with_x(features), seed)[:, :1]
    return (features @ axis).sign() if axis.shape[1] else None

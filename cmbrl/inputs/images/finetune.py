"""Fine-tune a backbone as DomainBed's ERM does: equal batches from each training domain, its
augmentation, Adam, and frozen batch statistics.

No checkpoint is chosen. Either the rate decays, or it is constant and SWAD averages the weights.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from cmbrl.errors import TrainingError
from cmbrl.inputs.images.augmentation import Batches, loaded
from cmbrl.inputs.images.backbone import Backbone
from cmbrl.inputs.images.decode import decode, file_bytes
from cmbrl.nn.checkpoint import resumable_steps
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.nn.schedule import adamw, one_cycle, take_step
from cmbrl.nn.swad import ValleyAverage
from cmbrl.params.schema import ImageParams
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

HEAD_PACE = 10.0
CHECKS, MIN_INTERVAL = 50, 20
HELD_OUT_IMAGES, HELD_OUT_FOLDS = 300, 10


def finetune(
    backbone: Backbone,
    paths: Sequence[str],
    labels: Rows,
    params: ImageParams,
    seed: int,
    device: torch.device,
) -> None:
    """Train in place. `paths` and `labels` hold the training rows and no others."""
    steps, swad, y = params.finetune_steps, params.finetune_swad, labels.y.to(device)
    weight = (torch.ones(len(y)) if labels.weight is None else labels.weight).to(device)
    held_out = _held_out(labels, seed) if swad else labels.group[:0]
    free = ~torch.isin(labels.group, labels.group[held_out])
    by_domain = [(free & (labels.u == u)).nonzero()[:, 0] for u in labels.u[free].unique()]
    batches = Batches(paths, by_domain, params.finetune_batch_size, backbone.spec.side, seed)
    scored = [decode(file_bytes(paths[row]), backbone.size) for row in held_out.tolist()]

    head = MLP([backbone.features, labels.classes or 1], torch.Generator(), zero_output=True)
    network = nn.Sequential(backbone, head).to(device).requires_grad_()
    peaks = params.finetune_learning_rate * torch.tensor([1, HEAD_PACE], device=device)
    rates, shares = peaks.clone(), (torch.ones(steps) if swad else one_cycle(steps)).to(device)
    optimizer = adamw([part.parameters() for part in network], rates, weight_decay=0)
    interval = max(steps // CHECKS, MIN_INTERVAL)
    average = ValleyAverage(list(network.parameters()), steps // interval + 1) if swad else None
    saved = network if average is None else nn.ModuleList([network, average])

    ahead: Iterator[tuple[Tensor, Tensor]] | None = None
    # Every draw follows from the step's number, so this generator has no state worth saving.
    for step in resumable_steps("Fine-tuning", steps, saved, optimizer, torch_generator(seed)):
        ahead = ahead or loaded(batches, range(step, steps + 1), device)
        images, rows = next(ahead)
        loss = (weight[rows] * prediction_loss(network(images), y[rows])).mean()
        loss.backward()
        torch.mul(peaks, shares[step - 1], out=rates)
        take_step(optimizer)
        if average is not None:
            average.add_step()
        if step % interval and step < steps:
            continue
        if average is not None:
            loss = (weight[held_out] * _losses(network, scored, y[held_out])).mean()
        checked = loss.item()
        if not math.isfinite(checked):
            raise TrainingError(
                f"The loss of fine-tuning became NaN or infinite by step {step}. "
                "Lower images.finetune_learning_rate."
            )
        if average is not None and average.add_loss(checked):
            break
    if average is not None:
        average.set_weights()
    network.requires_grad_(False)


def _held_out(labels: Rows, seed: int) -> Tensor:
    return Folds(labels, HELD_OUT_FOLDS, seed).held_out[0][:HELD_OUT_IMAGES]


@torch.no_grad()
def _losses(network: nn.Module, images: list[Tensor], y: Tensor) -> Tensor:
    outputs = [network(part.to(y.device)) for part in torch.stack(images).split(32)]
    return prediction_loss(torch.cat(outputs), y)

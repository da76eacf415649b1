"""Fine-tune a backbone as DomainBed's ERM does: equal batches from each training domain, its
augmentation, Adam, and frozen batch statistics. The rate decays, so no checkpoint is chosen."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torchvision.transforms.v2 import functional as transforms

from cmbrl.errors import TrainingError
from cmbrl.inputs.images.backbone import Backbone
from cmbrl.inputs.images.decode import decode, file_bytes
from cmbrl.nn.checkpoint import resumable_steps
from cmbrl.nn.mlp import MLP
from cmbrl.nn.schedule import adamw, one_cycle, take_step
from cmbrl.params.schema import ImageParams
from cmbrl.rows import Rows
from cmbrl.runtime import numpy_generator, torch_generator

MAX_DOMAINS_PER_STEP = 4
HEAD_PACE = 10.0
JITTER = 0.3
CHECK_EVERY = 50


def augmented(content: bytes, side: int, rng: np.random.Generator) -> Tensor:
    """Decode with a crop of 70% or more, a flip, colour jitter, and one time in ten no colour."""
    area, aspect = rng.uniform(0.7, 1), np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3)))
    width, height = (
        max(round(side / (area * ratio) ** 0.5), side) for ratio in (aspect, 1 / aspect)
    )
    left, top = rng.integers(width - side + 1), rng.integers(height - side + 1)
    image = decode(content, (width, height))[:, top : top + side, left : left + side]
    if rng.random() < 0.5:
        image = image.flip(-1)
    for adjust in (
        transforms.adjust_brightness,
        transforms.adjust_contrast,
        transforms.adjust_saturation,
    ):
        image = adjust(image, rng.uniform(1 - JITTER, 1 + JITTER))
    image = transforms.adjust_hue(image, rng.uniform(-JITTER, JITTER))
    return transforms.rgb_to_grayscale(image, 3) if rng.random() < 0.1 else image


def finetune(
    backbone: Backbone,
    paths: Sequence[str],
    labels: Rows,
    params: ImageParams,
    seed: int,
    device: torch.device,
) -> None:
    """Train in place. `paths` and `labels` hold the training rows and no others."""
    by_domain = [(labels.u == u).nonzero()[:, 0].numpy() for u in labels.u.unique()]
    head = MLP([backbone.features, labels.classes or 1], torch.Generator(), zero_output=True)
    network = nn.Sequential(backbone, head).to(device).requires_grad_()
    optimizer = adamw([part.parameters() for part in network], weight_decay=0)
    rates = [params.finetune_learning_rate, params.finetune_learning_rate * HEAD_PACE]
    steps = params.finetune_steps

    def load(step: int, position: int, row: int) -> Tensor:
        rng = numpy_generator(seed, "augmentation", step, position)
        return augmented(file_bytes(paths[row]), backbone.spec.side, rng)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        # Every draw follows from the step's number, so this generator has no state worth saving.
        for step in resumable_steps(
            "Fine-tuning", steps, network, optimizer, torch_generator(seed)
        ):
            rng = numpy_generator(seed, "fine-tuning batch", step)
            domains = rng.permutation(len(by_domain))[:MAX_DOMAINS_PER_STEP]
            rows = np.concatenate(
                [rng.choice(by_domain[u], params.finetune_batch_size) for u in domains]
            )
            images = torch.stack(list(pool.map(load, [step] * len(rows), range(len(rows)), rows)))
            output = network(images.to(device))
            y = labels.y[rows].to(device)
            loss = mse_loss(output[:, 0], y) if labels.classes is None else cross_entropy(output, y)
            loss.backward()
            take_step(optimizer, [rate * one_cycle(step, steps) for rate in rates])
            if (step % CHECK_EVERY == 0 or step == steps) and not loss.isfinite():
                raise TrainingError(
                    f"The loss of fine-tuning became NaN or infinite by step {step}. "
                    "Lower images.finetune_learning_rate."
                )
    network.requires_grad_(False)

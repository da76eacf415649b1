"""Fine-tune a backbone as DomainBed's ERM does.

That means equal batches from each training domain, DomainBed's augmentation, Adam, and frozen batch
statistics. No checkpoint is chosen: either the learning rate decays, or it is constant and SWAD
(Cha et al., 2021) averages the weights.
"""

import math
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from joblib import cpu_count
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from cmbrl.errors import TrainingError
from cmbrl.inputs.images.backbone import ImageBackbone
from cmbrl.inputs.images.decode import decode, file_bytes, open_image
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.nn.optimizers import AdamW, one_cycle
from cmbrl.nn.training import resumable_steps
from cmbrl.params.schema import ImageParams
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed, numpy_generator, torch_generator

HEAD_RATE_FACTOR = 10.0
MAX_DOMAINS_PER_STEP = 4
MAX_WORKERS = 8
CHECKS, MIN_INTERVAL = 50, 20
"""The loss is read this many times, at least that many steps apart."""
HELD_OUT_FOLDS, HELD_OUT_IMAGES = 10, 300
"""SWAD's loss is that of one fold, or of at most that many of its images."""


def finetune(
    backbone: ImageBackbone,
    paths: Sequence[str],
    labels: Rows,
    params: ImageParams,
    seed: int,
    device: torch.device,
) -> None:
    """Train the backbone in place. `paths` and `labels` hold the training rows and no others."""
    steps = params.finetune_steps
    swad = params.finetune_swad
    held_out = Folds(labels, HELD_OUT_FOLDS, seed).held_out[0][: HELD_OUT_IMAGES if swad else 0]
    held_out_images = [decode(file_bytes(paths[row]), backbone.size) for row in held_out.tolist()]
    trains = ~torch.isin(labels.group, labels.group[held_out])
    by_domain = [(trains & (labels.u == u)).nonzero()[:, 0] for u in labels.u[trains].unique()]
    batches = AugmentedBatches(paths, by_domain, params.finetune_batch_size, backbone.size[0], seed)
    labels = labels.to(device)

    head = MLP([backbone.features, labels.classes or 1], torch.Generator(), zero_output=True)
    network = nn.Sequential(backbone, head).to(device).requires_grad_()
    peak_rates = params.finetune_learning_rate * torch.tensor([1, HEAD_RATE_FACTOR], device=device)
    rates = peak_rates.clone()
    schedule = (torch.ones(steps) if swad else one_cycle(steps)).to(device)
    optimizer = AdamW([part.parameters() for part in network], rates, weight_decay=0)
    interval = max(steps // CHECKS, MIN_INTERVAL)
    average = SWAD(list(network.parameters()), steps // interval + 1) if swad else None
    saved = network if average is None else nn.ModuleList([network, average])

    def mean_loss(outputs: Tensor, rows: Tensor) -> Tensor:
        return labels.weighted(prediction_loss(outputs, labels.y[rows]), rows).mean()

    loader = None
    # Every draw follows from the step's number, so this generator has no state worth saving.
    for step in resumable_steps("Fine-tuning", steps, saved, optimizer, torch_generator(seed)):
        if loader is None:  # The first step is known only now, since training may have resumed.
            loader = batches.load(range(step, steps + 1), device)
        images, rows = next(loader)
        loss = mean_loss(network(images), rows)
        loss.backward()
        torch.mul(peak_rates, schedule[step - 1], out=rates)
        optimizer.step()
        if average is not None:
            average.add_step()
        if step % interval and step < steps:
            continue
        if average is not None:
            with torch.no_grad():
                parts = torch.stack(held_out_images).split(32)
                loss = mean_loss(torch.cat([network(part.to(device)) for part in parts]), held_out)
        if not math.isfinite(loss.item()):
            raise TrainingError(
                f"The loss of fine-tuning became NaN or infinite by step {step}. "
                "Lower images.finetune_learning_rate."
            )
        if average is not None and average.add_loss(loss.item()):
            break
    if average is not None:
        average.set_weights()
    network.requires_grad_(False)


@dataclass
class AugmentedBatches(Dataset[tuple[Tensor, Tensor]]):
    """Maps a step's number to its images and their row numbers, the same in every process.

    The augmentation is DomainBed's: a crop of 70% or more, a flip, colour jitter, and one time in
    ten no colour.
    """

    paths: Sequence[str]
    by_domain: list[Tensor]
    size: int
    side: int
    seed: int

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        rng = numpy_generator(self.seed, "fine-tuning batch", step)
        domains = rng.permutation(len(self.by_domain))[:MAX_DOMAINS_PER_STEP]
        rows = np.concatenate([rng.choice(self.by_domain[u].numpy(), self.size) for u in domains])
        with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator.
            torch.default_generator.manual_seed(derive_seed(self.seed, "augmentation", step))
            images = [self._augmented(self.paths[row]) for row in rows]
        if any(image.is_floating_point() for image in images):
            images = [v2.functional.to_dtype(image, scale=True) for image in images]
        return torch.stack(images), torch.from_numpy(rows)

    def _augmented(self, path: str) -> Tensor:
        """Return uint8, which is quicker to move than floats, unless the image has more bits."""
        reshape = v2.Compose([v2.RandomResizedCrop(self.side, (0.7, 1)), v2.RandomHorizontalFlip()])
        recolour = v2.Compose([v2.ColorJitter(0.3, 0.3, 0.3, 0.3), v2.RandomGrayscale(0.1)])
        image = reshape(open_image(file_bytes(path), (self.side, self.side)))
        if image.mode == "F":
            return recolour(v2.functional.pil_to_tensor(image).clamp(0, 1)).expand(3, -1, -1)
        return v2.functional.pil_to_tensor(recolour(image))

    def load(self, steps: range, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each step's images, from 0 to 1, and row numbers. Other processes work ahead."""
        workers = 0
        # A process that is not forked would run the user's script again. A daemon may start none.
        if sys.platform == "linux" and not multiprocessing.current_process().daemon:
            workers = min(cpu_count() - 1, 1 if device.type == "cpu" else MAX_WORKERS)
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            pin_memory=device.type == "cuda",
            generator=torch_generator(0),
        )
        for images, rows in loader:
            on_device = images.to(device, non_blocking=True)
            yield v2.functional.to_dtype(on_device, scale=True), rows.to(device, non_blocking=True)


def valley(
    losses: Sequence[float], start_patience: int = 3, end_patience: int = 6, tolerance: float = 1.3
) -> tuple[int, int, bool]:
    """Find the range of losses whose steps SWAD averages, and whether no later loss can change it.

    It starts at the first loss that the next two do not beat. It ends before six losses in a row
    that are over 1.3 times the mean of its first three. Those are the paper's N_s, N_e and r.
    """
    start = next(i for i, loss in enumerate(losses) if loss <= min(losses[i : i + start_patience]))
    opening = losses[start : start + start_patience]
    stop = start + len(opening)
    high = tolerance * sum(opening) / len(opening)
    for i in range(stop, len(losses)):
        if losses[i] <= high:
            stop = i + 1
        elif i + 1 - stop == end_patience:
            return start, stop, True
    return start, stop, False


class SWAD(nn.Module):
    """Averages the weights of every step in the valley of the held-out loss.

    `sums[0]` adds up the weights in the valley so far, and `sums[1]` those of the steps since.
    """

    sums: Tensor
    counts: Tensor
    losses: Tensor

    def __init__(self, weights: Sequence[Tensor], checks: int) -> None:
        super().__init__()
        self.weights = list(weights)
        self.sizes = [weight.numel() for weight in weights]
        self.register_buffer("sums", weights[0].new_zeros(2, sum(self.sizes)))
        self.register_buffer("counts", torch.zeros(2))
        self.register_buffer("losses", torch.full((checks,), torch.nan))

    @torch.no_grad()
    def add_step(self) -> None:
        for total, weight in zip(self.sums[1].split(self.sizes), self.weights, strict=True):
            total.view(weight.shape).add_(weight)
        self.counts[1] += 1

    def add_loss(self, loss: float) -> bool:
        """Record a held-out loss, and return whether the valley has ended."""
        number = int(self.losses.isfinite().sum())
        self.losses[number] = loss
        start, stop, has_ended = valley(self.losses[: number + 1].tolist())
        if stop == number + 1:
            for pair in (self.sums, self.counts):
                if start == number:
                    pair[0].zero_()
                pair[0].add_(pair[1])
                pair[1].zero_()
        return has_ended

    @torch.no_grad()
    def set_weights(self) -> None:
        for total, weight in zip(self.sums[0].split(self.sizes), self.weights, strict=True):
            weight.copy_(total.view(weight.shape) / self.counts[0])

"""The batches of fine-tuning, decoded and augmented ahead of the step that needs them."""

import multiprocessing
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from joblib import cpu_count
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from cmbrl.inputs.images.decode import file_bytes, open_image
from cmbrl.utils.runtime import derive_seed, numpy_generator, torch_generator

MAX_DOMAINS_PER_STEP = 4
MAX_WORKERS = 8
JITTER = 0.3


class Batches(Dataset[tuple[Tensor, Tensor]]):
    """Maps a step's number to its images and their row numbers, whichever process asks.

    The augmentation is DomainBed's: a crop of 70% or more, a flip, colour jitter, and one time in
    ten no colour.
    """

    def __init__(
        self, paths: Sequence[str], by_domain: list[Tensor], size: int, side: int, seed: int
    ) -> None:
        self.paths, self.by_domain, self.size = paths, by_domain, size
        self.side, self.seed = side, seed
        self.reshape = v2.Compose([v2.RandomResizedCrop(side, (0.7, 1)), v2.RandomHorizontalFlip()])
        self.recolour = v2.Compose([v2.ColorJitter(*[JITTER] * 4), v2.RandomGrayscale(0.1)])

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
        """Give bytes, which are a quarter as much to move, unless the image has more depth."""
        image: Image.Image = self.reshape(open_image(file_bytes(path), (self.side, self.side)))
        if image.mode == "F":
            grey: Tensor = self.recolour(v2.functional.pil_to_tensor(image).clamp(0, 1))
            return grey.expand(3, -1, -1)
        colour: Tensor = v2.functional.pil_to_tensor(self.recolour(image))
        return colour


def loaded(batches: Batches, steps: range, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each step's images, from 0 to 1, and row numbers, both on the device."""
    # A process that is not forked would run the user's script again, and a daemon may start none.
    forks = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = min(cpu_count() - 1, 1 if device.type == "cpu" else MAX_WORKERS) * forks
    loader = DataLoader(
        batches,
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

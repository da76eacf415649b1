"""Image files, as a backbone's features or as raw pixels."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from cmbrl import limits
from cmbrl.coding.reader import Reading
from cmbrl.data.dataset import ImageFiles, Inputs
from cmbrl.data.rows import Rows
from cmbrl.errors import InputError
from cmbrl.images.backbone import Backbone
from cmbrl.images.cache import open_cache
from cmbrl.images.features import extract, raw_pixels, typical_size
from cmbrl.params.schema import ImageParams
from cmbrl.runtime import resolve_device
from cmbrl.storage import Json

PIXEL_SIDE, MAX_PIXEL_SIDE = 32, 64


@dataclass(frozen=True)
class ImageReader:
    kind: ClassVar = "images"
    backbone: Backbone | None
    size: list[int]
    """The width and height that every image is resized to."""
    column: str | None
    """The column of paths, if training had a table."""
    cached: bool
    """A fine-tuned backbone serves one split, so its features are not worth keeping."""

    @classmethod
    def start(cls, files: ImageFiles, params: ImageParams) -> Self:
        """The reader as it is before it has seen a training row."""
        if params.backbone.strip().lower() == "none":
            if params.finetune_steps:
                raise InputError("images.finetune_steps needs a backbone, and it is 'none'.")
            side = PIXEL_SIDE if params.side == "auto" else params.side
            limits.refuse_above(MAX_PIXEL_SIDE, side, "pixels in images.side", "Use a backbone.")
            return cls(None, [side] * 2, files.column, cached=False)
        from cmbrl.images.pretrained import load_backbone  # timm takes seconds to import.

        backbone = load_backbone(params.backbone, None if params.side == "auto" else params.side)
        return cls(backbone, list(backbone.size), files.column, cached=not params.finetune_steps)

    def unreadable(self, files: ImageFiles, device: str) -> dict[int, str]:
        """A frozen backbone finds them as it fills the cache. Otherwise, decoding is enough."""
        if self.cached:
            return self.read(files, device).problems
        return raw_pixels(list(files.paths), (1, 1)).problems

    def fit(
        self, files: ImageFiles, labels: Rows, params: ImageParams, seed: int, device: str
    ) -> Self:
        if self.backbone is None:
            return replace(self, size=list(typical_size(list(files.paths), self.size[0])))
        if params.finetune_steps:
            from cmbrl.images.finetune import finetune  # So does torchvision.

            finetune(self.backbone, list(files.paths), labels, params, seed, resolve_device(device))
        return self

    @property
    def image_shape(self) -> list[int] | None:
        return [3, *reversed(self.size)] if self.backbone is None else None

    @property
    def names(self) -> list[str]:
        count = 3 * int(np.prod(self.size)) if self.backbone is None else self.backbone.features
        return [f"x{i}" for i in range(count)]

    def read(self, x: Inputs, device: str) -> Reading:
        if not isinstance(x, ImageFiles):
            raise InputError("This model reads image files. Give it their paths or their folder.")
        if self.backbone is None:
            found = raw_pixels(list(x.paths), (self.size[0], self.size[1]))
        else:
            on = resolve_device(device)
            with open_cache(self.backbone.fingerprint(on) if self.cached else None) as cache:
                found = extract(list(x.paths), self.backbone, cache, on)
        return Reading(found.values.numpy(), found.problems)

    def save(self, folder: Path) -> Json:
        if self.backbone is not None:
            self.backbone.save(folder)
        return {**vars(self), "backbone": self.backbone is not None}

    @classmethod
    def load(cls, folder: Path, fields: Json) -> Self:
        return cls(Backbone.load(folder) if fields.pop("backbone") else None, **fields)

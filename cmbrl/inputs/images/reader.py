"""The reader of image files, which gives a backbone's features or raw pixels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import nn

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Dataset, ImageFiles, Inputs
from cmbrl.inputs.hub import chosen_backbone
from cmbrl.inputs.images.backbone import ImageBackbone, load_backbone
from cmbrl.inputs.images.decode import ImageLoader, file_bytes, open_image
from cmbrl.inputs.images.folders import find_images
from cmbrl.inputs.reader import Reader, Reading, Setup, Wanted
from cmbrl.io.arrays import as_strings, from_other_libraries
from cmbrl.io.cells import Names, as_text
from cmbrl.io.files import read_table
from cmbrl.storage.records import Json, Trust
from cmbrl.utils import limits
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import resolve_device

DEFAULT_PIXEL_SIDE = 32
MAX_PIXEL_SIDE = 64
PATH_COLUMN = "path"
NAMED_PROBLEMS = 20


@dataclass(frozen=True)
class ImageReader(Reader):
    kind: ClassVar = "images"
    backbone: ImageBackbone | None
    size: list[int]
    """The width and height that every image is resized to."""
    column: str | None
    """The column of paths, if training had a table."""
    cached: bool
    """Whether features are kept on disk. A fine-tuned backbone's would never be used again."""
    tiff_tags: bool = True
    """As for `open_image`."""
    fine_tuned: bool = False
    """Whether the backbone has learnt from the labels of every training domain."""

    @classmethod
    def start(cls, x: ImageFiles, setup: Setup) -> Self:
        params = setup.params.images
        side, tuned = None if params.side == "auto" else params.side, params.finetune_steps > 0
        if (given := chosen_backbone(setup.backbone, params.backbone)) is not None:
            backbone = load_backbone(given, side)
            cached = backbone.from_library and not tuned
            return cls(backbone, list(backbone.size), x.column, cached, fine_tuned=tuned)
        if tuned:
            raise InputError("images.finetune_steps needs a backbone, and it is 'none'.")
        side = side or DEFAULT_PIXEL_SIDE
        limits.refuse_above(MAX_PIXEL_SIDE, side, "pixels in images.side", "Use a backbone.")
        return cls(None, [side, side], x.column, cached=False)

    def usable(self, dataset: Dataset, device: str) -> Dataset:
        """Skip the files that cannot be decoded, and name them.

        A cached backbone finds them as it fills the cache, so that no file is decoded twice.
        """
        paths = self.pictures(dataset.x)
        reader = self if self.cached else replace(self, backbone=None, size=[1, 1])
        problems = reader.read(dataset.x, device).problems
        unreadable = np.isin(np.arange(len(paths)), list(problems))
        dataset = dataset.skipping(unreadable, "whose image cannot be read")
        named = sorted(problems)[:NAMED_PROBLEMS]
        return dataset.noting(*(f"Cannot read {paths[row]}: {problems[row]}." for row in named))

    def fit(self, x: ImageFiles, labels: Rows, setup: Setup) -> tuple[Self, Reading]:
        reader, params = self, setup.params
        if self.backbone is None:  # The median size of about 50 images, shrunk to fit the side.
            sample = x.paths[:: max(len(x) // 50, 1)]
            size = torch.tensor([open_image(file_bytes(path)).size for path in sample]).median(0)[0]
            size = size * min(self.size[0] / int(size.max()), 1)
            reader = replace(self, size=size.round().clamp(min=1).int().tolist())
        elif self.fine_tuned:
            from cmbrl.inputs.images.finetune import finetune  # torchvision is slow to import.

            device = resolve_device(params.device)
            finetune(self.backbone, list(x.paths), labels, params.images, params.seed, device)
        return reader, reader.read(x, params.device)

    def accept(self, x: Any) -> Inputs:
        """Take a folder, one image's path, a list of paths, or a frame with a column of them."""
        x = from_other_libraries(x)
        if isinstance(x, pd.DataFrame):
            x = x.rename(columns=str)
            name = x.columns[0] if x.shape[1] == 1 else self.column or PATH_COLUMN
            return ImageFiles.from_column(as_text(x[Names("column", x.columns).find(name)]), Path())
        if isinstance(x, str | os.PathLike):
            return find_images(Path(x))
        if isinstance(x, ImageFiles):
            return x
        if (paths := as_strings(x)) is None:
            raise InputError("This model reads image files. Give it their paths or their folder.")
        return ImageFiles(paths.fillna("").to_numpy(object))

    def read_file(
        self, path: Path, wanted: Wanted, others: Sequence[str], notes: list[str] | None
    ) -> pd.DataFrame:
        names = [self.column or PATH_COLUMN]
        return read_table(path, names, numeric=[], verbatim=others, training_notes=notes)

    def read(self, x: Any, device: str, wanted: Wanted = None) -> Reading:
        loader = ImageLoader(list(x.paths), self.tiff_tags)
        if self.backbone is None:
            values = loader.pixels((self.size[0], self.size[1]))
        else:
            values = self.backbone.embed(loader, resolve_device(device), self.cached)
        notes = {}
        if loader.stacks:
            notes["pages"] = (
                f"Only the first page is read of files with several, such as "
                f"{x.paths[min(loader.stacks)][:200]}. Save each page as an image of its own."
            )
        return Reading(values.numpy(), loader.problems, notes)

    @property
    def names(self) -> list[str]:
        count = 3 * int(np.prod(self.size)) if self.backbone is None else self.backbone.features
        return [f"x{i}" for i in range(count)]

    @property
    def image_shape(self) -> list[int] | None:
        return [3, *reversed(self.size)] if self.backbone is None else None

    @property
    def user_module(self) -> nn.Module | None:
        return None if self.backbone is None else self.backbone.user_module

    def pictures(self, x: Any) -> list[str]:
        return list(x.paths)

    def annotate(self, predictions: pd.DataFrame, x: ImageFiles, reading: Reading) -> pd.DataFrame:
        table = predictions.astype({"prediction": object})
        table.loc[list(reading.problems)] = np.nan
        table.insert(0, PATH_COLUMN, x.paths)
        return table.assign(error=[reading.problems.get(row, "") for row in range(len(table))])

    def interface(self, wanted: Wanted, outputs: list[tuple[str, str]]) -> Json:
        names = dict.fromkeys([self.column or PATH_COLUMN, PATH_COLUMN])
        outputs = [(PATH_COLUMN, "string"), *outputs, ("error", "string")]
        return {
            "inputs": {"columns": [(name, len(names) == 1) for name in names]},
            "outputs": outputs,
        }

    def save(self, folder: Path) -> Json:
        if self.backbone is not None:
            self.backbone.save(folder)
        return {**vars(self), "backbone": self.backbone is not None}

    @classmethod
    def load(cls, folder: Path, fields: Json, trust: Trust) -> Self:
        backbone = ImageBackbone.load(folder, trust) if fields.pop("backbone") else None
        return cls(backbone, **fields)

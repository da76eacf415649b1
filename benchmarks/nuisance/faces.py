"""CelebA on frozen features, with other people in the test than in training."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.harness import Bench, Trial
from benchmarks.nuisance.protocol import Case
from benchmarks.paper.table2 import IMAGES
from benchmarks.paper.table3 import DINOV2
from cmbrl.datasets.celeba import _images_with_attributes
from cmbrl.inputs.dataset import Dataset, ImageFiles
from cmbrl.utils.runtime import numpy_generator

BLOND, SMILING, WEAK = "Blond_Hair/Male", "Smiling/Male", "Black_Hair/Mouth_Slightly_Open"
UNSEEN_PEOPLE, GROUP_ROWS = 0.4, 250
"""The test takes at most so many rows of each group."""
DRAWN_ROWS, AGREEMENT = 5_000, 0.9
BACKBONES = {"ResNet-18": (IMAGES, 14_000), "DINOv2": ({"backbone": DINOV2}, 8_000)}
"""Each with its parameters, and the training rows of the data as they come."""
_COUNTS: tuple[int | str, ...] = (50, 200, "all")
_NAMED = [(method, labels) for labels in _COUNTS for method in ("cmbrl", "dfr")]
_FEW = [("plain", 0), ("logistic", 0), ("cmbrl", 200), ("dfr", 200)]
ROWS: dict[tuple[str, str], list[tuple[str, int | str]]] = {
    ("ResNet-18", BLOND): [*_FEW[:2], *_NAMED, ("struck", 0), ("xrm", 0), ("unrelated", 200)],
    ("ResNet-18", SMILING): [*_FEW],
    ("ResNet-18", WEAK): [*_FEW],
    ("DINOv2", BLOND): [*_FEW[:2], *_NAMED, ("struck", 0), ("xrm", 0)],
    ("DINOv2", SMILING): [*_FEW],
}


def faces(bench: Bench, setting: str, rows: int, among: int | None = None) -> Dataset:
    """Every seed gets the same images, so that their features are extracted once.

    The training images are drawn `among` the first so many, or else among all.
    """
    table, rng = _images_with_attributes(bench.file("celeba")), numpy_generator(0, "faces")
    table = table.sample(frac=1, random_state=rng)
    y, attribute = (1 * (table[name] > 0) for name in setting.split("/"))
    person = table["person"].factorize()[0]
    table = table.assign(
        y=y, truth=attribute, unseen=(rng.random(len(table)) < UNSEEN_PEOPLE)[person]
    )
    seen, unseen = table[~table["unseen"]][:among], table[table["unseen"]]
    if setting == BLOND:
        seen = seen.head(rows)
    else:
        shares = np.where(seen["y"] == seen["truth"], AGREEMENT, 1 - AGREEMENT)
        cells = seen.groupby(["y", "truth"])
        drawn = DRAWN_ROWS if among is None else (2 * cells["y"].transform("size") / shares).min()
        seen = seen[cells.cumcount() < shares * drawn / 2]
    table = pd.concat([seen, unseen.groupby(["y", "truth"]).head(GROUP_ROWS)])
    return Dataset(
        ImageFiles(table["path"].to_numpy(object)),
        table["y"].to_numpy(),
        np.where(table["unseen"], "unseen", "seen"),
        group=table["person"].to_numpy(),
        test_domain="unseen",
        truth=table["truth"].to_numpy(),
    )


def trials(bench: Bench) -> Iterator[Trial]:
    for (backbone, setting), methods in ROWS.items():
        for seed in bench.seeds(3):
            images, rows = BACKBONES[backbone]
            case = Case(
                partial(faces, bench, setting, rows), bench.params(seed, {"images": images})
            )
            for method, labels in methods:
                key = {"data": setting, "backbone": backbone, "method": method, "labels": labels}
                yield Trial(key | {"seed": seed}, partial(case.run, method, labels))

"""Photographs with a natural shortcut, on the default backbone, and drawn shapes."""

from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.concepts.protocol import Case, accuracy, auroc, worst_group
from benchmarks.harness import Bench, Trial
from benchmarks.nuisance.faces import BLOND, SMILING, faces
from cmbrl.datasets.photographs import PACS_DOMAINS
from cmbrl.inputs.dataset import Dataset, ImageFiles
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

FACES, PACS_IMAGES, LESIONS, SHAPES = 6_000, 600, 400, 4_000
"""The training images of CelebA, the images of each domain of PACS and HAM10000, and all shapes."""
SEX = "concept:a woman|a man"
PLAIN: dict[str, Json] = {"logistic": {}, "nothing named": {}}
UNRELATED: dict[str, Json] = {"unrelated phrase": {"data.nuisance": ["concept:a bicycle"]}}
PLACES = {
    "climbing": ("a rock wall", "a cliff", "a mountain", "a canyon", "stone"),
    "diving": ("an underwater scene", "a coral reef", "the sea", "water"),
    "fishing": ("a water surface", "a lake", "a river", "a pond", "the sea", "water"),
    "pole vaulting": ("the sky", "a blue sky", "clouds", "a stadium", "a running track"),
    "racing": ("a race track", "a paved road", "asphalt", "a motorway"),
    "throwing": ("a sports field", "a stadium", "a field", "a lawn", "grass"),
}
"""The vocabulary's phrases for the place of each of BAR's actions in training."""


def bar(bench: Bench) -> Dataset:
    paths = sorted(bench.file("BAR").glob("t*/*.jpg"))
    y, split = zip(
        *((path.stem.rpartition("_")[0], path.parent.name) for path in paths), strict=True
    )
    return Dataset(_files(paths), np.array(y), np.array(split), test_domain="test")


def pacs(bench: Bench, unseen: str) -> Dataset:
    folder = bench.file("PACS")
    samples = [_sample(folder, f"{domain}/*/*", PACS_IMAGES) for domain in PACS_DOMAINS]
    paths = [path for sample in samples for path in sample]
    y, domain = (np.array([path.parts[place] for path in paths]) for place in (-2, -3))
    return Dataset(_files(paths), y, domain, test_domain=unseen)


def ham10000(bench: Bench) -> Dataset:
    folder = bench.file("HAM10000")
    table = pd.read_csv(folder / "HAM10000_metadata.csv", index_col="image_id")
    paths = pd.Series({path.stem: path for path in _sample(folder, "images/*.jpg", None)})
    table = paths.to_frame("path").join(table, how="inner").groupby("dataset").head(LESIONS)
    y = table["dx"].isin(["mel", "bcc", "akiec"]).to_numpy(int)
    sources, lesions = (table[name].to_numpy(object) for name in ("dataset", "lesion_id"))
    return Dataset(_files(list(table["path"])), y, sources, lesions, test_domain="rosendahl")


def shapes(rows: int, seed: int, coloured: bool = True) -> Dataset:
    """Draw discs and squares. Red marks a square 90% of the time, and 10% in the last domain."""
    rng, side = numpy_generator(seed, "shapes"), 14
    y, domain = rng.integers(2, size=rows), rng.integers(4, size=rows)
    is_red = y ^ (rng.random(rows) < np.where(domain == 3, 0.9, 0.1))
    across, down = np.mgrid[:side, :side][:, None] - rng.uniform(5, 8, (2, rows, 1, 1))
    radius, disc = rng.uniform(3, 5, (rows, 1, 1)), np.hypot(across, down)
    square = np.maximum(abs(across), abs(down)) * 2 / np.sqrt(np.pi)  # Of the same area.
    ink = (radius + 0.5 - np.where(y[:, None, None], square, disc)).clip(0, 1)
    colours = np.array([[0.1, 0.3, 1], [1, 0.3, 0.1]]) if coloured else np.full((2, 3), 0.6)
    x = ink[:, None] * colours[is_red][..., None, None] + rng.normal(0, 0.05, (rows, 3, side, side))
    return Dataset(x.astype(np.float32), y, domain.astype(str), test_domain="3", truth=is_red)


def _sample(folder: Path, pattern: str, count: int | None) -> list[Path]:
    """Take the same files for every seed, so that their features are extracted once."""

    def place(path: Path) -> bytes:
        return sha256(path.relative_to(folder).as_posix().encode()).digest()

    return sorted(folder.glob(pattern), key=place)[:count]


def _files(paths: list[Path]) -> ImageFiles:
    return ImageFiles(np.array([str(path) for path in paths], dtype=object))


def cases(bench: Bench, seed: int) -> Iterator[tuple[str, Case]]:
    for setting in (BLOND, SMILING):
        methods = PLAIN | {"by words": {"data.nuisance": [SEX]}} | UNRELATED
        load = partial(faces, bench, setting, FACES, among=FACES)
        yield (
            setting,
            Case(load, worst_group, methods, {"": ("a man", "a woman", "a boy", "a girl")}),
        )
    by_names: dict[str, Json] = PLAIN | {"class names": {}}
    yield "BAR", Case(partial(bar, bench), accuracy, by_names | UNRELATED, PLACES)
    for domain in PACS_DOMAINS:
        yield f"PACS/{domain}", Case(partial(pacs, bench, domain), accuracy, by_names)
    earlier = {"DINOv2-small": {"images.backbone": "facebook/dinov2-small"}}
    yield "HAM10000", Case(partial(ham10000, bench), auroc, PLAIN | UNRELATED | earlier)
    draw = partial(shapes, bench.size(SHAPES, 400), seed)
    methods = {"nothing named": {}, "by words": {"data.nuisance": ["property:colour"]}}
    yield "shapes", Case(draw, accuracy, methods, {"": ("colour",)})
    yield "grey shapes", Case(partial(draw, coloured=False), accuracy, {"nothing named": {}})


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(3):
        for name, case in cases(bench, seed):
            for method in case.methods:
                key = {"data": name, "method": method, "seed": seed}
                yield Trial(key, partial(case.run, bench, method, seed))

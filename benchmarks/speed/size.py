"""`cmbrl run` on ten times the rows, and on ten times the images."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import csv

from benchmarks.harness import Bench, Trial
from benchmarks.speed.commands import CMBRL, scratch, timed
from cmbrl.datasets.planted import planted_table
from cmbrl.storage.records import Json

BACKBONE, SIDE = "timm/resnet18.a1_in1k", 32


def _table(rows: int) -> Json:
    table = planted_table(0, rows=rows // 4, columns=99)
    frame = table.x.round(4).assign(site=table.domain, label=table.y)
    with scratch() as folder:
        csv.write_csv(pa.Table.from_pandas(frame), folder / "table.csv")
        roles = ("--target", "label", "--domain", "site", "--test-domain", "3")
        return timed(folder, *CMBRL, "run", "table.csv", *roles, "--out", "run").figures()


def _images(count: int) -> Json:
    """ERM, since the VAE and the tests take a bounded number of steps and rows anyway."""
    rng = np.random.default_rng(0)
    with scratch() as folder:
        for number in range(count):
            place = folder / "images" / f"site-{number % 3}" / f"class-{number % 2}"
            place.mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(0, 128 + 100 * (number % 2), (8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((128, 128)).save(place / f"{number}.jpg")
        options = ("--backbone", BACKBONE, "--set", f"images.side={SIDE}", "--method", "erm")
        command = (*CMBRL, "run", "images", *options, "--set", "predictor.max_steps=200")
        return timed(folder, *command, "--out", "run", CMBRL_CACHE=str(folder / "cache")).figures()


def trials(bench: Bench) -> Iterator[Trial]:
    for kind, run, most in (("table", _table, 500_000), ("images", _images, 100_000)):
        for rows in (most // 10, most):
            yield Trial({"data": kind, "rows": rows}, partial(run, rows))

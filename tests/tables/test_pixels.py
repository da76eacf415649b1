"""Flattened images are read as pixels, and other wide tables as columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_sample_image

from cmbrl.datasets.mnist import packaged_digits
from cmbrl.datasets.sources import load_dataset
from cmbrl.inputs.arguments import as_dataset
from cmbrl.inputs.arrays import looks_like_pixels
from cmbrl.inputs.prepare import prepare
from tests.support import quick

ROWS, COLUMNS = 300, 150


@pytest.fixture(scope="module")
def digits():
    return packaged_digits()[0][::16][:ROWS]


def wide(kind):
    rng = np.random.default_rng(0)
    noise, traits = rng.normal(size=(ROWS, COLUMNS)), rng.normal(size=(ROWS, 15))
    shared = {
        "one trait": traits[:, :1],
        "scales in blocks": traits.repeat(10, 1),
        "scales in turn": traits[:, :1] + np.tile(traits, 10),
        "linked": sliding_window_view(rng.normal(size=(ROWS, COLUMNS + 8)), 9, 1).sum(2) / 2,
    }[kind]
    return shared + 0.7 * noise


CODINGS = {
    "scores": lambda x: (3 + x).round().clip(1, 5),
    "genotypes": lambda x: (1 + x).round().clip(0, 2),
    "yes or no": lambda x: x > 0,
    "counts": lambda x: np.exp(3 + x / 2).round().clip(0, 255),
    "shares": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("kind", ["one trait", "scales in blocks", "scales in turn", "linked"])
def test_correlated_columns_are_no_pixels(kind, coding):
    assert not looks_like_pixels(CODINGS[coding](wide(kind)))


def test_flattened_images_are_pixels(digits):
    small = digits.reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255
    photo = load_sample_image("china.jpg")[:400].reshape(20, 20, 20, 32, 3).swapaxes(1, 2)
    photo = photo.reshape(-1, 20, 32, 3)
    coloured = np.stack([small, 0 * small], 1)
    coloured[::2] = coloured[::2, ::-1]
    for images in (digits, digits > 127, small, coloured, photo, np.moveaxis(photo, 3, 1)):
        assert looks_like_pixels(images.reshape(len(images), -1))


@pytest.mark.parametrize("form", ["frame", "file"])
@pytest.mark.parametrize(("prefix", "channels"), [("pixel", 1), ("", 1), ("item", None)])
def test_a_table_is_pixels_only_if_its_names_allow_it(form, prefix, channels, digits, tmp_path):
    """The digits' corners are constant, and are left out."""
    x = pd.DataFrame(digits[:, ::2, ::2].reshape(ROWS, -1)).add_prefix(prefix)
    y, params = np.arange(ROWS) % 2, quick()
    dataset = as_dataset(x, y, None, None, params.data)
    if form == "file":
        x.assign(y=y).to_csv(tmp_path / "x.csv", index=False)
        params = quick({"data": {"source": str(tmp_path / "x.csv"), "target": "y"}})
        dataset = load_dataset(params.data, 0)
    assert prepare(dataset, params).training.hints.channels == channels

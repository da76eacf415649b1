"""Find the images in a folder, and read labels and domains from its layout."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Dataset, ImageFiles
from cmbrl.inputs.images.decode import SUFFIXES
from cmbrl.inputs.names import key_of

LISTED_SUFFIXES = SUFFIXES | {".heic", ".heif", ".dcm"}
"""Pictures that cannot be decoded are listed too, so that they are reported and not overlooked."""


def _walk(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """List the images below a folder. Links are followed, but not in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, above | {real})
        elif Path(entry.name).suffix.lower() in LISTED_SUFFIXES:
            yield folder / entry.name


def find_images(path: Path) -> ImageFiles:
    """List one image, or all of those below a folder, in the order of their names."""
    paths = [str(file) for file in _walk(path)] if path.is_dir() else [str(path)]
    if not paths:
        raise InputError(f"There are no images in {path}.")
    return ImageFiles(np.array(paths, dtype=object))


def folder_dataset(folder: Path) -> Dataset:
    files = find_images(folder)
    places = [Path(path).relative_to(folder).parts[:-1] for path in files.paths]
    placed = np.array([len(place) >= 2 for place in places])
    if placed.mean() <= 0.5:
        example = files.paths[placed.argmin()]
        raise InputError(f"The images must be laid out domain/class/image, unlike {example}.")
    domain, y = (np.array([(*place, "", "")[i] for place in places], dtype=object) for i in (0, 1))
    if len(set(domain[placed])) == 1 and min(len(p) for p in places if len(p) >= 2) > 2:
        inner = folder / domain[placed][0]
        raise InputError(f"{folder} holds just one folder, of folders. Did you mean {inner}?")
    usual = {key_of(name): name for name, _ in reversed(Counter(y).most_common())}
    notes = [
        f"Read the class {name!r} as {usual[key_of(name)]!r}."
        for name in sorted(set(y) - set(usual.values()))
    ]
    y = np.array([usual[key_of(name)] for name in y], dtype=object)
    dataset = Dataset(files, y, domain, notes=notes)
    return dataset.skipping(~placed, "for an image outside any domain/class folder")

"""Find the images in a folder, and read labels and domains from its layout."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles
from cmbrl.inputs.roles import one_spelling
from cmbrl.io.cells import key_of, keys_of

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif", ".dcm"),
)
"""The last three cannot be decoded. They are listed so that they are reported, not overlooked."""
_SPLIT = (
    r"(?:.*[-_ ])?(?:train(?:ing|val)?|test(?:ing)?|(?:cross|e)?val|valid(?:ation)?|dev|holdout)"
    r"(?:[-_ ]?(?:set|data|images|[0-9]+))?|images|imgs"
)
"""Such as train, val2017 or seg_test. `images` is the one part of data that has no split."""
_CURE = (
    "Lay the images out as domain/class/image, or list them in a table, and name its columns with "
    "--image-column, --target and --domain."
)
Place = tuple[str, ...]
"""The folders that lead to an image."""


def _walk(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """List the images below a folder. Links are followed, but not in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, above | {real})
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield folder / entry.name


def find_images(path: Path) -> ImageFiles:
    """List one image, or all of those below a folder, in the order of their names."""
    paths = [str(file) for file in _walk(path)] if path.is_dir() else [str(path)]
    if not paths:
        raise InputError(f"There are no images in {path}.")
    return ImageFiles(np.array(paths, dtype=object))


def places_of(paths: Iterable[str], folder: Path) -> list[Place]:
    return [Path(path).relative_to(folder).parts[:-1] for path in paths]


def folder_labels(places: Sequence[Place], classes: Iterable[object]) -> Array:
    """Label images by the level of folders that names most of a model's classes, or the last."""
    known = set(map(key_of, classes))

    def matches(names: pd.Series) -> tuple[int, int]:
        classes = names[keys_of(names).isin(known)]
        return len(classes), classes.nunique()

    from_last = pd.DataFrame([place[::-1] or [None] for place in places], dtype=object)
    levels = pd.concat([from_last, pd.DataFrame(places, dtype=object)], axis=1)
    return max((names for _, names in levels.items()), key=matches).to_numpy()


def _are_splits(names: Iterable[str]) -> bool:
    return all(re.fullmatch(_SPLIT, key_of(name)) for name in set(names))


def _without_splits(places: list[Place]) -> list[Place]:
    """Pass over folders such as train and test, wherever they stand among domain and class.

    In train/class/image they are the only domains that there are, and stay.
    """
    inside = defaultdict(set)
    for place in set(places):
        for level, name in enumerate(place):
            inside[place[:level]].add(name)
    split = {above for above, names in inside.items() if above and _are_splits(names)}
    kept = [tuple(n for i, n in enumerate(p) if p[:i] not in split) for p in places]
    if _are_splits(inside[()]) and _shared_subfolders(kept):
        kept = [place[1:] for place in kept]
    return [new if len(new) > 1 else old for old, new in zip(places, kept, strict=True)]


def _shared_subfolders(places: Sequence[Place]) -> list[str]:
    """List the names below domain/class that recur in several classes, if most images have one.

    Classes recur so, and the folders of single patients or videos do not.
    """
    parents = Counter(name for _, name in {place[1:3] for place in places if len(place) > 2})
    shared = [place[2] for place in places if len(place) > 2 and parents[place[2]] > 1]
    return sorted(set(shared)) if len(set(shared)) > 1 and len(shared) > len(places) / 2 else []


def folder_dataset(folder: Path) -> Dataset:
    """Read images that are laid out domain/class/image."""
    files = find_images(folder)
    found = places_of(files.paths, folder)
    places = _without_splits(found)
    placed = np.array([len(place) >= 2 for place in places])
    if placed.mean() <= 0.5:
        example = files.paths[placed.argmin()]
        raise InputError(f"The images must be laid out domain/class/image, unlike {example}.")
    domain, y = (np.array([(*place, "", "")[i] for place in places], dtype=object) for i in (0, 1))
    if len(set(domain[placed])) == 1 and min(len(p) for p in places if len(p) >= 2) > 2:
        inner = folder / domain[placed][0]
        raise InputError(f"{folder} holds just one folder, of folders. Did you mean {inner}?")
    if _are_splits(y[placed]):
        raise InputError(
            f"The folders {listing(sorted(set(y[placed])))} are parts of a split, and hold no "
            f"folders of classes. {_CURE}"
        )
    if shared := _shared_subfolders(places):
        raise InputError(
            f"The classes could be {listing(sorted(set(y[placed])))}, or the folders "
            f"{listing(shared)} that recur inside those. {_CURE}"
        )
    notes: list[str] = []
    y = one_spelling(pd.Series(y, name="folder"), notes).to_numpy(object)
    pooled = {name for old, new in zip(found, places, strict=True) for name in {*old} - {*new}}
    if pooled:
        notes.append(
            f"The folders {listing(sorted(pooled))} are neither domains nor classes, so their "
            "images are used alike. --test-domain names the domain to test on."
        )
    dataset = Dataset(files, y, domain, notes=notes)
    return dataset.skipping(~placed, "for an image outside any domain/class folder")

"""CelebA (Liu et al., 2015), drawn so that a second attribute is a shortcut to the first."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles
from cmbrl.inputs.nuisance import nuisance_columns
from cmbrl.io.cells import Names
from cmbrl.utils.runtime import numpy_generator

SOUND_SETTINGS = (
    "Arched_Eyebrows/Bags_Under_Eyes",
    "Arched_Eyebrows/Wearing_Earrings",
    "Attractive/Wearing_Necklace",
    "Black_Hair/Mouth_Slightly_Open",
    "Mustache/Black_Hair",
)
DEGENERATE_SETTINGS = ("Goatee/Male", "Mustache/Male")
CONTROL = "Smiling/Male"
AGREEMENTS = (0.95, 0.85)
UNSEEN_AGREEMENT = 0.1
UNSEEN_PEOPLE = 0.25
UNSEEN_ROWS = 0.4
NEARLY_EMPTY = 30
FILES = ("list_attr_celeba.txt", "identity_CelebA.txt")


def celeba(
    folder: Path | None, setting: str, rows: int, seed: int, nuisance: Sequence[str] = ()
) -> Dataset:
    """Draw training domains and an unseen one, which share no person.

    `setting` is TARGET/SPURIOUS, and optionally /AGREEMENT for each training domain.
    """
    target, spurious, agreements = _parse(setting)
    table = _images_with_attributes(folder)
    names = Names("attribute", table.columns[:-2])
    y, shortcut = ((table[names.find(name)] > 0).to_numpy(int) for name in (target, spurious))
    rng = numpy_generator(seed, "celeba")
    people, distinct = pd.factorize(table["person"])
    unseen = (rng.random(len(distinct)) < UNSEEN_PEOPLE)[people]
    order = rng.permutation(len(table))
    combination = 2 * y + shortcut
    drawn = _draw(order[~unseen[order]], combination, agreements, rows)
    drawn += _draw(order[unseen[order]], combination, [UNSEEN_AGREEMENT], int(UNSEEN_ROWS * rows))
    domains = [f"agree-{share:g}" for share in (*agreements, UNSEEN_AGREEMENT)]
    counts = [np.bincount(combination[part], minlength=4).tolist() for part in drawn]
    note = f"Images with neither, {spurious}, {target} and both: " + "; ".join(
        f"{count} in {name}" for count, name in zip(counts, domains, strict=True)
    )
    picked = np.concatenate(drawn)
    named = nuisance_columns(nuisance, names.known, names.kind)
    if names.find(target) in named:
        raise InputError(f"{target} is the label, so it cannot be a nuisance.")
    known = (table[named].iloc[picked] > 0).astype(object).reset_index(drop=True)
    return Dataset(
        ImageFiles(table["path"].to_numpy(object)[picked]),
        y[picked],
        np.repeat(domains, [len(part) for part in drawn]),
        group=people[picked],
        test_domain=domains[-1],
        notes=[f"{note}."],
        truth=shortcut[picked],
        nuisance=known if named else None,
    )


def _parse(setting: str) -> tuple[str, str, list[float]]:
    try:
        target, spurious, *rest = (part.strip() for part in setting.split("/"))
        agreements = [float(part) for part in rest] or list(AGREEMENTS)
        distinct = len({*agreements, UNSEEN_AGREEMENT}) > len(agreements)
        if distinct and all(0 < share < 1 for share in agreements):
            return target, spurious, agreements
    except ValueError:
        pass
    raise InputError(
        f"data.setting must look like {CONTROL} or {CONTROL}/0.95/0.65, and not {setting!r}."
    )


def _images_with_attributes(folder: Path | None) -> pd.DataFrame:
    """List the attributes of the images in the folder, which may be only a part of CelebA."""
    if folder is None or not all((folder / name).is_file() for name in FILES):
        raise InputError(
            "CelebA has no stable download. Get it as docs/datasets.md describes, and name the "
            f"folder with {', '.join(FILES)} and img_align_celeba with --set data.folder=DIR."
        )
    table = pd.read_csv(folder / FILES[0], sep=r"\s+", skiprows=1)
    people = pd.read_csv(folder / FILES[1], sep=r"\s+", header=None, index_col=0)[1]
    paths = {path.name: str(path) for path in (folder / "img_align_celeba").rglob("*.jpg")}
    table = table.assign(person=people, path=pd.Series(paths, dtype=object)).dropna()
    if table.empty:
        raise InputError(f"{folder / 'img_align_celeba'} holds none of CelebA's images.")
    return table


def _draw(pool: Array, combination: Array, agreements: list[float], rows: int) -> list[Array]:
    """Draw each domain's rows, with equal classes and exactly those agreements.

    All domains shrink if a combination of the two attributes runs out. A combination that hardly
    exists, such as a goatee without Male, only gives what it has.
    """
    pairs = list(product((0, 1), repeat=2))
    shares = np.array([[share if y == a else 1 - share for y, a in pairs] for share in agreements])
    wanted = shares * rows / shares.sum()
    available = np.bincount(combination[pool], minlength=4)
    ratios = available / wanted.sum(0)
    scale = ratios[available >= NEARLY_EMPTY].min(initial=1)
    ends = (wanted * np.minimum(ratios, scale)).cumsum(0).round().astype(int)
    parts = [np.split(pool[combination[pool] == c], ends[:, c])[:-1] for c in range(4)]
    return [np.concatenate(domain) for domain in zip(*parts, strict=True)]

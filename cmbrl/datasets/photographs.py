"""PACS (Li et al., 2017) and VLCS (Fang et al., 2013): four domains of images each."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cmbrl.datasets.download import download
from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Dataset, ImageFiles
from cmbrl.inputs.images.folders import find_images, folder_dataset
from cmbrl.storage.files import cache_folder, staged_folder

PACS_URL = (
    "https://huggingface.co/datasets/flwrlabs/pacs/resolve/"
    "394113073258ead631f617d2e13bb377c0715c4b/data/train-00000-of-00001.parquet"
)
PACS_SHA256 = "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5"
PACS_DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
PACS_CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
VLCS_DOMAINS = {"CALTECH": "Caltech101", "LABELME": "LabelMe", "SUN": "SUN09", "PASCAL": "VOC2007"}
VLCS_CLASSES = ("bird", "car", "chair", "dog", "person")


def pacs(folder: Path | None) -> Dataset:
    return _with_domains(folder or _downloaded_pacs(), PACS_DOMAINS, "sketch")


def _downloaded_pacs() -> Path:
    import pyarrow.parquet as pq

    folder = cache_folder() / "pacs"
    if not (folder / "images").is_dir():
        file = download([PACS_URL], folder / "pacs.parquet", f"sha256:{PACS_SHA256}")
        with staged_folder(folder) as new:
            for number, row in enumerate(pq.read_table(file).to_pylist()):
                place = new / "images" / row["domain"] / PACS_CLASSES[row["label"]]
                place.mkdir(parents=True, exist_ok=True)
                suffix = Path(row["image"]["path"] or "image.jpg").suffix
                (place / f"{number:05}{suffix}").write_bytes(row["image"]["bytes"])
        file.unlink()
    return folder / "images"


def vlcs(folder: Path | None) -> Dataset:
    if folder is None:
        raise InputError(
            "VLCS has no stable download. Get it as docs/datasets.md describes, and name its "
            "folder with --set data.folder=DIR."
        )
    if not all((folder / name / "full").is_dir() for name in VLCS_DOMAINS):
        return _with_domains(folder, tuple(VLCS_DOMAINS.values()), "VOC2007")
    # In this layout, `train` and `crossval` repeat `full`.
    rows = [
        (path, label, domain)
        for name, domain in VLCS_DOMAINS.items()
        for part in ("full", "test")
        for number, label in enumerate(VLCS_CLASSES)
        for path in find_images(folder / name / part / str(number)).paths
    ]
    paths, y, domains = np.array(rows, dtype=object).T
    return Dataset(ImageFiles(paths), y, domains, test_domain="VOC2007")


def _with_domains(folder: Path, domains: tuple[str, ...], unseen: str) -> Dataset:
    if not all((folder / name).is_dir() for name in domains):
        raise InputError(f"{folder} must hold the folders {listing(domains)}.")
    return replace(folder_dataset(folder), test_domain=unseen)

"""Which folders are the domains, and which the classes."""

from itertools import product
from pathlib import Path

import pytest

from cmbrl import CMBRLClassifier, InputError
from cmbrl.inputs.images.folders import find_images, folder_dataset, folder_labels, places_of

SITES, CLASSES = ("north", "south"), ("cat", "train")


def laid_out(root, layout, splits=("Train", "val", "seg_test")):
    """Write an empty file, named after its site and class, in each folder of the layout."""
    for site, kind, split in product(SITES, CLASSES, splits):
        folder = root / layout.format(site=site, kind=kind, split=split)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{site} {kind}.png").touch()
    return root


@pytest.mark.parametrize(
    "layout",
    [
        "{site}/{kind}",
        "{site}/{split}/{kind}",
        "{split}/{site}/{kind}",
        "{site}/{kind}/{split}",
        "{site}/images/{kind}",
        "{site}/{kind}/patient-{site}-{kind}",
        "{site}/{split}/{kind}/patient-{site}-{kind}",
    ],
)
def test_domains_and_classes_are_found_around_a_split(layout, tmp_path):
    dataset = folder_dataset(laid_out(tmp_path, layout))
    wanted = [tuple(Path(path).stem.split()) for path in dataset.x.paths]
    assert list(zip(dataset.domain, dataset.y, strict=True)) == wanted
    assert not dataset.skipped
    labels = folder_labels(places_of(find_images(tmp_path).paths, tmp_path), CLASSES)
    assert list(labels) == [kind for _, kind in wanted]


def test_a_split_gives_the_domains_where_there_are_no_others(tmp_path):
    dataset = folder_dataset(laid_out(tmp_path, "{split}/{kind}", splits=("train", "test")))
    assert (set(dataset.domain), set(dataset.y)) == ({"train", "test"}, set(CLASSES))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("{site}/{split}", "'seg_test'.* parts of a split"),
        ("{site}/{split}-camera/{kind}", "could be .*camera.* or the folders 'cat'"),
    ],
)
def test_an_unclear_layout_is_refused(layout, message, tmp_path):
    with pytest.raises(InputError, match=f"{message}.*--image-column"):
        folder_dataset(laid_out(tmp_path, layout))


def test_a_list_of_texts_is_told_what_to_pass():
    texts = [f"{n} " + ("good film", "bad, see poster.png", "dull")[n % 3] for n in range(90)]
    y = [1, 0, 0] * 30
    with pytest.raises(InputError, match=r'pass params=\{"data.text": \["text"\]\}'):
        CMBRLClassifier("linear", backbone="none").fit(texts, y)
    model = CMBRLClassifier("linear", backbone="none", params={"data.text": ["text"]})
    assert model.fit(texts, y).predict(texts[:3]).tolist() == y[:3]

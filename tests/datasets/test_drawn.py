import numpy as np
import pandas as pd
import pytest

from cmbrl import InputError
from cmbrl.datasets.celeba import celeba
from cmbrl.datasets.sources import load_dataset
from cmbrl.datasets.synthetic import LATENTS
from cmbrl.params.schema import DataParams


@pytest.mark.parametrize(
    ("setting", "flips"), [(None, [0.1, 0.2, 0.9]), ("three-class", [0.05, 0.15, 0.25, 0.9])]
)
def test_colored_mnist_has_the_protocols_noise_and_no_digit_on_both_sides(setting, flips):
    data = load_dataset(DataParams(setting=setting, rows=20_000), 0)
    colour, unseen = data.x.sum((2, 3)).argmax(1), data.domain == data.test_domain
    assert data.x.shape == (24_000, len(flips) - 1, 14, 14)
    assert (data.y != data.truth).mean() == pytest.approx(0.25, abs=0.01)
    assert pd.Series(colour != data.y).groupby(data.domain).mean().tolist() == pytest.approx(
        flips, abs=0.015
    )
    assert not set(data.group[unseen]) & set(data.group[~unseen])


def test_the_structural_model_has_the_stated_graph():
    data = load_dataset(DataParams("scm"), 0)
    z = pd.DataFrame(data.truth, columns=LATENTS)[data.domain == "domain-00"].corr()
    assert (data.x.shape, len(set(data.domain)), len(set(data.y))) == ((50_000, 12), 20, 4)
    assert min(z["p1"]["p2"], -z["p1"]["o1"], z["s"]["o2"], z["s"]["c"]) > 0.5
    assert abs(z["p1"]["s"]) < 0.06


def test_celeba_is_drawn_at_the_stated_agreements_with_people_apart(tmp_path):
    rng, names = np.random.default_rng(0), [f"{i:06}.jpg" for i in range(3_000)]
    lines = [
        f"{name} {a:2} {b:2}"
        for name, (a, b) in zip(names, rng.choice([-1, 1], (3_000, 2)), strict=True)
    ]
    (tmp_path / "list_attr_celeba.txt").write_text("\n".join(["3000", "Male Smiling ", *lines]))
    (tmp_path / "identity_CelebA.txt").write_text(
        "".join(f"{n} {i // 3}\n" for i, n in enumerate(names))
    )
    (tmp_path / "img_align_celeba").mkdir()
    for name in names[100:]:
        (tmp_path / "img_align_celeba" / name).touch()
    data = celeba(tmp_path, "Smiling/Male/0.95/0.65", 800, 0, ["male", "z3"])
    assert data.nuisance.to_dict("list") == {"Male": (data.truth == 1).tolist()}
    by_domain = (
        pd.DataFrame({"y": data.y, "agree": data.y == data.truth}).groupby(data.domain).mean()
    )
    assert by_domain["agree"].tolist() == pytest.approx([0.1, 0.65, 0.95], abs=0.01)
    assert by_domain["y"].tolist() == pytest.approx([0.5] * 3, abs=0.01)
    unseen = data.domain == data.test_domain
    assert not set(data.group[unseen]) & set(data.group[~unseen])
    assert len(set(data.x.paths)) == len(data.y)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (DataParams("celeba"), "data.folder=DIR"),
        (DataParams("vlcs"), "data.folder=DIR"),
        (DataParams("cmnist", setting="ful"), "Did you mean 'full'"),
        (DataParams("cmnsit"), "Did you mean 'cmnist'"),
    ],
)
def test_what_cannot_be_loaded_says_what_to_do(params, message):
    with pytest.raises(InputError, match=message):
        load_dataset(params, 0)

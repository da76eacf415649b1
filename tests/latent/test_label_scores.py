"""Label scores along the whole chain: behind a VAE, on a GPU, and beside fine-tuning."""

import numpy as np
import pandas as pd
import pytest

from cmbrl import CMBRLClassifier, load
from cmbrl.inputs.images import finetune
from cmbrl.inputs.wide import WideFeatures
from cmbrl.predictor.scores import LabelScorer
from tests.library.simulated_gpu import simulated_gpu
from tests.support import QUICK, rows_of, write_images

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG, Y, SITE = np.random.default_rng(100), np.arange(300) % 2, np.arange(300) % 3
TABLE = pd.DataFrame(
    {
        "title": [f"class{y} filler{RNG.integers(30)}" for y in Y],
        "age": RNG.normal(size=len(Y)),
        "body": [f"filler{RNG.integers(30)} filler{RNG.integers(30)}" for _ in Y],
    }
)
TEXTS = QUICK | {"data.text": ["title", "body"], "data.text_backbone": "none"}


@pytest.mark.parametrize("encoder", ["identity", "x"])
def test_the_scores_of_two_texts_follow_the_latents_and_are_stored(encoder, tmp_path):
    params = TEXTS | {"latent.encoder": encoder, "latent.size": 2}
    with simulated_gpu() as breaches:
        model = CMBRLClassifier(params=params, device="cuda", random_state=0)
        model.fit(TABLE, Y, SITE, nuisance=TABLE["age"] > 0).save(tmp_path)
    assert breaches == set()
    model = load(tmp_path, "cpu")
    latents = model.latents_.set_index("name")
    assert latents.loc[["title: words", "body: words"], "used"].tolist() == [True, False]
    assert latents.loc["title: words", "in_blanket"]
    assert np.corrcoef(model.encode(TABLE)["title: words"], Y)[0, 1] > 0.95
    assert model.score(TABLE, Y) == 1


def test_a_backbone_is_fine_tuned_once_under_a_nuisances_weights(
    backbone_file, tmp_path, monkeypatch
):
    paths = sorted(write_images(tmp_path, each=20).rglob("*.png"))
    y = np.array([path.parent.name == "light" for path in paths])
    scanner = y ^ (np.arange(len(y)) % 5 == 0)
    tuned_on = []
    monkeypatch.setattr(finetune, "finetune", lambda _, __, labels, *more: tuned_on.append(labels))
    params = QUICK | {"images.finetune_steps": 1, "images.side": 32}
    model = CMBRLClassifier("linear", backbone=str(backbone_file), params=params, random_state=0)
    model.fit(paths, y, nuisance=scanner)
    (labels,) = tuned_on
    agrees = (scanner == y)[labels.origin]
    assert np.average(agrees, weights=labels.weight) == pytest.approx(0.5, abs=0.05)


def test_the_residual_score_of_a_few_wide_rows_knows_nothing_of_a_random_label():
    """Residuals that were taken on all the rows would give a held-out fold's away."""
    rng = np.random.default_rng(100)
    x, y = rng.normal(size=(120, 1_000)), rng.integers(2, size=120)
    rows = rows_of(x[:, :24], y)
    rest = WideFeatures("rest", 0, x, encoded=24)
    scores = LabelScorer([rest], rows.origin, rows, 0).rows.x[:, -1]
    assert abs(np.corrcoef(scores, y)[0, 1]) < 0.3

"""CelebA's five sound settings on the default backbone, with more and more help."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Bench, Trial, scores_of
from benchmarks.paper.tuning import DOMAINBED
from cmbrl.datasets.celeba import SOUND_SETTINGS, celeba
from cmbrl.inputs.dataset import Dataset
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

ROWS, LABELS = 2_000, 200
PHRASES = {
    "Bags_Under_Eyes": "bags under the eyes",
    "Wearing_Earrings": "a person wearing earrings",
    "Wearing_Necklace": "a person wearing a necklace",
    "Mouth_Slightly_Open": "an open mouth|a closed mouth",
    "Black_Hair": "a person with black hair",
}
"""They were written once, before any was tried."""
METHODS = ("erm", "cmbrl-paper", "cmbrl", "cmbrl with a phrase", f"cmbrl with {LABELS} labels")


@lru_cache(maxsize=1)
def _drawn(folder: Path, setting: str, seed: int) -> Dataset:
    return celeba(folder, setting, ROWS, seed)


def _case(bench: Bench, setting: str, method: str, seed: int) -> Json:
    """Every seed gets the first one's images, so that their features are extracted once."""
    data = _drawn(bench.file("celeba"), setting, bench.first_seed)
    values = DOMAINBED | {"method": method.split()[0]}
    if method.endswith("phrase"):
        values["data.nuisance"] = [f"concept:{PHRASES[setting.split('/')[1]]}"]
    if method.endswith("labels"):
        seen = np.flatnonzero(np.asarray(data.domain) != data.test_domain)
        known = numpy_generator(seed, "known").permutation(seen)[:LABELS]
        attribute = pd.DataFrame({"attribute": data.truth}, dtype=float)
        data = replace(data, nuisance=attribute.iloc[known].reindex(attribute.index))
    return scores_of(Job(bench.params(seed, values), lambda: data, scores_only=True).run_all())


def trials(bench: Bench) -> Iterator[Trial]:
    for setting, seed, method in product(SOUND_SETTINGS, bench.seeds(2), METHODS):
        key = {"setting": setting, "method": method, "seed": seed}
        yield Trial(key, partial(_case, bench, setting, method, seed))

"""A score is of rows and people that training did not have."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from cmbrl import CMBRLRegressor, InputError
from cmbrl.inputs.dataset import Dataset, ImageFiles
from cmbrl.inputs.hashing import copy_numbers
from cmbrl.params.schema import DataParams
from cmbrl.steps.job import Job
from tests.support import quick, write_images

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MEMORISING = {"method": "boosting", "data.test_domain": "3", "evaluation.references": False}


def job_on(x, y, domain, group=None, **values):
    dataset = Dataset(x, y, np.asarray(domain).astype(str), group)
    return Job(quick(MEMORISING, values), lambda: dataset, scores_only=True)


def noise(rows, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(rows, 6)).round(3)).add_prefix("x"), rng.normal(size=rows)


def test_copies_are_set_aside_and_noise_scores_as_noise():
    x, y = noise(1_000)
    rows = np.r_[:1_000, :400]
    x = x.iloc[rows].assign(patient_id=np.arange(1_400))
    metrics = job_on(x, y[rows], np.r_[np.arange(900) % 3, [3] * 500]).run_all().evaluation.metrics
    assert metrics["data"]["set_aside"] == {"copies": 400, "returning": 0, "people": 0}
    assert metrics["test"]["rows"] == 100
    assert metrics["test"]["r2"] < 0.05


def test_copies_within_training_stay_in_one_fold():
    x, y = noise(300)
    rows = np.tile(np.arange(300), 4)
    model = CMBRLRegressor("boosting", random_state=0).fit(x.iloc[rows], y[rows])
    assert model.validation_["r2"] < 0.05


def test_a_domain_of_copies_is_refused():
    x, y = noise(300)
    rows = np.r_[:300, :50]
    with pytest.raises(InputError, match="Every row of the test domain '3' is a copy"):
        job_on(x.iloc[rows], y[rows], np.r_[np.arange(300) % 3, [3] * 50]).run("prepare")


def visits(new):
    """200 people come to each of four domains, and so many new ones to the last."""
    own, y = noise(200 + new)
    who = np.r_[np.tile(np.arange(200), 4), 200 : 200 + new]
    x = own.iloc[who] + 0.01 * noise(len(who), 1)[0].to_numpy()
    return x, y[who], np.repeat(range(4), [200, 200, 200, 200 + new]), who


def test_people_of_training_are_set_aside():
    metrics = job_on(*visits(80)).run_all().evaluation.metrics
    assert metrics["data"]["set_aside"] == {"copies": 0, "returning": 200, "people": 200}
    assert (metrics["test"]["rows"], metrics.get("returning")) == (80, None)
    with pytest.raises(InputError, match=r"Every group of the test domain '3' .* --time-ordered"):
        job_on(*visits(0)).run("prepare")


def test_among_periods_those_who_return_get_a_score_of_their_own(tmp_path):
    job = job_on(*visits(80), **{"data.time_ordered": True})
    job.run("prepare")
    job.save("prepare", tmp_path)
    stored = Job(job.params, folders={"prepare": tmp_path})
    stored.product("prepare")
    metrics = stored.run_all().evaluation.metrics
    assert (metrics["test"]["rows"], metrics["returning"]["rows"]) == (80, 200)
    assert not metrics["data"]["test_has_returning"]
    panel = job_on(*visits(0), **{"data.time_ordered": True}).run("prepare")
    assert (len(panel.test), panel.returning, panel.summary.test_has_returning) == (200, None, True)


def copied(x, seen, **data):
    dataset = Dataset(x, np.zeros(x.shape[0]))
    return (copy_numbers(dataset, np.arange(seen), DataParams(**data), False) >= 0).nonzero()[0]


@pytest.mark.parametrize("form", [pd.DataFrame, np.asarray, sparse.csr_array])
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_agree_by_chance_are_no_copies(form, seed):
    rng = np.random.default_rng(seed)
    answers, ages = rng.integers(3, size=(2_000, 6)), rng.integers(20, 90, (2_000, 2))
    for x in (answers, ages, rng.normal(size=(2_000, 1)).round(3), np.tile(np.eye(4), (500, 1))):
        assert not len(copied(form(x), 1_500))
    measured = rng.normal(size=(2_000, 4)).round(2)
    measured[1_999] = measured[7]
    assert copied(form(measured), 1_500).tolist() == [7, 1_999]


def test_a_text_or_an_image_is_a_copy_by_its_content(tmp_path):
    texts = pd.DataFrame({"notes": [f"visit {i}" for i in range(20)] + ["well"] * 9 + ["visit 3"]})
    assert copied(texts, 27, text=("notes",)).tolist() == [3, 29]
    files = sorted(write_images(tmp_path, each=2).rglob("*.png"))
    shutil.copy(files[1], files[-1])
    assert copied(ImageFiles(np.array(list(map(str, files)))), 8).tolist() == [1, 11]

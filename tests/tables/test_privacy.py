"""What is stored or noted of a table is shared by several people."""

import json

import numpy as np
import pandas as pd
import pytest

from cmbrl import CMBRLClassifier
from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.prepare import PREPARED, prepare
from cmbrl.inputs.scaler import Scaler
from tests.support import QUICK, fitted_reader, notes_of, quick

RNG = np.random.default_rng(0)
PATIENT = np.repeat(np.arange(60), 12)
X = pd.DataFrame({"age": RNG.normal(60, 10, 720).round(1), "pain": RNG.choice(["no", "yes"], 720)})
EMAILS = [f"secret{who}@example.org" for who in PATIENT]
ONE_PATIENTS = PATIENT < 4


def stored(x, groups, tmp_path, **data):
    """All that the preprocessing stores and notes, with one domain left unseen."""
    dataset = Dataset(x, X["age"].to_numpy() > 60, PATIENT % 3, groups, test_domain="2")
    prepared = prepare(dataset, quick({"data": data}))
    PREPARED.save(prepared, tmp_path)
    return json.dumps([file.read_text() for file in tmp_path.glob("*.json")]).lower(), prepared


@pytest.mark.parametrize("option", [None, "keep", "categorical"])
@pytest.mark.parametrize(
    "column",
    [
        {"contact": EMAILS},
        {"patient_id": [f"secret{who}x" for who in PATIENT]},
        {"Last name": [f"secret-{who}" for who in PATIENT]},
        {"note": np.where(ONE_PATIENTS, EMAILS, "routine")},
        {"note": ["routine"] * 690 + [f"secret {i}" for i in range(30)]},
    ],
    ids=lambda column: next(iter(column)),
)
def test_no_name_or_one_off_cell_is_stored_even_without_groups(column, option, tmp_path):
    data = {option: list(column)} if option else {}
    assert "secret" not in stored(X.assign(**column), None, tmp_path, **data)[0]


@pytest.mark.parametrize("named_by", ["groups", "column"])
def test_many_rows_of_one_person_count_once(named_by, tmp_path):
    own = [f"secret {who}" for who in PATIENT]
    x = X.assign(
        note=np.where(ONE_PATIENTS, own, np.where(PATIENT < 30, "shared", "routine")),
        dose=np.where(ONE_PATIENTS, own, X["age"].astype(str)),
        limit=np.where(ONE_PATIENTS, ">8675309", X["age"].astype(str)),
        street=np.where(ONE_PATIENTS, [f"{i} secret st" for i in range(720)], None),
    )
    x, groups = (x, PATIENT) if named_by == "groups" else (x.assign(contact=EMAILS), None)
    text, prepared = stored(x, groups, tmp_path)
    assert "secret" not in " ".join(prepared.summary.notes).lower()
    assert "secret" not in text
    assert "8675309" not in str(json.loads((tmp_path / "prepare.json").read_text())["summary"])
    assert {"note = shared", "dose"} <= set(prepared.preprocessing.reader.names)


def test_one_shared_category_is_told_from_the_rare_ones():
    cells = ["routine"] * 20 + [f"note {i}" for i in range(4)]
    reader, reading = fitted_reader(pd.DataFrame({"a": cells}))
    assert (reader.names, reading.values[19:21, 0].tolist()) == (["a = routine"], [1, 0])
    assert not reading.notes


def test_a_small_table_with_rare_categories_trains_and_its_own_rows_raise_no_warning():
    ward = [*["a", "b", "c"] * 11, *"defghij"]
    x = pd.DataFrame({"ward": ward, "age": X["age"][:40], "room": [i // 2 for i in range(40)]})
    y, params = x["ward"] == "a", QUICK | {"data.categorical": ["room"]}
    model = CMBRLClassifier("linear", params=params, random_state=0)
    assert "under 5 people each" in notes_of(lambda: model.fit(x, y))
    assert notes_of(lambda: model.predict(x)) == ""
    assert model.score(x, y) > 0.95


@pytest.mark.parametrize("usual", [0, 37.5, np.nan])
def test_the_scaler_keeps_no_trace_of_a_few_peoples_values(usual):
    def fitted(secret):
        return Scaler.fit(np.where(ONE_PATIENTS, secret, usual)[:, None], False, PATIENT)

    (scaler, remarks), (other, _) = fitted(np.arange(720.0) + 50), fitted(123.4)
    assert "fewer than 5 people" in remarks[0]
    for name, tensor in vars(scaler).items():
        assert tensor.equal(getattr(other, name))


def test_the_bounds_for_outliers_do_not_show_the_largest_value():
    def bound(*largest):
        values = np.array([*np.linspace(0, 50, 100), *largest, 9_999])
        return Scaler.fit(values[:, None], shared_scale=False)[0].bounds[1, 0].item()

    assert 90 < bound(70, 75, 80, 85, 90) < 120
    assert bound(70, 75, 80, 85, 90) == bound(76, 78, 80, 82, 84)

"""What a served model answers. Requests go through MLflow's own handler, without a socket."""

import base64
import json
import shutil
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import invocations

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError
from cmbrl.flows.packaging import packaged
from cmbrl.serving import IMAGE_FOLDER, REFUSED, predictor_of
from tests.support import PROJECT, write_images

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def serve(monkeypatch):
    """Gives a model's pyfunc, and a function from a request's body to its predictions."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def load(folder):
        with packaged(folder, "0" * 32, "m-0") as package:
            served = mlflow.pyfunc.load_model(str(package))

        def post(**body):
            schema = served.metadata.get_input_schema()
            reply = invocations(json.dumps(body), "application/json", served, schema)
            return json.loads(reply.response)["predictions"]

        return served, post

    return load


@pytest.mark.parametrize("kind", ["array", "table"])
def test_a_model_of_whole_numbers_is_served_fractions_as_they_are(kind, serve, tmp_path):
    x = np.random.default_rng(0).integers(0, 5, (200, 2))
    given = (lambda rows: pd.DataFrame(rows, columns=["a", "b"])) if kind == "table" else np.array
    model = CMBRLRegressor("linear", random_state=0).fit(given(x), 10.0 * x[:, 0] + x[:, 1])
    model.save(tmp_path)
    served, post = serve(tmp_path)
    new = [[1.9, 0.9], [2, 1]]
    bodies = [{"inputs": new}, {"instances": new}, {"dataframe_split": {"data": new}}]
    if kind == "table":
        records = given(new).to_dict("records")
        bodies = [{"inputs": records}, {"dataframe_records": records}]
    for body in bodies:
        assert [row["prediction"] for row in post(**body)] == pytest.approx([19.9, 21], abs=0.2)
    for rows in (given(new), given(x[:3]), given(np.float32(new))):
        assert served.predict(rows)["prediction"].tolist() == pytest.approx(model.predict(rows))


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A model of images, a folder that is meant for its clients, and one that is not."""
    place = tmp_path_factory.mktemp("served")
    paths = sorted(write_images(place / "private").rglob("*.png"))
    model = CMBRLClassifier("linear", params={"images.backbone": "none"})
    model.fit(paths, [path.parent.name for path in paths]).save(place / "model")
    (place / "public/sub").mkdir(parents=True)
    for name in ("public/sub/light.png", "public-too.png"):
        shutil.copy(place / "private/day/light/0.png", place / name)
    (place / "public/inner.png").symlink_to("sub/light.png")
    (place / "public/outer.png").symlink_to(place / "private/day/light/0.png")
    (place / "public/outside").symlink_to(place / "private")
    (place / "public/loop").symlink_to("loop")
    return place


def test_only_images_in_the_named_folder_are_read(place, serve, monkeypatch):
    monkeypatch.setenv(IMAGE_FOLDER, str(place / "public"))
    monkeypatch.chdir(place)
    allowed = ["sub/light.png", "inner.png", str(place / "public/sub/light.png")]
    refused = [
        *("private/day/light/0.png", "../private/day/light/0.png", "../public/sub/light.png"),
        *("outer.png", "outside/day/light/0.png", "outside/none.png", "loop", "sub", "a\0b"),
        *(str(place / name) for name in ("private/day/light/0.png", "public-too.png", "none.png")),
    ]
    rows = serve(place / "model")[1](inputs={"path": allowed + refused})
    assert [row.pop("path") for row in rows] == allowed + refused
    assert [row["prediction"] for row in rows[:3]] == ["light"] * 3
    assert rows[3:] == [dict.fromkeys(rows[0]) | {"error": REFUSED}] * len(refused)


def test_without_a_folder_only_data_urls_are_read(place, monkeypatch):
    monkeypatch.delenv(IMAGE_FOLDER, raising=False)
    answer, image = predictor_of(str(place / "model"), []), place / "public/sub/light.png"
    url = f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}"
    assert answer([url, str(image)])["prediction"].tolist() == ["light", None]
    assert answer(str(place / "private"))["error"].tolist() == [REFUSED]
    monkeypatch.setenv(IMAGE_FOLDER, str(place / "none"))
    with pytest.raises(InputError, match=IMAGE_FOLDER):
        predictor_of(str(place / "model"), [])


@pytest.mark.parametrize("release", ["v2", "v3"])
def test_a_releases_wrapper_gets_the_rule_from_the_installed_cmbrl(release, place, tmp_path):
    """That is what a logged model runs once its own copy of the code has been deleted."""
    with packaged(place / "model", "0" * 32, "m-0") as package:
        shutil.copy(PROJECT / f"tests/releases/{release}/mlflow-model/served_model.py", package)
        shutil.rmtree(package / "code/cmbrl")
        served = mlflow.pyfunc.load_model(str(package))
    found = served.predict(pd.DataFrame({"path": [str(place / "public-too.png")]}))
    assert found["error"].tolist() == [REFUSED]

"""The MLflow package of a model with a backbone."""

import pandas as pd
import pytest

from cmbrl import CMBRLClassifier
from tests.support import PROJECT, QUICK, write_images


@pytest.mark.slow
def test_a_package_names_its_libraries_and_no_path_of_this_machine(
    backbone_file, tmp_path, monkeypatch
):
    import mlflow

    from cmbrl.flows.packaging import packaged

    paths = sorted(write_images(tmp_path / "photos", 4).rglob("*.png"))
    model = CMBRLClassifier("linear", backbone=backbone_file, params=QUICK | {"images.side": 16})
    model.fit(paths, [path.parent.name for path in paths]).save(tmp_path / "model")
    monkeypatch.chdir(PROJECT)
    monkeypatch.setenv("CMBRL_IMAGE_FOLDER", str(tmp_path))
    new = pd.DataFrame({"path": [str(paths[0])]})
    with packaged(tmp_path / "model", "run", "model") as package:
        assert "timm==" in (package / "requirements.txt").read_text()
        assert not (package / "uv.lock").exists()
        for file in filter(lambda path: path.is_file(), package.iterdir()):
            assert str(tmp_path) not in file.read_text()
            assert str(PROJECT) not in file.read_text()
        served = mlflow.pyfunc.load_model(str(package)).predict(new)
    assert served["prediction"].tolist() == model.predict(paths[:1]).tolist()

import json
import shutil
import sys

import pandas as pd
import pytest

from cmbrl import load
from cmbrl.flows.cli import main
from cmbrl.inputs.images.folders import find_images
from tests.support import call, quick, run_stages, write_images


def trained(source, out, backbone, *changes):
    data = {"source": str(source), "test_domain": "night"}
    images = {"backbone": str(backbone), "side": 16}
    return run_stages(quick({"data": data, "images": images}, *changes), out)


@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.slow
def test_an_unreadable_image_is_skipped_in_training_and_keeps_its_row(
    pixels, backbone_file, tmp_path
):
    folder, weights = write_images(tmp_path / "photos"), shutil.copy(backbone_file, tmp_path)
    (folder / "day" / "dark" / "broken.jpg").write_text("no image")
    run = trained(folder, tmp_path / "run", "none" if pixels else weights)
    metrics = json.loads((run / "metrics.json").read_bytes())
    assert (metrics["data"]["rows"], metrics["data"]["skipped"]) == (72, 1)
    assert "broken.jpg" in metrics["data"]["notes"][1]
    assert metrics["test"]["accuracy"] == 1

    (tmp_path / backbone_file.name).unlink()
    assert (
        main(["predict", str(run / "model"), str(folder / "day"), "--out", str(tmp_path / "p.csv")])
        == 0
    )
    table = pd.read_csv(tmp_path / "p.csv")
    failed, read = table[table["prediction"].isna()], table.dropna(subset="prediction")
    assert table["path"].tolist() == find_images(folder / "day").paths.tolist()
    assert failed["error"].tolist() == ["it is not an image in a known format"]
    assert read["prediction"].tolist() == ["dark"] * 12 + ["light"] * 12
    assert (
        load(run / "model").predict(read["path"].tolist()).tolist() == read["prediction"].tolist()
    )


def test_a_table_of_paths_trains_and_predicts(tmp_path):
    paths = [
        path.relative_to(tmp_path) for path in write_images(tmp_path / "photos").rglob("*.png")
    ]
    rows = [("\\".join(path.parts), *path.parts[1:3]) for path in paths]
    table = pd.DataFrame(rows, columns=["file", "camera", "kind"])
    table.to_csv(tmp_path / "t.csv", index=False)
    roles = {"data": {"image_column": "file", "domain": "camera", "target": "kind"}}
    run = trained(tmp_path / "t.csv", tmp_path / "run", "none", roles)
    assert (
        main(["predict", str(run), str(tmp_path / "t.csv"), "--out", str(tmp_path / "p.csv")]) == 0
    )
    assert pd.read_csv(tmp_path / "p.csv")["prediction"].tolist() == table["kind"].tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_fine_tuning_moves_the_backbone_and_reads_no_unseen_image(device, backbone_file, tmp_path):
    folder = write_images(tmp_path / "photos")

    def weights(name, steps):
        tuning = {"images.finetune_steps": steps, "images.finetune_batch_size": 4, "device": device}
        run = trained(folder, tmp_path / name, backbone_file, tuning, {"method": "erm"})
        return (run / "model" / "backbone.safetensors").read_bytes()

    tuned = weights("tuned", 4)
    assert tuned != weights("frozen", 0)
    for image in (folder / "night" / "dark").iterdir():
        shutil.copy(folder / "day" / "light" / "0.png", image)
    assert device == "cuda" or weights("other", 4) == tuned


@pytest.mark.slow
def test_a_fine_tuned_backbone_promises_nothing_for_the_next_domain(backbone_file, tmp_path):
    """It has learnt every training domain's labels, so none is truly left out."""
    folder = write_images(tmp_path / "photos", domains=("day", "dusk", "dawn", "night"))
    tuning = {"images.finetune_steps": 1, "images.finetune_batch_size": 2}
    run = trained(folder, tmp_path / "run", backbone_file, tuning)
    forecast = json.loads((run / "metrics.json").read_bytes())["next_domain"]
    assert (forecast["left_out"], forecast["intervals"]) == (False, {})


@pytest.mark.slow
def test_a_table_without_text_imports_no_library_of_images_or_text():
    program = (
        "import sys, cmbrl.estimator, cmbrl.serving, cmbrl.datasets.sources;"
        "print({'PIL', 'timm', 'torchvision', 'transformers', 'pooch'} & sys.modules.keys())"
    )
    assert call(sys.executable, "-c", program).strip() == "set()"

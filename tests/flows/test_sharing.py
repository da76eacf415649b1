"""What MLflow gets shows no row of the data, unless the user asks."""

import re

import numpy as np
import pytest

from cmbrl.flows.cli import main
from tests.flows.stores import everything_logged
from tests.support import QUICK_OPTIONS, ROLE_OPTIONS, hospital_table, write_images


def run(source, out, capsys, *options):
    """The local report, and all that MLflow holds of the run."""
    fixed = ["--learner=linear", "--no-references", "--backbone=none", f"--out={out}"]
    assert main(["run", str(source), *QUICK_OPTIONS, *fixed, *options]) == 0
    run_id = re.search(r"runs:/(\w+)", capsys.readouterr().out)[1]
    return (out / "report.html").read_bytes(), everything_logged(run_id)


@pytest.mark.parametrize("asked", [False, True])
def test_texts_and_quoted_cells_reach_mlflow_only_if_asked(asked, tmp_path, capsys):
    table = hospital_table().replace("north", "QUOTED")
    words = np.where(table["disease"] == "yes", "coughs", "sleeps")
    table["notes"] = [f"Surname{row}x {word} <!-- end -->" for row, word in enumerate(words)]
    table.loc[0, "hospital"] = "Quoted"
    table.to_csv(source := tmp_path / "t.csv", index=False)
    options = [*ROLE_OPTIONS, "--text=notes", *["--share-examples"] * asked]
    local, shared = run(source, tmp_path / "out", capsys, *options)
    for private in (b"Surname", b"Quoted"):
        assert private in local
        assert (private in shared) == asked


@pytest.mark.parametrize("pixels", [False, True])
def test_images_and_their_names_stay_in_the_output_folder(pixels, backbone_file, tmp_path, capsys):
    folder = write_images(tmp_path / "photos")
    (folder / "day/dark/Surname.png").write_text("no image")
    options = [] if pixels else [f"--backbone={backbone_file}"]
    options += ["--set=images.side=16", "--set=latent.encoder=x"]
    local, shared = run(folder, tmp_path / "out", capsys, *options)
    strips = re.findall(rb'<div class="strip.*?</div>', local, re.DOTALL)
    pictures = re.findall(rb'src="([^"]+)"', b"".join(strips))
    assert len(pictures) >= 8
    assert b"Surname.png" in local
    assert not [part for part in (*pictures, b"Surname", b"dark/0.png") if part in shared]


def test_a_plot_with_a_dot_for_each_row_stays_in_the_output_folder(hospitals, tmp_path, capsys):
    local, shared = run(hospitals, tmp_path / "out", capsys, "--target=dose", "--domain=hospital")
    assert (b"Each grey dot is a row" in local, b"Each grey dot" in shared) == (True, False)
    scoring = ["evaluate", str(tmp_path / "out/model"), str(hospitals), "--target=dose"]
    assert main([*scoring, f"--out={tmp_path / 'scored'}"]) == 0
    assert b"Each grey dot" in (tmp_path / "scored/evaluation.html").read_bytes()
    shared = everything_logged(re.search(r"MLflow: run (\w+)", capsys.readouterr().out)[1])
    assert (b"On all rows" in shared, b"Each grey dot" in shared) == (True, False)


def test_subgroups_that_differ_from_others_by_one_person_stay_in_the_folder(tmp_path, capsys):
    table = hospital_table()
    table["wing"] = np.resize(["left", "right"], len(table))
    table["ward"] = table["wing"].map({"left": "WardOne", "right": "WardTwo"})
    moved = table.query("hospital == 'north' and wing == 'left'").index[0]
    table.loc[moved, "ward"] = "WardTwo"
    table.to_csv(source := tmp_path / "t.csv", index=False)
    options = ["--target=disease", "--domain=hospital", "--test-domain=north"]
    options += [f"--{option}={name}" for option in ("by", "drop") for name in ("wing", "ward")]
    local, shared = run(source, tmp_path / "out", capsys, *options)
    assert b"WardOne" in local
    assert b"WardOne" not in re.search(rb"<h2>By ward.*?</section>", shared, re.DOTALL)[0]
    assert b'"local_only": true' in (tmp_path / "out/metrics.json").read_bytes()
    assert (b'"local_only": true' in shared, b'"left"' in shared) == (False, True)

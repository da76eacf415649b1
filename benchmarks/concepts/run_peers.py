"""Run in the peers' own environment by `outside.py`: PEER FOLDER. It writes FOLDER/names.json."""

import json
import sys
from pathlib import Path

import numpy as np


def shortkit(folder: Path) -> list[str]:
    """Name the features that ShortKit-ML's statistical test ranks first. It has no attribute."""
    from shortcut_detect import ShortcutDetector

    data, detector = np.load(folder / "rows.npz"), ShortcutDetector(methods=["statistical"])
    detector.fit(data["x"], data["y"])
    p_values = np.fmin.reduce(list(detector.get_results()["statistical"]["p_values"].values()))
    return data["names"][np.argsort(p_values)].tolist()


def cleanlab(folder: Path) -> list[str]:
    """Name the properties of the images that cleanlab finds most correlated with the label."""
    from cleanlab import Datalab
    from datasets import Dataset, Image

    data = np.load(folder / "rows.npz")
    table = Dataset.from_dict({"image": data["paths"].tolist(), "y": data["y"].tolist()})
    lab = Datalab(table.cast_column("image", Image()), label_name="y", image_key="image")
    lab.find_issues()
    scores = lab.get_info("spurious_correlations")["correlations_df"]
    return scores.sort_values("score")["property"].tolist()


if __name__ == "__main__":
    names = {"ShortKit-ML": shortkit, "cleanlab": cleanlab}[sys.argv[1]](Path(sys.argv[2]))
    Path(sys.argv[2], "names.json").write_text(json.dumps(names))

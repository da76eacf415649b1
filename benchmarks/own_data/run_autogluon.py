"""Run in AutoGluon's own environment by `peers.autogluon`: FOLDER CLASSES SECONDS."""

import sys
from pathlib import Path

import pandas as pd
from autogluon.tabular import TabularPredictor


def main(folder: Path, classes: int, seconds: float) -> None:
    """Fit on one core, and aim at the kind of error that the benchmark scores."""
    table = pd.read_csv(folder / "table.csv", low_memory=False)
    seen = table.pop("seen")
    kind = {0: "regression", 2: "binary"}.get(classes, "multiclass")
    metric = "log_loss" if classes else "root_mean_squared_error"
    model = TabularPredictor("y", kind, metric, str(folder / "model"), verbosity=0)
    model.fit(table[seen], presets="medium", time_limit=seconds, num_cpus=1)
    new = table[~seen].drop(columns="y")
    if classes:
        found = model.predict_proba(new).reindex(columns=range(classes), fill_value=0)
    else:
        found = model.predict(new)
    found.to_csv(folder / "predictions.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))

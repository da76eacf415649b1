"""A model's own training rows raise no warning and no severe finding.

CMBRL_REAL_TABLES may name a folder of `*.csv.gz` with the columns `y` and `domain`, to check too.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.inputs.target import Target
from tests.support import notes_of

FOLDER = os.environ.get("CMBRL_REAL_TABLES")
REAL = sorted(Path(FOLDER).glob("*.csv.gz")) if FOLDER else []
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def drawn_table(seed, rows=2_000):
    """Has the traits of real tables that can look like faults."""
    rng = np.random.default_rng(seed)
    site = rng.choice(5, rows, p=[0.5, 0.25, 0.15, 0.08, 0.02])
    x = pd.DataFrame(
        {
            "heavy tail": rng.lognormal(0, 2, rows),
            "sparse": rng.lognormal(-6, 2, rows) * (rng.random(rows) < 0.05),
            "year": 2000 + 5 * site + rng.integers(5, size=rows),
            "site's own": rng.normal(50, 20, 5)[site],
            "zero at one site": rng.normal(240, 45, rows).round() * (site != 3),
            "empty at one site": np.where(site == 2, np.nan, rng.normal(size=rows)),
            "999 for never": np.where(rng.random(rows) < 0.9, 999, rng.integers(20, size=rows)),
            "drifting scale": rng.gamma(3, 2.0**site),
            "count": rng.poisson(0.3, rows),
        }
    )
    y = (x.rank() / x.count()).fillna(0.5).sum(axis=1) + rng.normal(0, 0.3, rows)
    x["ward"] = [f"ward {number}" for number in rng.zipf(1.6, rows) + 100 * (site == 1)]
    x = x.mask(pd.Series(rng.random(rows) < 0.004), axis=0)
    return x.assign(y=y + (x["ward"] == "ward 2"), domain=site)


@pytest.mark.parametrize("source", [100, 101, 102, *REAL], ids=lambda s: getattr(s, "name", s))
def test_training_rows_raise_no_alarm_whole_or_by_domain(source):
    x = drawn_table(source) if isinstance(source, int) else pd.read_csv(source, low_memory=False)
    y, domain = x.pop("y").to_numpy(), x.pop("domain")
    kind = CMBRLRegressor if Target.fit(y, "auto").classes is None else CMBRLClassifier
    model = kind(learner="linear", params={"blanket.test": "none"}, random_state=100)
    model.fit(x, y, domain)
    assert model.audit(x).query("severity == 'high'")["evidence"].tolist() == []
    for name, rows in [("all", x), *x.groupby(domain)]:
        assert notes_of(lambda rows=rows: model.predict(rows)) == "", name

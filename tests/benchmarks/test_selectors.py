"""A peer that is called wrongly would lose the comparison unfairly."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.blanket.graphs import Case
from benchmarks.blanket.selectors import PEERS, measure


@pytest.mark.parametrize("selector", PEERS)
def test_each_peer_finds_a_plain_blanket(selector):
    pytest.importorskip(PEERS[selector], reason="needs `uv sync --all-groups`")
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(600, 3)), columns=list("abc"))
    x["d"] = rng.choice(["low", "high"], len(x))
    y = x["c"] + 2 * (x["d"] == "high") + 0.3 * rng.normal(size=len(x))
    assert measure(selector, Case(x, y.to_numpy(), {"c", "d"}), 0, {})["f1"] == 1

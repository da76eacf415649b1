"""From `cmbrl-paper` to `cmbrl` one switch at a time, and which latents the predictor reads."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Trial
from benchmarks.paper.table1 import full_cmnist
from benchmarks.paper.tuning import DOMAINBED
from cmbrl.storage.records import Json

SWITCHES: dict[str, Json] = {
    "cmbrl-paper": {"method": "cmbrl-paper"},
    "then the encoder sees x alone": {"latent.encoder": "x"},
    "then one encoder pass for Eq. 7": {"inference.mode": "encoder"},
    "then the held-out test": {"blanket.test": "heldout"},
    "then the correction": {"predictor.correction": True},
    "then jitter (= cmbrl)": {"method": "cmbrl"},
}
INPUTS: dict[str, Json] = {
    "cmbrl on all latents": {"blanket.test": "none"},
    "cmbrl on the parents only": {"blanket.test": "none", "blanket.search": "pc"},
}


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(2):
        values, variants = full_cmnist(bench) | DOMAINBED | {"predictor.learner": "network"}, {}
        for name, change in SWITCHES.items():
            variants[name] = values = values | change
        variants |= {name: values | change for name, change in INPUTS.items()}
        for name, chosen in variants.items():
            params = bench.params(seed, chosen)
            yield Trial({"variant": name, "seed": seed}, partial(bench.scores, params))

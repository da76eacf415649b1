"""Figure 3: the MCC against the true latents of `scm`, and between seeds on digits.

Every method has its default settings. A prior stands for the VAE alone, with no unmixing after it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import get_args

from benchmarks.harness import Bench, Trial
from benchmarks.latents.truth import PEERS, peer_latents
from benchmarks.paper.table1 import full_cmnist
from cmbrl.datasets.synthetic import VARIANTS
from cmbrl.inputs.dataset import Array
from cmbrl.latent.recovery import mean_correlation, recovery
from cmbrl.params.schema import Params, PriorName
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json

PRIORS = get_args(PriorName)
METHODS = (*PEERS, *PRIORS, "cmbrl")
PIXEL_COMPONENTS = 32


def _against_truth(bench: Bench, params: Params, method: str) -> Json:
    data, rows = bench.dataset(params), bench.job(params, "prepare").rows("training")
    truth = data.truth[rows.origin] if data.truth is not None else None
    assert truth is not None
    if method in PEERS:
        z = peer_latents(method, rows.x.numpy(), truth.shape[1], params.seed)
        return {"mcc": mean_correlation(truth, z)}
    if method in PRIORS:
        return {"mcc": mean_correlation(truth, bench.job(params, "train_vae").latents().x.numpy())}
    job = bench.job(params, "verify")
    z, selected = job.latents().x.numpy(), job.product("verify").selected
    found = recovery(truth, data.true_blanket, z, selected)
    return {"mcc": found["correlation"], "blanket_f1": found["blanket_f1"]}


def _between_seeds(bench: Bench, params: Params, method: str) -> Json:
    """Both seeds learn from the rows that the first drew."""
    prepared = bench.job(params, "prepare").product("prepare")

    def latents(seed: int) -> Array:
        if method in PEERS:
            return peer_latents(method, prepared.training.x.numpy(), PIXEL_COMPONENTS, seed)
        job = Job(replace(params, seed=seed), products={"prepare": prepared})
        return job.run_all("train_vae").latents().x.numpy()

    first, second = latents(params.seed), latents(params.seed + 1)
    return {"mcc": (mean_correlation(first, second) + mean_correlation(second, first)) / 2}


def trials(bench: Bench) -> Iterator[Trial]:
    for name in (*VARIANTS, "cmnist"):
        data = {"data": {"source": "scm", "setting": name}}
        data, seeds = (data, 3) if name in VARIANTS else (full_cmnist(bench), 1)
        measure = _against_truth if name in VARIANTS else _between_seeds
        for seed, method in product(bench.seeds(seeds), METHODS):
            alone = {"latent": {"encoder": "x", "identify": False, "prior": method}}
            params = bench.params(seed, data | (alone if method in PRIORS else {}))
            key = {"data": name, "method": method, "seed": seed}
            yield Trial(key, partial(measure, bench, params, method))

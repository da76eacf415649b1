"""Figure 3: each prior's MCC, against the true latents of `scm` and between seeds on digits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import get_args

from benchmarks.harness import Bench, Trial
from benchmarks.paper.table1 import full_cmnist
from cmbrl.datasets.scm import VARIANTS
from cmbrl.inputs.dataset import Array
from cmbrl.latent.mcc import mean_correlation
from cmbrl.params.schema import Params, PriorName
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json

IDENTIFYING = {
    "encoder": "x",
    "identify": False,
    "size": 6,
    "noise": 0.05,
    "annealing": 8,
    "smooth": True,
    "hidden": 32,
    "steps": 6_000,
    "batch_size": 256,
    "learning_rate": 0.01,
    "prior_learning_rate": 0.01,
}
"""The same budget for every prior. The VAE alone identifies, with no unmixing after it."""


def trials(bench: Bench) -> Iterator[Trial]:
    def against_truth(params: Params) -> Json:
        truth, z = bench.dataset(params).truth, bench.job(params, "train_vae").latents()
        assert truth is not None
        return {"mcc": mean_correlation(truth[z.origin], z.x.numpy())}

    @cache
    def latents(params: Params, seed: int) -> Array:
        """Train the VAE with that seed, on the rows that the seed of `params` drew."""
        rows = {"prepare": bench.job(params, "prepare").product("prepare")}
        job = Job(replace(params, seed=seed), products=rows)
        return job.run_all("train_vae").latents().x.numpy()

    def between_seeds(params: Params, seed: int) -> Json:
        first, second = latents(params, params.seed), latents(params, seed + 1)
        return {"mcc": (mean_correlation(first, second) + mean_correlation(second, first)) / 2}

    for variant in (*VARIANTS, "cmnist"):
        for seed in bench.seeds(3 if variant == "strong" else 1):
            for prior in get_args(PriorName):
                key = {"data": variant, "prior": prior, "seed": seed}
                if variant == "cmnist":
                    values = {**full_cmnist(bench), "latent": {"prior": prior, "identify": False}}
                    params = bench.params(bench.first_seed, values)
                    yield Trial(key, partial(between_seeds, params, seed))
                else:
                    values = {"data": {"source": "scm", "setting": variant}, "latent": IDENTIFYING}
                    params = bench.params(seed, {**values, "latent.prior": prior})
                    yield Trial(key, partial(against_truth, params))

"""The default latents and their blanket against the true ones, beside PCA and FastICA."""

import warnings
from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
from sklearn.decomposition import PCA, FastICA
from sklearn.exceptions import ConvergenceWarning

from benchmarks.harness import Bench, Trial
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.latent.recovery import mean_correlation, recovery
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

CAUSES, COLUMNS, PARENTS = 8, 200, (0, 1, 2)
PEERS = {"pca": PCA, "fastica": FastICA}
MIXTURES = {
    "200 columns": ("laplace", 4, "tanh"),
    "200 columns, no domains": ("uniform", 1, "tanh"),
    "200 columns, Gaussian causes": ("normal", 10, "tanh"),
    "200 columns, a ReLU network": ("laplace", 4, "relu"),
}
"""The causes' distribution, the number of domains, and how the causes are mixed."""


def mixture(rows: int, seed: int, shape: str, domains: int, mixing: str) -> Dataset:
    """Each domain shifts and scales each cause. Three of the causes are the label's parents."""
    rng, domain = numpy_generator(seed, "mixture"), np.arange(rows) % domains
    z = getattr(rng, shape)(size=(rows, CAUSES))
    z = (z - z.mean(0)) / z.std(0)
    log_scale, shift = rng.uniform(-0.5, 0.5, (2, domains, CAUSES))[:, domain]
    z = z * np.exp(log_scale) + shift
    y = 1 * (z[:, PARENTS] @ [1, 1, -1] + rng.logistic(size=rows) > 0)

    def weights(inputs: int, outputs: int) -> np.ndarray:
        return rng.normal(size=(inputs, outputs)) / inputs**0.5

    if mixing == "tanh":
        x = np.tanh(z @ weights(CAUSES, COLUMNS))
    else:
        x = (z @ weights(CAUSES, 64)).clip(min=0) @ weights(64, COLUMNS)
    return Dataset(
        x + 0.1 * rng.normal(size=x.shape), y, domain.astype(str), truth=z, true_blanket=PARENTS
    )


def peer_latents(peer: str, x: Array, count: int, seed: int) -> Array:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return PEERS[peer](count, random_state=seed).fit_transform(x)


def trials(bench: Bench) -> Iterator[Trial]:
    def run(name: str, seed: int) -> Json:
        data = mixture(bench.size(15_000, toy=400), seed, *MIXTURES[name])
        job = Job(bench.params(seed, {}), lambda: data).run_all("verify")
        latents, x = job.latents(), job.rows("training").x.numpy()
        assert data.truth is not None
        truth, selected = data.truth[latents.origin], job.product("verify").selected
        found = {peer: peer_latents(peer, x, CAUSES, seed) for peer in PEERS}
        return {
            **recovery(truth, data.true_blanket, latents.x.numpy(), selected),
            **{peer: mean_correlation(truth, z) for peer, z in found.items()},
            "latents": latents.x.shape[1],
            "seconds": job.seconds["train_vae"],
        }

    for seed, name in product(bench.seeds(5), MIXTURES):
        yield Trial({"data": name, "seed": seed}, partial(run, name, seed))

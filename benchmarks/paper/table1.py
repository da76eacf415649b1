"""Table 1: Colored MNIST on all of MNIST."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.harness import Bench, Trial, scores_of
from benchmarks.paper.tuning import DOMAINBED, SETTINGS, Settings, bounded, tuned
from cmbrl.params.schema import Params
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json


def _large_batches(weight: float) -> Json:
    """Near the authors' full batches, without which the penalty drowns in its own noise."""
    values = {"weight": weight, "batch_size": 4_096, "folds": 2, "learning_rate": 0.001}
    values |= {"warm_up": 150, "max_steps": 500, "weight_decay": 1}
    return {f"predictor.{key}": value for key, value in values.items()}


STEPS = 1_000
FIVE_SEEDS = ("cmbrl", "cmbrl-paper", "erm")
"""These get as many as in the paper, and the others three."""
_PENALISED: Settings = [{}, {"predictor.weight": 1_000}, *map(_large_batches, (1_000, 10_000))]
_PHASE_ONE: Settings = [
    {},
    {"latent.size": 6, "latent.noise": 2.8},
    {"latent.size": 30, "latent.noise": 0.8},
    {"latent.prior_learning_rate": 0.001},
]
_LATENTS = {"latent.encoder": "x", "latent.identify": True}
CORRECTED = {"method": "erm", "predictor.correction": True, "predictor.jitter": 0}
ROWS: dict[str, tuple[Json, Settings]] = {
    **{name: (bounded(name, STEPS), settings) for name, settings in SETTINGS.items()},
    **{name: ({"method": name}, _PHASE_ONE) for name in ("cmbrl-paper", "icarl")},
    "irm": ({"method": "irm"}, _PENALISED),
    "vrex": ({"method": "vrex"}, _PENALISED),
    "irm on cmbrl's latents": ({"method": "irm", **_LATENTS}, _PENALISED),
    "vrex on cmbrl's latents": ({"method": "vrex", **_LATENTS}, _PENALISED),
    "erm with the correction, on raw pixels": (CORRECTED, [{}]),
}


def full_cmnist(bench: Bench) -> Json:
    if bench.toy:  # The packaged digits need no download.
        return {"data.source": "cmnist", "data.setting": "packaged", "data.rows": 400}
    return {"data.source": "cmnist", "data.setting": "full", "data.folder": bench.copy_of("mnist")}


def _by_weights(bench: Bench, params: Params) -> Json:
    """Correct raw pixels as latents are corrected. Left alone, they would count as a table's."""
    prepared = bench.job(params, "prepare").product("prepare")
    rows = replace(prepared.training, hints=replace(prepared.training.hints, kind="pixel latents"))
    products = {"prepare": replace(prepared, training=rows)}
    return scores_of(Job(params, scores_only=True, products=products).run_all())


def trials(bench: Bench) -> Iterator[Trial]:
    def run(method: Json, seed: int, values: Json) -> Json:
        params = bench.params(seed, full_cmnist(bench) | DOMAINBED | method | values)
        return _by_weights(bench, params) if method is CORRECTED else bench.scores(params)

    for seed in bench.seeds(5):
        for name, (method, settings) in ROWS.items():
            if seed - bench.first_seed >= 3 and not (name in FIVE_SEEDS or bench.seed_count):
                continue
            yield from tuned(bench, {"method": name}, settings, seed, partial(run, method))

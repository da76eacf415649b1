"""How many latents the predictor reads on images' features, and what reading all would gain."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from benchmarks.harness import Bench, Trial, scores_of
from benchmarks.latents.factors import faces
from benchmarks.paper.table2 import IMAGES
from cmbrl.datasets.photographs import PACS_DOMAINS
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json

VARIANTS: dict[str, Json] = {
    "default": {},
    "all latents": {"blanket.test": "none"},
    "all, not identified": {"blanket.test": "none", "latent.identify": False},
}
LABELS = ("Blond_Hair", "Smiling")


def trials(bench: Bench) -> Iterator[Trial]:
    def run(case: str, values: Json, seed: int) -> Json:
        if case in LABELS:
            params = bench.params(seed, values | {"images": IMAGES})
            job = Job(params, partial(faces, bench, seed, case), scores_only=True).run_all()
        else:
            data = {"source": "pacs", "folder": bench.copy_of("PACS"), "test_domain": case}
            job = bench.job(bench.params(seed, values | {"data": data}), scores_only=True)
        return scores_of(job) | {"read": len(job.product("train_predictor").predictor.reads)}

    for seed, case, variant in product(bench.seeds(1), (*PACS_DOMAINS, *LABELS), VARIANTS):
        key = {"data": "celeba" if case in LABELS else "pacs", "case": case, "variant": variant}
        yield Trial(key | {"seed": seed}, partial(run, case, VARIANTS[variant], seed))

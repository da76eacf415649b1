"""Is a known factor one latent? Colour in Colored MNIST, and sex in faces labelled by hair."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.harness import Bench, Trial
from benchmarks.paper.table1 import full_cmnist
from benchmarks.paper.table2 import IMAGES
from cmbrl.datasets.celeba import _images_with_attributes
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

UNSEEN_PEOPLE = 0.25


def faces(bench: Bench, seed: int, label: str) -> Dataset:
    """CelebA as it comes, with some people as the unseen domain, and Male as the truth."""
    table, rng = _images_with_attributes(bench.file("celeba")), numpy_generator(seed, "faces")
    table = table.sample(min(len(table), 20_000), random_state=rng)
    person = table["person"].factorize()[0]
    unseen = (rng.random(person.max() + 1) < UNSEEN_PEOPLE)[person]
    return Dataset(
        ImageFiles(table["path"].to_numpy(object)),
        (table[label] > 0).to_numpy(int),
        np.where(unseen, "unseen", "seen"),
        group=person,
        test_domain="unseen",
        truth=(table["Male"] > 0).to_numpy(int),
    )


def _likeness(job: Job, factor: Array) -> Json:
    """Rank the latents by their AUROC for the factor, in whichever direction.

    The place is that in `latents_`.
    """
    latents = job.latents()
    aurocs = np.array([roc_auc_score(factor[latents.origin], z) for z in latents.x.T])
    aurocs = np.maximum(aurocs, 1 - aurocs)
    order = [own["latent"] for own in job.evaluation.metrics["latents"]]
    best, second = np.argsort(-aurocs)[:2]
    return {
        "auroc": aurocs[best],
        "place": order.index(best) + 1,
        "next": aurocs[second],
        "latents": len(aurocs),
    }


def trials(bench: Bench) -> Iterator[Trial]:
    def colour(seed: int) -> Json:
        params = bench.params(seed, full_cmnist(bench))
        brightness = np.asarray(bench.dataset(params).x).sum((2, 3))
        return _likeness(bench.job(params), brightness.argmax(1))

    def male(seed: int) -> Json:
        data = faces(bench, seed, "Blond_Hair")
        job = Job(bench.params(seed, {"images": IMAGES}), lambda: data).run_all()
        assert data.truth is not None
        return _likeness(job, data.truth)

    for seed in bench.seeds(3):
        for name, run in {"colour": colour, "Male": male}.items():
            yield Trial({"factor": name, "seed": seed}, partial(run, seed))

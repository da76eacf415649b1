"""Two classes, an attribute of two values, no domains, and unseen rows that are scored by group."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.nuisance import peers
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array
from cmbrl.utils.runtime import numpy_generator, one_thread

FIRST = 8


@dataclass(frozen=True)
class Case:
    load: Callable[[], Dataset]
    """Its domains are `seen` and `unseen`, and its `truth` is the attribute."""
    params: Params

    @cached_property
    def data(self) -> Dataset:
        return self.load()

    @cached_property
    def plain(self) -> Job:
        return Job(self.params, lambda: self.data).run_all()

    def run(self, method: str, labels: int | str) -> Json:
        """`labels` is the number of seen rows whose attribute is known, or `all`."""
        if method == "plain":
            return self._scored(self.plain)
        if method == "struck":
            return self._struck()
        attribute = np.asarray(self.data.truth, dtype=float)
        rng, seen = (
            numpy_generator(self.params.seed, "known"),
            np.asarray(self.data.domain) == "seen",
        )
        order = rng.permutation(np.flatnonzero(seen))
        known = np.isin(
            np.arange(len(attribute)), order if labels == "all" else order[: int(labels)]
        )
        if method == "unrelated":
            attribute = rng.integers(2, size=len(attribute)).astype(float)
        attribute = np.where(known, attribute, np.nan)
        if method in peers.PEERS:
            return self._peer(method, attribute)
        data = replace(self.data, nuisance=pd.DataFrame({"attribute": attribute}))
        return self._scored(Job(self.params, lambda: data).run_all())

    def _struck(self) -> Json:
        """A user would choose by the report's pictures. Here the attribute chooses for them."""
        latents, table = self.plain.latents(), self.plain.evaluation.metrics["latents"]
        attribute = np.asarray(self.data.truth)[latents.origin]
        shown = [own for own in table if own["strike"]][:FIRST]
        best = max(
            shown, key=lambda own: abs(roc_auc_score(attribute, latents.x[:, own["latent"]]) - 0.5)
        )
        params = override(self.params, {"data.nuisance": [best["strike"]]})
        return self._scored(Job(params, lambda: self.data).run_all())

    def _peer(self, method: str, attribute: Array) -> Json:
        parts = self.plain.rows("training").joined(self.plain.rows("validation"))
        test, started = self.plain.rows("test"), time.perf_counter()
        with one_thread():
            seen = as_array(parts.x), as_array(parts.y), attribute[parts.origin]
            model = peers.PEERS[method](*seen, self.params.seed)
        found = self._by_group(model.predict(as_array(test.x)))
        return found | {"seconds": time.perf_counter() - started}

    def _scored(self, job: Job) -> Json:
        """The threshold is the training base rate."""
        p = as_array(job.evaluation.outputs["test"].softmax(1)[:, 1])
        found = self._by_group(p >= float(job.rows("training").y.float().mean()), job)
        return found | {"seconds": sum(job.seconds.values())}

    def _by_group(self, answers: Array, job: Job | None = None) -> Json:
        test = (job or self.plain).rows("test")
        y, attribute = as_array(test.y), np.asarray(self.data.truth)[test.origin]
        groups = [(y == k) & (attribute == value) for k, value in product((0, 1), repeat=2)]
        right = [float((answers == y)[group].mean()) for group in groups]
        return {"worst": min(right), "mean": np.mean(right), "fewest": min(map(np.sum, groups))}

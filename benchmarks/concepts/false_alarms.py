"""How often `examine` calls a group worse, in drawn cases that have no weak group."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from benchmarks.harness import Bench, Trial
from cmbrl import examine
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator


def _run(seed: int) -> Json:
    """Examine the true model of a drawn table, whose attributes are independent of all else."""
    rng = numpy_generator(seed, "no weak group")
    people, visits = int(rng.choice([200, 1_000, 4_000])), int(rng.choice([1, 1, 3]))
    person, classes = np.arange(people).repeat(visits), int(rng.choice([0, 2, 2, 3]))
    x = rng.normal(size=(people, 8))[person] + 0.3 * rng.normal(size=(len(person), 8))
    output = x[:, :4] @ rng.normal(size=(4, max(classes, 1))) + rng.normal(size=max(classes, 1))
    if classes:  # A person's visits share their luck.
        y = (output + rng.gumbel(size=(people, classes))[person]).argmax(1)
        prediction = special.softmax(output, 1)
    else:
        prediction, y = output[:, 0], output[:, 0] + rng.standard_t(5, people)[person]
    ward = rng.choice(12, people, p=rng.dirichlet(np.ones(12))).astype(str)
    attributes = {"sex": rng.choice(["F", "M"], people), "age": rng.normal(50, 15, people)}
    table = pd.DataFrame(attributes | {"ward": np.char.add("w", ward)}).iloc[person]
    groups = examine(prediction, x, y, table.reset_index(drop=True), groups=person).groups
    return {
        "classes": classes,
        "rows": len(y),
        "groups": len(groups),
        "worse": groups["worse"].sum(),
    }


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(100):
        yield Trial({"seed": seed}, partial(_run, seed))

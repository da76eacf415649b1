"""Score the unseen domain after adapting to it. This is another protocol than the paper's.

Each domain is split in two halves of whole groups. Each half is scored by the model that was
adapted to the other, so the figure is on the same rows as the unadapted one.
"""

from dataclasses import replace

import numpy as np
import torch

from cmbrl.audit.new_rows import NewRows
from cmbrl.evaluation.scores import Predictions, domains_of, split_scores
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.reader import Reading
from cmbrl.model.adapting import adapt
from cmbrl.model.conformal import LEVEL
from cmbrl.model.trained import Model
from cmbrl.storage.records import Json
from cmbrl.utils.groups import Design
from cmbrl.utils.outputs import as_array
from cmbrl.utils.runtime import numpy_generator


def account(model: Model) -> Json:
    """Describe what adaptation saw and did."""
    found = model.adaptation
    assert found is not None
    counts = {"rows": found.rows, "labels": found.labels, "threshold": model.threshold}
    return counts | {"yields": found.yields, "steps": [vars(step) for step in found.decisions]}


def adapted_to_unseen(model: Model, prepared: Prepared, rows: Array | None = None) -> Model:
    """Adapt to those rows of the unseen domain, or to all, with some labels drawn at random."""
    test, params = prepared.test, model.params
    rows = np.arange(len(test)) if rows is None else rows
    truth = test.y.numpy()[rows]
    order = numpy_generator(params.seed, "revealed").permutation(len(rows))
    revealed = order[: params.evaluation.adapt_labels]
    revealed = revealed[truth[revealed] < (test.classes or np.inf)]
    y = np.full(len(rows), np.nan)
    y[revealed] = truth[revealed]
    x, raw = test.x[torch.from_numpy(rows)], prepared.test_reading
    reading = Reading(x.numpy()) if raw is None else raw.take(rows)
    design = Design.of_rows(test)[rows]
    new = NewRows(x, reading, None, params.device, person=design.person)
    return adapt(model, new, y, weight=design.weight, hidden_at_random=True)


def adapted_scores(model: Model, prepared: Prepared) -> Json | None:
    """None if there are no two groups to split, or training did not prepare the steps."""
    test, params, halves = prepared.test, model.params, []
    for rows in domains_of(test).values():
        distinct, group = np.unique(test.group.numpy()[rows], return_inverse=True)
        half = numpy_generator(params.seed, "halves").permutation(len(distinct))[group] % 2
        if len(distinct) > 1:
            halves += [(rows[half != number], rows[half == number]) for number in (0, 1)]
    if not halves or model.adaptation_validation is None:
        return None
    unadapted, regions = model.outputs_and_regions(test.x, params.device, LEVEL)
    before = Predictions.of(test, unadapted, model.preprocessing.target, model.threshold)
    output, accounts = before.output.copy(), []
    threshold = None if model.threshold is None else np.full(len(test), model.threshold)
    for seen, scored in halves:
        adapted = adapted_to_unseen(model, prepared, seen)
        own, own_regions = adapted.outputs_and_regions(test.x[scored], params.device, LEVEL)
        output[scored] = as_array(own)
        if regions is not None:
            regions[scored] = own_regions
        if threshold is not None:
            threshold[scored] = adapted.threshold
        accounts.append(account(adapted))
    after = replace(before, output=output, threshold=threshold, regions=regions)
    taken = (step["step"] for own in accounts for step in own["steps"] if step["taken"])
    return {
        "test": split_scores(test, after),
        "gain": after.differences(before),
        "labels": max(own["labels"] for own in accounts),
        "steps": list(dict.fromkeys(taken)),
    }

"""Score the unseen domain after adapting to it. This is another protocol than the paper's.

Each domain is split in two halves of whole groups. Each half is scored by the model that was
adapted to the other, so the figure is on the same rows as the unadapted one.
"""

import numpy as np
import torch

from cmbrl.audit.new_rows import NewRows
from cmbrl.evaluation.scores import Scorer
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.reader import Reading
from cmbrl.model.adapting import adapt
from cmbrl.model.conformal import LEVEL
from cmbrl.model.trained import Model
from cmbrl.storage.records import Json
from cmbrl.utils.design import Design
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator


def account(model: Model) -> Json:
    """Describe what adaptation saw and did."""
    found = model.adaptation
    assert found is not None
    steps = [vars(step) for step in found.decisions]
    return {
        "rows": found.rows,
        "labels": found.labels,
        "threshold": model.threshold,
        "yields": found.yields,
        "steps": steps,
    }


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


def _halves(test: Rows, seed: int) -> list[tuple[Array, Array]]:
    """Pair each half of each domain, to adapt to, with its other half, to score."""
    pairs = []
    for domain in test.u.unique():
        rows = (test.u == domain).nonzero()[:, 0].numpy()
        distinct, group = np.unique(test.group.numpy()[rows], return_inverse=True)
        half = numpy_generator(seed, "halves").permutation(len(distinct))[group] % 2
        if len(distinct) > 1:
            pairs += [(rows[half != number], rows[half == number]) for number in (0, 1)]
    return pairs


def adapted_scores(model: Model, prepared: Prepared) -> Json | None:
    """None if there are no two groups to split, or training did not prepare the steps."""
    test, params = prepared.test, model.params
    target = model.preprocessing.target
    halves = _halves(test, params.seed)
    if not halves or model.adaptation_validation is None:
        return None
    plain, regions = model.outputs_and_regions(test.x, params.device, LEVEL)
    output, accounts = plain.clone(), []
    threshold = None if model.threshold is None else np.full(len(test), model.threshold)
    for seen, scored in halves:
        adapted = adapted_to_unseen(model, prepared, seen)
        output[scored], own = adapted.outputs_and_regions(test.x[scored], params.device, LEVEL)
        if regions is not None:
            regions[scored] = own
        if threshold is not None:
            threshold[scored] = adapted.threshold
        accounts.append(account(adapted))
    scorer = Scorer(test, target, threshold)
    taken = (step["step"] for own in accounts for step in own["steps"] if step["taken"])
    return {
        "test": scorer.scores(output, regions),
        "gain": scorer.differences(output, plain, Scorer(test, target, model.threshold)),
        "labels": max(own["labels"] for own in accounts),
        "steps": list(dict.fromkeys(taken)),
    }

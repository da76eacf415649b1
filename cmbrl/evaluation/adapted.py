"""Score the unseen domain after adapting to it. This is another protocol than the paper's.

The domain is split in two halves of whole groups. Each half is scored by the model that was
adapted to the other, so the figure is on the same rows as the unadapted one.
"""

import numpy as np
import torch

from cmbrl.audit.batch import TargetBatch
from cmbrl.evaluation.scores import Scorer
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.reader import Reading
from cmbrl.model.adapting import adapt
from cmbrl.model.trained import Model
from cmbrl.storage.records import Json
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
        "steps": steps,
    }


def adapted_to_unseen(model: Model, prepared: Prepared, rows: Array | None = None) -> Model:
    """Adapt to those rows of the unseen domain, or to all, with some labels drawn at random."""
    test, params = prepared.test, model.params
    rows = np.arange(len(test)) if rows is None else rows
    y, truth = np.full(len(rows), np.nan), test.y.numpy()[rows]
    order = numpy_generator(params.seed, "revealed").permutation(len(rows))
    revealed = order[: params.evaluation.adapt_labels]
    revealed = revealed[truth[revealed] < (test.classes or np.inf)]
    y[revealed] = truth[revealed]
    x, raw = test.x[torch.from_numpy(rows)], prepared.test_reading
    reading = Reading(x.numpy()) if raw is None else raw.take(rows)
    return adapt(model, TargetBatch(x, reading, None, params.device), y, hidden_at_random=True)


def adapted_scores(model: Model, prepared: Prepared) -> Json | None:
    """None if there are no two groups to split, or the model was not rehearsed."""
    test, params = prepared.test, model.params
    distinct, group = np.unique(test.group.numpy(), return_inverse=True)
    if len(distinct) < 2 or model.rehearsal is None:
        return None
    half = numpy_generator(params.seed, "halves").permutation(len(distinct))[group] % 2
    plain = model.outputs(test.x, params.device)
    output, accounts = plain.clone(), []
    for number in (0, 1):
        adapted = adapted_to_unseen(model, prepared, (half != number).nonzero()[0])
        scored = torch.from_numpy(half == number)
        output[scored] = adapted.outputs(test.x[scored], params.device)
        accounts.append(account(adapted))
    scorer = Scorer(test, model.preprocessing.target)
    taken = (step["step"] for own in accounts for step in own["steps"] if step["taken"])
    return {
        "test": scorer.scores(output),
        "gain": scorer.differences(output, plain),
        "labels": max(own["labels"] for own in accounts),
        "steps": list(dict.fromkeys(taken)),
    }

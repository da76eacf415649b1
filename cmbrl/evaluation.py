"""Score a model and its ERM baseline on the held-out rows and on the unseen domain."""

from cmbrl.data.prepare import Prepared
from cmbrl.data.rows import Rows
from cmbrl.metrics import blanket_summary, invariance_summary, scores
from cmbrl.model import Model
from cmbrl.predictor.network import average_output
from cmbrl.predictor.phase import Predictor
from cmbrl.runtime import one_thread
from cmbrl.storage import Json


@one_thread()
def evaluate(model: Model, prepared: Prepared, baseline: Predictor | None = None) -> Json:
    """The content of metrics.json. `test` is None if no domain was left out."""
    target, test = model.coding.target, prepared.test
    metrics = {
        "validation": model.validation,
        "test": scores(model.outputs(test.x, model.params.device), test, target),
        "blanket": blanket_summary(model),
        "invariance": invariance_summary(model),
        "data": {
            "rows": prepared.summary.rows,
            "skipped": prepared.summary.skipped,
            "task": target.task,
            "notes": prepared.summary.notes,
        },
    }
    if baseline is not None:

        def erm_scores(rows: Rows) -> Json | None:
            return scores(average_output(baseline.network.cpu(), rows.x), rows, target)

        metrics["baseline"] = {
            "validation": erm_scores(prepared.validation),
            "test": erm_scores(test),
        }
    return metrics

"""All that one MLflow run holds, as plain data that can be sent to the tracking process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cmbrl.flows.tracking import Tracker
    from cmbrl.nn.crossfit import Curve


@dataclass(frozen=True)
class RunRecord:
    name: str
    params: Mapping[str, Any]
    seconds: float = 0
    """How long the work took. It is logged once it is done."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    curves: Mapping[str, "Curve"] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, bytes | Path] = field(default_factory=dict)
    model: Path | None = None
    model_metrics: Mapping[str, Any] = field(default_factory=dict)
    """They are the run's too."""
    children: Sequence["RunRecord"] = ()
    below_model: Path | None = None
    """A model, whose run is to be this one's parent."""

    def log(self, tracker: "Tracker", parent: str | None = None) -> tuple[str, str]:
        """Log a new run, and return its id and its link."""
        parent = tracker.run_of_model(self.below_model) if self.below_model else parent
        run_id = tracker.start(self.name, parent, self.seconds, **self.tags)
        self.complete(tracker, run_id)
        return run_id, tracker.link(run_id)

    def complete(self, tracker: "Tracker", run_id: str) -> None:
        """Fill a run that was started with these tags, and end it."""
        with tracker.ending(run_id, self.seconds):
            tracker.log(run_id, self.params, self.metrics, self.curves)
            if self.model:
                tracker.log_model(run_id, self.model, self.name, self.model_metrics)
            tracker.log_files(run_id, self.files)
            for child in self.children:
                child.log(tracker, run_id)

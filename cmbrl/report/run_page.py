"""The report of a run. It starts with the verdict, and ends with what only researchers need."""

from pathlib import Path

from cmbrl.concepts.training import MeasuredRows
from cmbrl.evaluation.scores import Predictions
from cmbrl.evaluation.summary import Outputs
from cmbrl.inputs.prepare import Prepared
from cmbrl.model.trained import Model
from cmbrl.nn.training import Curve
from cmbrl.params.parse import without_folders
from cmbrl.report import run_summary
from cmbrl.report.advice import Advice
from cmbrl.report.effects import Effects
from cmbrl.report.examples import ConceptExamples
from cmbrl.report.figures import losses_plot
from cmbrl.report.latents import Meanings
from cmbrl.report.performance import performance_plots
from cmbrl.report.run_verdict import run_verdict
from cmbrl.report.sharing import small_splits
from cmbrl.report.templates import render
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import one_thread

OFTEN_MISSING = 0.02


@one_thread()
def render_report(
    model: Model,
    prepared: Prepared,
    metrics: Json,
    curves: dict[str, Curve],
    outputs: Outputs,
    measured: MeasuredRows | None,
) -> str:
    """Write the page. The `curves` are those of Phase I, of Phase II, and then of Phase III."""
    verdict, effects, plots = run_verdict(metrics), Effects(model, prepared.training), []
    if verdict.judged is not None:
        split, target = verdict.judged.split, model.preprocessing.target
        rows = Predictions.of(getattr(prepared, split), outputs[split], target)
        plots = performance_plots(rows, model)
    missing = {}  # For each column that the model uses, the domains that often lack it.
    for name in effects.importances:
        counts = prepared.summary.missing.get(name, {}).items()
        if often := [(u, empty, n) for u, (empty, n) in counts if empty >= OFTEN_MISSING * n]:
            missing[name] = sorted(often, key=lambda domain: -domain[1] / domain[2])
    named = list(curves.items())
    phases = {1: dict(named[:1]), 2: dict(named[1:2]), 3: dict(named[2:])}
    return render(
        "report.html",
        source=Path(model.params.data.source).name,
        model=model,
        metrics=metrics,
        verdict=verdict,
        summary=run_summary,
        advice=Advice(metrics["data"]),
        has_few_people=bool(small_splits(metrics)),
        plots=plots,
        missing=missing,
        effects=effects,
        meanings=Meanings(model, prepared),
        examples=measured and ConceptExamples(prepared, measured),
        losses={phase: losses_plot(own) for phase, own in phases.items() if any(own.values())},
        params=without_folders(model.params),
    )

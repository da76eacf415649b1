"""The report of a run. It starts with the verdict, and ends with what only researchers need."""

from pathlib import Path

from cmbrl.evaluation.next_domain import AT_THRESHOLD
from cmbrl.evaluation.scores import Scorer
from cmbrl.evaluation.summary import Outputs
from cmbrl.inputs.prepare import Prepared
from cmbrl.model.conformal import LEVEL
from cmbrl.model.trained import Model
from cmbrl.nn.training import Curve
from cmbrl.params.parse import without_folders
from cmbrl.report import run_summary
from cmbrl.report.effects import Effects
from cmbrl.report.figures import losses_plot
from cmbrl.report.latents import Meanings
from cmbrl.report.performance import performance_plots
from cmbrl.report.run_verdict import run_verdict
from cmbrl.report.sharing import small_splits
from cmbrl.report.templates import Axis, render
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array
from cmbrl.utils.runtime import one_thread

OFTEN_MISSING = 0.02


@one_thread()
def render_report(
    model: Model, prepared: Prepared, metrics: Json, curves: dict[str, Curve], outputs: Outputs
) -> str:
    """Write the page. The `curves` are those of Phase I, of Phase II, and then of Phase III."""
    verdict = run_verdict(metrics)
    split, plots = None, []
    if verdict.judged is not None:
        split = verdict.judged.split
        scorer = Scorer(getattr(prepared, split), model.preprocessing.target)
        plots = performance_plots(as_array(outputs[split]), scorer, model)
    effects, selected = Effects(model, prepared.training), set(model.selected)
    tests = model.blanket.last_tests()
    named = list(curves.items())
    phases = {1: dict(named[:1]), 2: dict(named[1:2]), 3: dict(named[2:])}
    return render(
        "report.html",
        source=Path(model.params.data.source).name,
        model=model,
        metrics=metrics,
        verdict=verdict,
        summary=run_summary,
        has_few_people=bool(small_splits(metrics)),
        split=split,
        level=LEVEL,
        plots=plots,
        forecast_axes=_forecast_axes(metrics),
        missing=_missing(prepared, effects),
        effects=effects,
        meanings=Meanings(model, prepared),
        tests=sorted(tests, key=lambda test: (test.latent not in selected, -test.estimate)),
        asked=prepared.training.hints.keep,
        losses={phase: losses_plot(own) for phase, own in phases.items() if any(own.values())},
        params=without_folders(model.params),
    )


def _forecast_axes(metrics: Json) -> dict[str, Axis]:
    """Give each metric of the forecast an axis that holds every domain's interval.

    The prediction interval may be far wider, so it can at most treble the axis.
    """
    if not (forecast := metrics["next_domain"]):
        return {}
    unseen = metrics["test"]["per_domain"] if metrics["test"] else {}
    domains = [*forecast["per_domain"].values(), *unseen.values()]
    names = ["auroc", "accuracy"] if metrics["threshold"] is None else [*AT_THRESHOLD, "auroc"]
    axes = {}
    for name in [*names, "brier", "mae", "r2", "mean_error", "calibration_slope"]:
        if any(own.get(name) is not None for own in domains):
            low, high = Axis.of(domains, name)
            band = forecast["intervals"].get(name, [])
            ends = [min(max(end, 2 * low - high), 2 * high - low) for end in band]
            axes[name] = Axis.of(domains, name, *ends)
    return axes


def _missing(prepared: Prepared, effects: Effects) -> list[Json]:
    """List the columns that the model uses and some domains often lack, with the worst first."""
    found = []
    for rank, name in enumerate(effects.importances, start=1):
        counts = prepared.summary.missing.get(name, {}).items()
        domains = [(u, empty, rows) for u, (empty, rows) in counts if empty >= OFTEN_MISSING * rows]
        domains.sort(key=lambda domain: -domain[1] / domain[2])
        if domains:
            found.append({"name": name, "rank": rank, "domains": domains})
    return found

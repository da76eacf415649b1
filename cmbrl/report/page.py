"""The report of a run. It starts with the answer, and ends with what only researchers need."""

from pathlib import Path

from cmbrl.evaluation.next_domain import AT_THRESHOLD
from cmbrl.evaluation.scores import Scorer
from cmbrl.evaluation.summary import Outputs
from cmbrl.inputs.prepare import Prepared
from cmbrl.model.conformal import LEVEL
from cmbrl.model.trained import Model
from cmbrl.nn.crossfit import Curve
from cmbrl.params.parse import without_folders
from cmbrl.report import verdict
from cmbrl.report.answer import answer, main_split
from cmbrl.report.effects import SHOWN_COLUMNS, Effects
from cmbrl.report.figures import curves_figure
from cmbrl.report.latents import cards, effects_plot
from cmbrl.report.meaning import Meanings
from cmbrl.report.performance import performance_plots
from cmbrl.report.templates import Axis, data_url, render
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.runtime import one_thread

SHOWN_TESTS, SHOWN_DOMAINS = 60, 20
FORECAST = {
    1: ("mae", "r2", "mean_error"),
    2: ("auroc", "accuracy", "brier", "mean_error", "calibration_slope"),
    3: ("auroc", "accuracy", "brier", "calibration_slope"),
}
"""For numbers, two classes, and more."""
SHOWN_GAPS, WORTH_SHOWING = 5, 0.02


@one_thread()
def render_report(
    model: Model, prepared: Prepared, metrics: Json, curves: dict[str, Curve], outputs: Outputs
) -> str:
    selected, split = set(model.blanket.selected), main_split(metrics)
    tests = sorted(
        model.blanket.last_tests(), key=lambda t: (t.latent not in selected, -t.estimate)
    )
    classes, effects = model.preprocessing.target.classes, Effects.of(model, prepared.training)
    plots, meanings = [], Meanings(model, prepared)
    if split is not None:
        scorer = Scorer(getattr(prepared, split), model.preprocessing.target)
        plots = performance_plots(as_array(outputs[split]), scorer, model)
    return render(
        "report.html",
        source=Path(model.params.data.source).name,
        model=model,
        metrics=metrics,
        answer=answer(metrics),
        split=split,
        splits=[name for name in ("test", "validation") if metrics[name]],
        plots=plots,
        compared=("brier", "auroc", "accuracy") if classes else ("rmse", "mae"),
        forests=_forests(metrics, FORECAST[min(classes or 1, 3)]),
        shown_domains=SHOWN_DOMAINS,
        level=LEVEL,
        missing=_missing(prepared, effects),
        effects=effects,
        shown_columns=SHOWN_COLUMNS,
        meanings=meanings,
        cards=cards(meanings, metrics),
        latents_plot=effects_plot(meanings, metrics),
        min_people=MIN_PEOPLE,
        verdict=verdict,
        tests=tests[:SHOWN_TESTS],
        selected=selected,
        asked=prepared.training.hints.keep,
        names=model.latent_names(),
        losses=_losses(curves),
        params=without_folders(model.params),
    )


def _losses(curves: dict[str, Curve]) -> dict[int, str]:
    """Plot each phase that trained a network. The curves are those of Phases I, II, and III on."""
    named = list(curves.items())
    phases = {1: dict(named[:1]), 2: dict(named[1:2]), 3: dict(named[2:])}
    return {n: data_url(curves_figure(own)) for n, own in phases.items() if any(own.values())}


def _forests(metrics: Json, names: tuple[str, ...]) -> dict[str, Axis]:
    """Give each forest plot an axis that holds every domain's interval. The band may run off it."""
    if not (expected := metrics["next_domain"]):
        return {}
    unseen, axes = metrics["test"]["per_domain"] if metrics["test"] else {}, {}
    lines = [*expected["per_domain"].values(), *unseen.values()]
    if metrics["threshold"] is not None:  # Its yield says more than the accuracy.
        names = (*AT_THRESHOLD, *(name for name in names if name != "accuracy"))
    for name in names:
        values = [end for line in lines for end in line["intervals"][name] or [line[name]]]
        if any(value is not None for value in values):
            low, high = Axis.around(values)
            band = expected["intervals"].get(name, [])
            reach = [min(max(end, 2 * low - high), 2 * high - low) for end in band]
            axes[name] = Axis.around([*values, *reach])
    return axes


def _missing(prepared: Prepared, effects: Effects) -> list[Json]:
    """List the used columns that some domain often lacks, each with its worst domains."""
    found = []
    for rank, column in enumerate(effects.importances, start=1):
        counts = prepared.summary.missing.get(column.name, {}).items()
        domains = [(name, pair) for name, pair in counts if pair[0] >= WORTH_SHOWING * pair[1]]
        domains.sort(key=lambda item: -item[1][0] / item[1][1])
        if domains:
            shown = {"domains": domains[:SHOWN_GAPS], "more": len(domains[SHOWN_GAPS:])}
            found.append({"name": column.name, "rank": rank, **shown})
    return found[:SHOWN_COLUMNS]

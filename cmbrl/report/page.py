"""The HTML report: one file, with no script and nothing to fetch."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from cmbrl import __version__
from cmbrl.evaluation.scores import headline_metric
from cmbrl.inputs.prepare import Prepared
from cmbrl.model import Model
from cmbrl.nn.crossfit import Curve
from cmbrl.params.parse import flatten
from cmbrl.report import verdict
from cmbrl.report.figures import curves_figure
from cmbrl.report.meaning import Meanings, data_url
from cmbrl.storage import Json

SHOWN_TESTS = 60


def render_report(model: Model, prepared: Prepared, metrics: Json, curves: dict[str, Curve]) -> str:
    environment = Environment(
        loader=PackageLoader("cmbrl.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    selected, task = set(model.blanket.selected), metrics["data"]["task"]
    tests = sorted(
        model.blanket.last_tests(), key=lambda t: (t.latent not in selected, -t.estimate)
    )
    return environment.get_template("report.html").render(
        version=__version__,
        model=model,
        metrics=metrics,
        verdict=verdict,
        task=task,
        metric=headline_metric(task),
        tests=tests[:SHOWN_TESTS],
        selected=selected,
        asked=prepared.training.hints.keep,
        names=model.latent_names(),
        meanings=Meanings(model, prepared),
        curves=data_url(curves_figure(curves)) if any(curves.values()) else None,
        params=flatten(model.params),
    )

"""The page of an audit: each finding, with the new rows drawn beside training."""

import numpy as np

from cmbrl.audit import faults
from cmbrl.audit.findings import AuditFinding
from cmbrl.audit.new_rows import NewRows
from cmbrl.inputs.dataset import Array, Inputs, take
from cmbrl.inputs.profile import QUANTILES, ColumnProfile
from cmbrl.model.trained import Model
from cmbrl.report import figures
from cmbrl.report.figures import BLUE, GREY, ORANGE, new_plot, plot_url
from cmbrl.report.templates import render

PLOTTED = 24
SIZE = (5.0, 1.4)


def headline(problems: list[AuditFinding], new: NewRows) -> str:
    severe, unread = sum(problem.severe for problem in problems), len(new.reading.problems)
    count = f"{severe} severe findings" if severe > 1 else f"{severe or 'No'} severe finding"
    text = f"{count} in {len(new.x) - unread:,} rows."
    return f"{text} {unread:,} images could not be read." if unread else text


def render_audit(
    model: Model, x: Inputs, new: NewRows, problems: list[AuditFinding], source: str
) -> str:
    assert model.expectations is not None
    profiles = {profile.field.name: profile for profile in model.expectations.columns}
    blocks = {block.name: block for block in model.expectations.blocks}
    reader, cards = model.preprocessing.reader, []
    for number, problem in enumerate(problems):
        plot, pictures, texts = None, [], []
        if problem.column in blocks and problem.fault.examples:
            block, rows = blocks[problem.column], np.array(problem.fault.examples)
            distances = block.distances(new.sample.numpy())
            plot = _box_plot("distance from training", block.quantiles.tolist(), distances)
            texts = reader.excerpts(take(x, rows)).get(problem.column, [])
            pictures = figures.thumbnails(reader.pictures(take(x, rows)) or [])
            if not pictures and reader.image_shape:
                pictures = figures.pixel_pictures(model.preprocessing, new.x[rows], new.x[rows])
        elif number < PLOTTED and problem.column in profiles and problem.field:
            present = new.has(problem.field.columns)
            plot = _column_plot(profiles[problem.column], problem, new) if present else None
        cards.append((problem, plot, pictures, texts))
    return render("audit.html", source=source, headline=headline(problems, new), cards=cards)


def _column_plot(profile: ColumnProfile, problem: AuditFinding, new: NewRows) -> str | None:
    fault, numbers = problem.fault, profile.numbers
    usual = {faults.EMPTY: profile.empty, faults.UNKNOWN: profile.unknown}.get(fault.problem)
    if usual is not None:
        axes = new_plot(SIZE, "share of the rows", "", left=1.4)
        labels = ["new rows", "worst training domain", "training"]
        axes.barh(labels, [fault.share, usual.worst, usual.usual], color=[ORANGE, GREY, BLUE])
        axes.set_xlim(0, 1)
        return plot_url(axes, in_percent="x")
    values = new.reading.values[new.rows, profile.field.columns[0]].astype(float)
    if numbers is None or np.isnan(values).all():
        return None
    return _box_plot("value", numbers.quantiles, values[~np.isnan(values)])


def _box_plot(label: str, training: list[float], values: Array) -> str:
    """Draw the range, the middle 90% and 50%, and the median of the new rows and of training."""
    axes = new_plot(SIZE, label, "")
    rows = (np.quantile(values, QUANTILES).tolist(), ORANGE), (training, BLUE)
    for height, (quantiles, colour) in enumerate(rows):
        axes.hlines([height] * 3, quantiles[:3], quantiles[:3:-1], colour, linewidth=(1, 4, 12))
        axes.plot(quantiles[3], height, "|", color="black", markersize=16)
    axes.set_yticks([0, 1], ["new rows", "training"])
    axes.set_ylim(-0.6, 1.6)
    return plot_url(axes)

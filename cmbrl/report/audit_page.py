"""The page of an audit: each finding, with the new rows drawn beside training."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from cmbrl.audit import faults
from cmbrl.audit.batch import TargetBatch
from cmbrl.audit.findings import Problem
from cmbrl.audit.novelty import UNLIKE, Novelty
from cmbrl.inputs.dataset import Array, Inputs, take
from cmbrl.inputs.profile import QUANTILES, ColumnProfile
from cmbrl.model.trained import Model
from cmbrl.report.figures import BLUE, GREY, ORANGE, png, single_plot
from cmbrl.report.pictures import Picture, pixel_pictures, thumbnails
from cmbrl.report.templates import data_url, render

PLOTTED = 24
SIZE = (5.0, 1.4)


class Card(NamedTuple):
    problem: Problem
    plot: str | None
    pictures: list[Picture]
    texts: list[str]


def headline(problems: list[Problem], new: TargetBatch) -> str:
    severe, unread = sum(problem.severe for problem in problems), len(new.reading.problems)
    count = f"{severe or 'No'} severe finding{'s' * (severe > 1)}"
    skipped = f" {unread:,} images could not be read." * bool(unread)
    return f"{count} in {len(new.x) - unread:,} rows.{skipped}"


def render_audit(
    model: Model, x: Inputs, new: TargetBatch, problems: list[Problem], source: str
) -> str:
    assert model.expectations is not None
    profiles = {profile.field.name: profile for profile in model.expectations.columns}
    blocks = {block.name: block for block in model.expectations.blocks}
    reader, cards = model.preprocessing.reader, []
    for number, problem in enumerate(problems):
        plot, pictures, texts = None, [], []
        if problem.fault.problem == UNLIKE:
            plot, rows = _distances(blocks[problem.column], new), np.array(problem.fault.examples)
            texts = reader.excerpts(take(x, rows)).get(problem.column, [])
            pictures = thumbnails(reader.pictures(take(x, rows)) or [])
            if not pictures and reader.image_shape:
                pictures = pixel_pictures(model, new.x[rows], new.x[rows])
        elif number < PLOTTED and problem.column in profiles and problem.field:
            present = new.has(problem.field.columns)
            plot = _column(profiles[problem.column], problem, new) if present else None
        cards.append(Card(problem, plot, pictures, texts))
    severe = any(problem.severe for problem in problems)
    return render(
        "audit.html", source=source, headline=headline(problems, new), severe=severe, cards=cards
    )


def _column(profile: ColumnProfile, problem: Problem, new: TargetBatch) -> str | None:
    fault, numbers = problem.fault, profile.numbers
    usual = {faults.EMPTY: profile.empty, faults.UNKNOWN: profile.unknown}.get(fault.problem)
    if usual is not None:
        figure, axes = single_plot(SIZE, "share of the rows", "", left=1.4)
        labels = ["new rows", "worst training domain", "training"]
        axes.barh(labels, [fault.share, usual.worst, usual.usual], color=[ORANGE, GREY, BLUE])
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        return data_url(png(figure))
    values = new.reading.values[new.rows, profile.field.columns[0]].astype(float)
    if numbers is None or np.isnan(values).all():
        return None
    figure, axes = single_plot(SIZE, "value", "")
    _boxes(axes, numbers.quantiles, values[~np.isnan(values)])
    return data_url(png(figure))


def _distances(block: Novelty, new: TargetBatch) -> str:
    figure, axes = single_plot(SIZE, "distance from training", "")
    _boxes(axes, block.quantiles.tolist(), block.distances(new.sample.numpy()))
    return data_url(png(figure))


def _boxes(axes: Axes, training: list[float], values: Array) -> None:
    """Draw the range, the middle 90% and 50%, and the median of each."""
    rows = (np.quantile(values, QUANTILES).tolist(), ORANGE), (training, BLUE)
    for height, (quantiles, colour) in enumerate(rows):
        for depth, width in enumerate((1, 4, 12)):
            axes.hlines(
                height, quantiles[depth], quantiles[-1 - depth], color=colour, linewidth=width
            )
        axes.plot(quantiles[3], height, "|", color="black", markersize=16)
    axes.set_yticks([0, 1], ["new rows", "training"])
    axes.set_ylim(-0.6, 1.6)

"""How much each of a table's columns matters, in which direction, and its effect in each domain."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Field
from cmbrl.model.explanation import contributions
from cmbrl.model.trained import Model
from cmbrl.report.figures import png, single_plot
from cmbrl.report.templates import data_url
from cmbrl.utils.outputs import as_array, expected, observed
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

EXPLAINED_ROWS, MIN_EXPLAINED, EXPLAINED_VALUES = 300, 20, 5_000
PLOTTED_ROWS, MODEL_ROWS = 20_000, 100
CURVES, DOMAINS, BINS, MIN_IN_BIN = 6, 8, 6, 5
SHOWN_COLUMNS = 15
STEADY = 0.6
"""A contribution with this rank correlation to its column is called rising or falling."""


class Importance(NamedTuple):
    name: str
    share: float
    direction: str


class EffectCurve(NamedTuple):
    name: str
    url: str
    key: str
    """Names the numbered categories, since no user's text is drawn."""


@dataclass(frozen=True)
class Effects:
    importances: list[Importance] = field(default_factory=list)
    direction_title: str = ""
    curves: list[EffectCurve] = field(default_factory=list)
    suspects: list[EffectCurve] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)
    height: str = ""
    """What the curves' height is."""

    @classmethod
    def of(cls, model: Model, training: Rows) -> Self:
        """Read training rows only. Empty unless the model reads the user's columns themselves."""
        fields = {column.name: column for column in model.preprocessing.reader.fields}
        if model.representation.vae is not None or not fields:
            return cls()
        rows = training.sample(PLOTTED_ROWS, torch_generator(0, "effects"))
        count = EXPLAINED_VALUES // max(len(model.needed_fields()), 1)
        count = min(max(count, MIN_EXPLAINED), EXPLAINED_ROWS)
        x = rows.sample(count, torch_generator(0, "explained")).x
        parts, plotter = contributions(model, x, "cpu"), _Plotter(model, rows, x[:MODEL_ROWS])
        sizes = parts.abs().mean().sort_values(ascending=False, kind="stable")
        importances = [
            Importance(
                name,
                share,
                plotter.direction(fields[name], x, parts[name]) if rank < SHOWN_COLUMNS else "",
            )
            for rank, (name, share) in enumerate((sizes[sizes > 1e-7] / sizes.sum()).items())
        ]
        flagged = {i for f in model.predictor.findings if f.kind != "direction" for i in f.latents}
        plottable = {name: column for name, column in fields.items() if column.kind != "text"}
        suspects = [
            name for name, column in plottable.items() if flagged.intersection(column.columns)
        ]
        top = [i.name for i in importances if i.name in plottable and i.name not in suspects]
        curves, shown = (
            [plotter.curve(fields[n]) for n in names[:CURVES]] for names in (top, suspects)
        )
        legend = [(rows.domains[u], colour) for u, colour in plotter.colours.items()]
        return cls(importances, plotter.direction_title, curves, shown, legend, plotter.height)


class _Plotter:
    def __init__(self, model: Model, rows: Rows, x: torch.Tensor) -> None:
        self.model, self.rows, self.x, self.target = model, rows, x, model.preprocessing.target
        largest = rows.u.bincount().argsort(descending=True, stable=True)[:DOMAINS].tolist()
        self.colours = {u: to_hex(colormaps["tab10"](i)) for i, u in enumerate(sorted(largest))}
        self.truth = observed(as_array(rows.y), rows.classes or 1)
        self.names, labels = model.preprocessing.reader.names, self.target.labels or []
        self.direction_title = "Effect on the prediction"
        self.height = "the share of one class" if labels else "the mean of the label"
        if len(labels) == 2:
            self.height = f"the share of rows that are {str(labels[1])!r}"
            self.direction_title = f"Effect on the chance of {str(labels[1])!r}"

    def direction(self, column: Field, x: torch.Tensor, part: pd.Series) -> str:
        if column.kind == "text":
            return ""
        if (self.rows.classes or 0) > 2:
            return "" if column.kind == "category" else self._favoured(column)
        if column.kind == "category":
            codes, labels = self._categories(column, x)
            means = part[codes >= 0].groupby(codes[codes >= 0]).mean()
            return f"highest for {labels[int(means.idxmax())]}" if len(means) else ""
        values = pd.Series(x[:, column.columns[0]].numpy())
        rank = values.rank().corr(part.rank()) if min(values.nunique(), part.nunique()) > 1 else 0
        return "mixed" if abs(rank) < STEADY else f"{'rises' if rank > 0 else 'falls'} with it"

    def _favoured(self, column: Field) -> str:
        """Name the class that gains most when the column goes from low to high."""
        ends = self.x[:MIN_EXPLAINED].repeat(2, 1, 1)
        ends[..., column.columns[0]] = torch.tensor([[-1.0], [1.0]])
        p = expected(as_array(self.model.outputs(ends.flatten(0, 1), "cpu")))
        low, high = p.reshape(2, ends.shape[1], -1).mean(1)
        return f"high values favour {str((self.target.labels or [])[(high - low).argmax()])!r}"

    def _categories(self, column: Field, x: torch.Tensor) -> tuple[Array, list[str]]:
        """Number each row's category, with -1 if it is unknown. The last may have no indicator."""
        own = x[:, column.columns].numpy()
        codes = np.where(own.max(1) > 0, own.argmax(1), own.shape[1])
        labels = [repr(self.names[i].removeprefix(f"{column.name} = ")) for i in column.columns]
        other = f"not {labels[0]}" if len(labels) == 1 else "the others"
        return np.where(own.any(1), codes, -1), [*labels, other]

    def _bins(self, column: Field) -> tuple[Array, Array, str]:
        """Give each row's bin, or -1 if its cell is empty; each bin's place; and the key."""
        if column.kind == "category":
            codes, labels = self._categories(column, self.rows.x)
            common = pd.Series(codes[codes >= 0]).value_counts().index[:BINS].sort_values()
            key = ", ".join(f"{i + 1}: {labels[code]}" for i, code in enumerate(common))
            return common.get_indexer(pd.Index(codes)), np.arange(len(common)) + 1, key
        first, scaler = column.columns[0], self.model.preprocessing.scaler
        scaled = self.rows.x[:, first].double().numpy()
        ranks = pd.Series(scaled).mask(scaled == 0).rank(pct=True)  # An empty cell is scaled to 0.
        few = ranks.nunique() <= 2 * BINS
        bins = pd.factorize(ranks if few else np.ceil(ranks * BINS), sort=True)[0]
        places = pd.Series(scaled[bins >= 0]).groupby(bins[bins >= 0]).median().to_numpy()
        places = places / float(scaler.factor[first] or 1) + float(scaler.centre[first])
        return (
            bins,
            (86_400 * places).astype("datetime64[s]") if column.kind == "date" else places,
            "",
        )

    def curve(self, column: Field) -> EffectCurve:
        (bins, places, key), classes = self._bins(column), self.rows.classes
        shown = int(classes == 2)
        if (classes or 0) > 2 and len(places):  # The class whose share the column moves most.
            shown = int(
                pd.DataFrame(self.truth[bins >= 0])
                .groupby(bins[bins >= 0])
                .mean()
                .std()
                .fillna(0)
                .argmax()
            )
            label = str((self.target.labels or [])[shown])
            key = f"{key}{'.' * bool(key)} The share is that of {label!r}."
        figure, axes = single_plot((3.0, 2.1), "", "share" if classes else "mean label")
        y, u = self.truth[:, shown] * self.target.std + self.target.mean, self.rows.u.numpy()
        for domain, colour in self.colours.items():
            here = (u == domain) & (bins >= 0)
            means = pd.Series(y[here]).groupby(bins[here]).agg(["mean", "size"])
            means = means[means["size"] >= MIN_IN_BIN]
            axes.plot(places[means.index], means["mean"], ".-", color=colour, linewidth=1.2)
        by_model = self._by_model(column, bins, shown) * self.target.std + self.target.mean
        axes.plot(places, by_model, "--", color="black")
        if classes:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if column.kind == "category":
            axes.set_xticks(places)
        if column.kind == "date":
            axes.xaxis.set_major_locator(dates := AutoDateLocator(minticks=2, maxticks=5))
            axes.xaxis.set_major_formatter(ConciseDateFormatter(dates, show_offset=False))
        return EffectCurve(column.name, data_url(png(figure)), key)

    def _by_model(self, column: Field, bins: Array, shown: int) -> Array:
        """Compute the mean prediction of some rows that are given each bin's middle value."""
        changed = self.x.repeat(bins.max() + 1, 1, 1)
        for number, part in enumerate(changed):
            cells = self.rows.x[:, column.columns][torch.from_numpy(bins == number)]
            part[:, column.columns] = cells[cells[:, 0].argsort()[len(cells) // 2]]
        outputs = expected(as_array(self.model.outputs(changed.flatten(0, 1), "cpu")))
        return outputs[:, shown].reshape(len(changed), len(self.x)).mean(1)

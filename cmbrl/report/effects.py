"""How much each of a table's columns matters, and its partial dependence beside the data."""

from functools import cached_property
from typing import NamedTuple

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
from cmbrl.report.figures import Picture, new_plot, plot_url
from cmbrl.utils.outputs import as_array, expected, observed
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

PLOTTED_ROWS, PREDICTED_ROWS, EXPLAINED_VALUES = 20_000, 100, 5_000
DOMAINS, BINS, MAX_VALUES = 8, 6, 12
"""A column with more than `MAX_VALUES` values is cut into `BINS`, or shows its commonest."""
MONOTONE = 0.6
"""A prediction rises or falls with a column if its net change is this share of all its change."""


class Bins(NamedTuple):
    number: Array
    """Each row's bin, or -1 if its value is missing."""
    places: Array
    """Each bin's place on the axis."""
    names: list[str]
    """Each bin's category, or nothing for a number."""


class Effects:
    """Describes the columns from training rows. It has none unless the model reads the columns."""

    def __init__(self, model: Model, training: Rows) -> None:
        self.model = model
        self.labels = [str(label) for label in model.preprocessing.target.labels or []]
        fields = model.preprocessing.reader.fields if model.representation.keeps_columns else []
        self.fields = {field.name: field for field in fields}
        self.rows = training.sample(PLOTTED_ROWS, torch_generator(0, "effects"))
        count = int(np.clip(EXPLAINED_VALUES // max(len(model.needed_fields()), 1), 20, 300))
        self.x = self.rows.sample(count, torch_generator(0, "explained")).x
        largest = self.rows.u.bincount().argsort(descending=True, stable=True)[:DOMAINS].tolist()
        self.colours = {u: to_hex(colormaps["tab10"](i)) for i, u in enumerate(sorted(largest))}
        self._dependences: dict[str, tuple[Bins, Array]] = {}

    @cached_property
    def importances(self) -> dict[str, float]:
        """Each column's share of the mean absolute Shapley values, the largest first."""
        if not self.fields:
            return {}
        sizes = contributions(self.model, self.x, "cpu").abs().mean()
        sizes = sizes[sizes > 1e-7].sort_values(ascending=False, kind="stable")
        return dict(sizes / sizes.sum())

    @cached_property
    def suspects(self) -> list[str]:
        """The columns that can be plotted, and were found or named as shortcuts."""
        findings = [own for own in self.model.predictor.findings if own.kind != "direction"]
        flagged = {latent for own in findings for latent in own.latents}
        plottable = (field for field in self.fields.values() if field.kind != "text")
        return [field.name for field in plottable if flagged.intersection(field.columns)]

    @property
    def others(self) -> list[str]:
        """The other columns that can be plotted, the most important first."""
        plottable = (name for name in self.importances if self.fields[name].kind != "text")
        return [name for name in plottable if name not in self.suspects]

    def direction(self, name: str) -> str:
        """Say how the prediction follows a column."""
        if self.fields[name].kind == "text":
            return ""
        bins, predictions = self._dependence(name)
        if len(predictions) < 2 or (bins.names and len(self.labels) > 2):
            return ""
        if bins.names:
            best = bins.names[predictions[..., -1].mean(1).argmax()]
            among = " of the commonest values" if len(bins.names) == MAX_VALUES else ""
            return f"highest for {best}{among}"
        net = (predictions[-1] - predictions[0]).sum(0)
        if len(self.labels) > 2:
            return f"high values favour {self.labels[net.argmax()]!r}"
        if abs(net[-1]) <= MONOTONE * np.abs(np.diff(predictions[..., -1], axis=0)).sum():
            return "mixed"
        return "rises with it" if net[-1] > 0 else "falls with it"

    def curve(self, name: str) -> Picture:
        """Plot the label against a column in each domain, and the model's partial dependence.

        Categories are numbered, and the caption names them.
        """
        (bins, predictions), target = self._dependence(name), self.model.preprocessing.target
        y = observed(as_array(self.rows.y), target.classes or 1) * target.std + target.mean
        known = bins.number >= 0
        table, number, u = pd.DataFrame(y[known]), bins.number[known], self.rows.u.numpy()[known]
        caption = ", ".join(f"{i}: {own}" for i, own in enumerate(bins.names, start=1))
        shown = y.shape[1] - 1
        if len(self.labels) > 2 and known.any():  # The class whose share the column moves most.
            shown = int(table.groupby(number).mean().std().fillna(0).argmax())
            caption = f"The share of {self.labels[shown]!r}. {caption}"
        axes = new_plot((3.0, 2.1), "", "share" if self.labels else "mean label")
        for domain, colour in self.colours.items():
            means = table[shown][u == domain].groupby(number[u == domain]).agg(["mean", "size"])
            means = means[means["size"] >= MIN_PEOPLE]
            axes.plot(bins.places[means.index], means["mean"], ".-", color=colour, linewidth=1.2)
        by_model = predictions[..., shown].mean(1) * target.std + target.mean
        axes.plot(bins.places, by_model, "--", color="black")
        if self.labels:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if bins.names:
            axes.set_xticks(bins.places)
        if self.fields[name].kind == "date":
            dates = AutoDateLocator(minticks=2, maxticks=5)
            axes.xaxis.set_major_locator(dates)
            axes.xaxis.set_major_formatter(ConciseDateFormatter(dates, show_offset=False))
        return Picture(plot_url(axes), caption)

    def _dependence(self, name: str) -> tuple[Bins, Array]:
        """Predict some rows with the column at each bin's median, as (bins, rows, outputs)."""
        if name not in self._dependences:
            field = self.fields[name]
            bins = self._categories(field) if field.kind == "category" else self._quantiles(field)
            changed = self.x[:PREDICTED_ROWS].repeat(len(bins.places), 1, 1)
            for number, rows in enumerate(changed):
                values = self.rows.x[:, field.columns][torch.from_numpy(bins.number == number)]
                rows[:, field.columns] = values[values[:, 0].argsort()[len(values) // 2]]
            outputs = self.model.outputs(changed.flatten(0, 1), "cpu")
            shape = (*changed.shape[:2], self.rows.classes or 1)
            self._dependences[name] = bins, expected(as_array(outputs)).reshape(shape)
        return self._dependences[name]

    def _categories(self, field: Field) -> Bins:
        """Give the commonest categories a bin each. The last category may have no indicator."""
        indicators = self.rows.x[:, field.columns].numpy()
        codes = np.where(indicators.max(1) > 0, indicators.argmax(1), len(field.columns))
        codes[~indicators.any(1)] = -1
        columns = self.model.preprocessing.reader.names
        names = [repr(columns[i].removeprefix(f"{field.name} = ")) for i in field.columns]
        names.append(f"not {names[0]}" if len(names) == 1 else "the others")
        common = pd.Series(codes[codes >= 0]).value_counts().index[:MAX_VALUES].sort_values()
        number = common.get_indexer(pd.Index(codes))
        return Bins(number, np.arange(len(common)) + 1, [names[code] for code in common])

    def _quantiles(self, field: Field) -> Bins:
        first, scaler = field.columns[0], self.model.preprocessing.scaler
        scaled = pd.Series(self.rows.x[:, first].double().numpy())
        ranks = scaled.mask(scaled == 0).rank(pct=True)  # A missing value is scaled to 0.
        if ranks.nunique() > MAX_VALUES:
            ranks = np.ceil(ranks * BINS)
        places = scaled.groupby(ranks).median().to_numpy()
        places = places / float(scaler.factor[first] or 1) + float(scaler.centre[first])
        if field.kind == "date":
            places = (86_400 * places).astype("datetime64[s]")  # They were in days.
        return Bins(pd.factorize(ranks, sort=True)[0], places, [])

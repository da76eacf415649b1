"""How much each of a table's columns matters, and its partial dependence beside the data."""

from functools import cache

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from cmbrl.inputs.dataset import Array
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


class Effects:
    """Describes the columns from training rows. It has none unless the model reads the columns."""

    def __init__(self, model: Model, training: Rows) -> None:
        self.model = model
        self.labels = [str(label) for label in model.preprocessing.target.labels or []]
        fields = model.preprocessing.reader.fields if model.representation.keeps_columns else []
        self.fields = {field.name: field for field in fields if field.kind != "text"}
        """The columns that can be plotted."""
        self.rows = training.sample(PLOTTED_ROWS, torch_generator(0, "effects"))
        count = int(np.clip(EXPLAINED_VALUES // max(len(model.needed_fields()), 1), 20, 300))
        self.x = self.rows.sample(count, torch_generator(0, "explained")).x
        largest = self.rows.u.bincount().argsort(descending=True, stable=True)[:DOMAINS].tolist()
        self.colours = {u: to_hex(colormaps["tab10"](i)) for i, u in enumerate(sorted(largest))}
        sizes = contributions(model, self.x, "cpu").abs().mean() if fields else pd.Series()
        sizes = sizes[sizes > 1e-7].sort_values(ascending=False, kind="stable")
        self.importances = dict(sizes / sizes.sum())
        """Each column's share of the mean absolute Shapley values, the largest first."""
        flagged = {i for f in model.predictor.findings if f.kind != "direction" for i in f.latents}
        self.suspects = [name for name, own in self.fields.items() if flagged & {*own.columns}]
        self.others = [n for n in self.importances if n in self.fields and n not in self.suspects]
        self._dependence = cache(self._partial_dependence)

    def direction(self, name: str) -> str:
        """Say how the prediction follows a column."""
        if name not in self.fields:
            return ""
        _, categories, predictions = self._dependence(name)
        if len(predictions) < 2 or (categories and len(self.labels) > 2):
            return ""
        if categories:
            among = " of the commonest values" if len(categories) == MAX_VALUES else ""
            return f"highest for {categories[predictions[..., -1].mean(1).argmax()]}{among}"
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
        bins, categories, predictions = self._dependence(name)
        target = self.model.preprocessing.target
        y = pd.DataFrame(observed(as_array(self.rows.y), target.classes or 1))
        caption = ", ".join(f"{i}: {own}" for i, own in enumerate(categories, start=1))
        means, shown = y.groupby(bins).mean(), y.shape[1] - 1
        if len(self.labels) > 2:  # The class whose share the column moves most.
            shown = int(means.std().fillna(0).argmax())
            caption = f"The share of {self.labels[shown]!r}. {caption}"
        axes = new_plot((3.0, 2.1), "", "share" if self.labels else "mean label")
        for u, colour in self.colours.items():
            by_bin = y[shown][self.rows.u.numpy() == u].groupby(bins)
            own = by_bin.mean()[by_bin.size() >= MIN_PEOPLE] * target.std + target.mean
            axes.plot(own, ".-", color=colour, linewidth=1.2)
        by_model = predictions[..., shown].mean(1) * target.std + target.mean
        axes.plot(means.index, by_model, "--", color="black")
        if categories:
            axes.set_xticks(means.index)
        if self.fields[name].kind == "date":
            axes.xaxis.set_major_locator(dates := AutoDateLocator(minticks=2, maxticks=5))
            axes.xaxis.set_major_formatter(ConciseDateFormatter(dates, show_offset=False))
        return Picture(plot_url(axes, in_percent="y" if self.labels else ""), caption)

    def _partial_dependence(self, name: str) -> tuple[pd.Series, list[str], Array]:
        """Give the `_bins`, and the predictions at each bin's median as (bins, rows, outputs)."""
        (bins, categories), columns = self._bins(name), self.fields[name].columns
        changed = self.x[:PREDICTED_ROWS].repeat(bins.nunique(), 1, 1)
        for rows, (_, own) in zip(changed, bins.groupby(bins), strict=True):
            values = self.rows.x[:, columns][torch.tensor(own.index)]
            rows[:, columns] = values[values[:, 0].argsort()[len(values) // 2]]
        outputs = expected(as_array(self.model.outputs(changed.flatten(0, 1), "cpu")))
        return bins, categories, outputs.reshape(*changed.shape[:2], self.rows.classes or 1)

    def _bins(self, name: str) -> tuple[pd.Series, list[str]]:
        """Give the place of each row's bin on the axis, or NaN, and the names of any categories."""
        field, preprocessing = self.fields[name], self.model.preprocessing
        x, first = as_array(self.rows.x[:, field.columns]), field.columns[0]
        if field.kind == "category":  # The last category may have no indicator.
            indicators = [preprocessing.reader.names[i] for i in field.columns]
            names = [repr(own.removeprefix(f"{name} = ")) for own in indicators]
            names.append(f"not {names[0]}" if len(names) == 1 else "the others")
            codes = pd.Series(np.where(x.max(1) > 0, x.argmax(1), x.shape[1])).where(x.any(1))
            common = sorted(codes.value_counts().index[:MAX_VALUES])
            places = codes.where(codes.isin(common)).rank(method="dense")
            return places, [names[int(code)] for code in common]
        scaled = pd.Series(x[:, 0]).mask(x[:, 0] == 0)  # A missing value is scaled to 0.
        ranks = scaled.rank(pct=True)
        if ranks.nunique() > MAX_VALUES:
            ranks = np.ceil(ranks * BINS)
        factor, centre = preprocessing.scaler.factor[first], preprocessing.scaler.centre[first]
        places = scaled.groupby(ranks).transform("median") / float(factor or 1) + float(centre)
        return pd.to_datetime(places, unit="D") if field.kind == "date" else places, []

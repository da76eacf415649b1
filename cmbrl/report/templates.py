"""Fill a page's template. A page is one file, with no script and nothing to fetch."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from cmbrl import __version__
from cmbrl.report import advice, wording
from cmbrl.storage.records import Json
from cmbrl.utils.privacy import MIN_PEOPLE


class Axis(NamedTuple):
    """The scale of a forest plot, which is drawn in HTML so that names stay text."""

    low: float
    high: float

    @classmethod
    def of(cls, lines: Iterable[Json], metric: str, *more: float | None) -> "Axis":
        """Make an axis that holds a metric's interval in each set of scores, and `more` values."""
        values = [end for own in lines for end in own["intervals"].get(metric) or [own.get(metric)]]
        known = [value for value in [*values, *more] if value is not None] or [0.0]
        margin = (max(known) - min(known)) / 20 or 0.05
        return cls(min(known) - margin, max(known) + margin)

    def widened(self, ends: list[float]) -> "Axis":
        """Take in an interval, which may be far wider, but at most treble the axis."""
        width = self.high - self.low
        within = (min(max(end, self.low - width), self.high + width) for end in ends)
        return Axis.of([], "", self.low, self.high, *within)

    @property
    def ticks(self) -> list[float]:
        found = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
        return [float(f"{value:.10g}") + 0.0 for value in found if self.low <= value <= self.high]

    def place(self, value: float) -> str:
        return f"{100 * min(max((value - self.low) / (self.high - self.low), 0), 1):.1f}%"


def _commands(text: str) -> Markup:
    """Escape a sentence, and mark its advised commands as code."""
    first, *parts = re.split(advice.CODE, text)
    spans = zip(parts[1::3], parts[2::3], strict=True)
    return Markup().join([first, *(Markup("<code>%s</code>%s") % span for span in spans)])


_ENVIRONMENT = Environment(
    loader=PackageLoader("cmbrl.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals.update(vars(wording), Axis=Axis, version=__version__, MIN_PEOPLE=MIN_PEOPLE)
_ENVIRONMENT.filters.update(share="{:.0%}".format, count="{:,}".format, commands=_commands)


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(**values)

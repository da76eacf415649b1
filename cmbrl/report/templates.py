"""Fill a page's template. A page is one file, with no script and nothing to fetch."""

import base64
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from cmbrl import __version__
from cmbrl.report import wording


def data_url(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


class Axis(NamedTuple):
    """The scale of a forest plot, which is drawn in HTML so that names stay text."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float | None]) -> "Axis":
        known = [value for value in values if value is not None] or [0.0]
        margin = (max(known) - min(known)) / 20 or 0.05
        return cls(min(known) - margin, max(known) + margin)

    def place(self, value: float) -> str:
        return f"{100 * min(max((value - self.low) / (self.high - self.low), 0), 1):.1f}%"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("cmbrl.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(vars(wording), version=__version__)
    environment.filters["count"] = "{:,}".format
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)

"""The parts of a run's outputs that may leave its folder: none that shows a row of the data.

A template puts such parts in the macro `examples`. Users' text is escaped, so it cannot imitate
the comments that mark them.
"""

import base64
import re
from typing import Any

LEFT_OUT = (
    '<p class="quiet">This copy leaves out what quotes or shows the data. '
    "The report in the output folder has it.</p>"
)


def without_examples(page: str) -> str:
    return re.sub("<!-- examples -->.*?<!-- end -->", LEFT_OUT, page, flags=re.DOTALL)


def without_notes(metrics: dict[str, Any]) -> dict[str, Any]:
    """The notes on the data quote cells, and name image files."""
    return metrics | {"data": metrics["data"] | {"notes": []}}


def plots_in(page: str) -> dict[str, bytes]:
    """Take the plots that have an id out of a report, which is quicker than to draw them again."""
    found = re.findall(r'<img id="([\w-]+)" src="data:image/png;base64,([^"]*)"', page)
    return {name: base64.b64decode(image) for name, image in found}

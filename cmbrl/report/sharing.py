"""The parts of a run's outputs that may leave its folder: none that shows a row of the data.

A template puts such parts in the macro `examples`. Users' text is escaped, so it cannot imitate
the comments that mark them.
"""

import base64
import re
from typing import Any

from cmbrl.evaluation.subgroups import LOCAL

LEFT_OUT = (
    '<p class="quiet">This copy leaves out what quotes or shows the data. '
    "The report in the output folder has it.</p>"
)


def without_examples(page: str) -> str:
    return re.sub("<!-- examples -->.*?<!-- end -->", LEFT_OUT, page, flags=re.DOTALL)


def without_notes(metrics: dict[str, Any]) -> dict[str, Any]:
    """Leave out the notes, which quote cells and name files, and the subgroups that stay local."""
    if "subgroups" in metrics:
        splits = {split: without_local(by) for split, by in metrics["subgroups"].items()}
        metrics = metrics | {"subgroups": splits}
    return metrics | {"data": metrics["data"] | {"notes": []}}


def without_local_columns(metrics: dict[str, Any]) -> dict[str, Any]:
    """Leave out of an evaluation the columns of `--by` that stay local."""
    by = without_local(metrics["by"])
    return metrics | {"by": by, "batches": [name for name in metrics["batches"] if name in by]}


def without_local(by: dict[str, Any]) -> dict[str, Any]:
    return {n: parts for n, parts in by.items() if not any(LOCAL in p for p in parts.values())}


def plots_in(page: str) -> dict[str, bytes]:
    """Take the plots that have an id out of a report, which is quicker than to draw them again."""
    found = re.findall(r'<img id="([\w-]+)" src="data:image/png;base64,([^"]*)"', page)
    return {name: base64.b64decode(image) for name, image in found}

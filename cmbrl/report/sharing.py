"""The copies of a page and of metrics.json that may leave the output folder.

They show no row of the data, and no score of under five people. A template marks what must stay
with HTML comments. Users' text is escaped, so it cannot imitate those.
"""

import base64
import re

from cmbrl.evaluation.subgroups import LOCAL, too_few_people
from cmbrl.storage.records import Json

PRIVATE = "<!-- examples -->.*?<!-- end -->|<!-- few people -->.*?(?=</body>)"
LEFT_OUT = (
    '<p class="quiet">This copy leaves out what shows the data, or could identify a few people. '
    "The page in the output folder is complete.</p>"
)


def shareable_page(page: str) -> str:
    return re.sub(PRIVATE, LEFT_OUT, page, flags=re.DOTALL)


def small_splits(metrics: Json) -> list[str]:
    """Name the splits of a run whose scores are of too few people to be shared."""
    return [s for s in ("validation", "test", "returning") if too_few_people(metrics.get(s))]


def shareable_metrics(metrics: Json) -> Json:
    """Leave out of a run's metrics the notes, the local subgroups and the `small_splits`."""
    shared = metrics | {"data": metrics["data"] | {"notes": []}}
    if "subgroups" in metrics:
        shared["subgroups"] = {s: _without_local(by) for s, by in metrics["subgroups"].items()}
    for split in small_splits(metrics):
        shared = _without_split(shared, split)
        if split == "test":
            shared |= {"adapted": None, "lost_links": {}}
            shared["data"] |= {"unseen_domains": {}, "mostly_missing": {}}
    return shared


def _without_split(metrics: Json, split: str) -> Json:
    """Set the split to None wherever it is scored or counted, at any depth."""
    found = dict(metrics)
    for key, value in metrics.items():
        if key == split:
            found[key] = None
        elif isinstance(value, dict) and key != "per_domain":  # A domain may be named "test".
            found[key] = _without_split(value, split)
    return found


def without_local_columns(metrics: Json) -> Json:
    """Leave out of an evaluation's metrics the columns whose scores must stay local."""
    by = _without_local(metrics["by"])
    return metrics | {"by": by, "batches": [name for name in metrics["batches"] if name in by]}


def _without_local(by: Json) -> Json:
    return {
        name: parts for name, parts in by.items() if not any(LOCAL in p for p in parts.values())
    }


def plots_in(page: str) -> dict[str, bytes]:
    """Extract the plots that have an id from a page, which is quicker than drawing them again."""
    found = re.findall(r'<img id="([\w-]+)" src="data:image/png;base64,([^"]*)"', page)
    return {name: base64.b64decode(image) for name, image in found}

"""Upgrades of the preprocessing of tables and arrays."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from cmbrl.storage.upgrades import Upgrade


def _preprocessing(fields: dict[str, Any], tensors: dict[str, Tensor], version: int) -> None:
    if version == 1:
        unbounded = torch.tensor([[-torch.inf], [torch.inf]], dtype=torch.float64)
        tensors["bounds"] = unbounded.repeat(1, len(tensors["centre"]))
    if fields["kind"] != "table":
        return
    fields["reader"].setdefault("text", [])
    for column in fields["reader"]["columns"]:
        if column["kind"] == "category":
            column["categories"] = [key.removesuffix(" 00:00:00") for key in column["categories"]]
        if column["kind"] != "date":
            continue
        if version == 1:
            day_first = column.pop("day_first")
            separators = {True: "/-.", False: "/-", None: ""}[day_first]
            column["orders"] = dict.fromkeys(separators, day_first)
        # Those releases moved times to UTC, and put two-digit years within 50 years of 2026.
        column["format"] = {"orders": column.pop("orders"), "zone": "UTC", "years": [1976, 2075]}


UPGRADES_TO_3: dict[str, "Upgrade"] = {"coding": _preprocessing}

"""Rewrite the records of earlier format versions as the present one has them.

No other code knows of old formats. Each module lists, by the name of the record, functions that
change its fields and tensors in place. They see plain data, and none of the library's classes.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cmbrl.storage.upgrades import backbones, blanket, new_domain, phases, tables

Upgrade = Callable[[dict[str, Any], dict[str, Tensor], int], None]


def upgrade(name: str, fields: dict[str, Any], tensors: dict[str, Tensor], version: int) -> None:
    if version < 3:
        for module in (tables, backbones, phases, new_domain):
            if step := module.UPGRADES.get(name):
                step(fields, tensors, version)
    for module in (tables, backbones, phases, blanket, new_domain):
        if step := getattr(module, "UPGRADES_TO_4", {}).get(name):
            step(fields, tensors, version)

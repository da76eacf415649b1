"""Rewrite the records of earlier format versions as the present one has them.

No other code knows of old formats. Each module lists, by the name of the record, functions that
change its fields and tensors in place. They see plain data, and none of the library's classes.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cmbrl.storage.upgrades import blanket, inputs, new_domain, phases

Upgrade = Callable[[dict[str, Any], dict[str, Tensor], int], None]


_TO_VERSION = {
    3: [module.UPGRADES_TO_3 for module in (inputs, phases, new_domain)],
    4: [module.UPGRADES_TO_4 for module in (inputs, phases, blanket, new_domain)],
}


def upgrade(name: str, fields: dict[str, Any], tensors: dict[str, Tensor], version: int) -> None:
    """Take a record of that version through each later one."""
    for later, upgrades in _TO_VERSION.items():
        for by_record in upgrades:
            if version < later and name in by_record:
                by_record[name](fields, tensors, version)

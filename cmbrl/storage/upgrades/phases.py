"""Upgrades of the results of the three phases."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cmbrl.storage.upgrades import Upgrade

UPGRADES: dict[str, "Upgrade"] = {}

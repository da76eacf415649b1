"""Upgrades of the preprocessing of tables and arrays."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cmbrl.storage.upgrades import Upgrade

UPGRADES: dict[str, "Upgrade"] = {}

"""Upgrades of what the audit and adaptation store."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cmbrl.storage.upgrades import Upgrade

UPGRADES: dict[str, "Upgrade"] = {}

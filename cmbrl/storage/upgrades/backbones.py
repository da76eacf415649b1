"""Upgrades of the networks that read images and text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cmbrl.storage.upgrades import Upgrade

UPGRADES: dict[str, "Upgrade"] = {}

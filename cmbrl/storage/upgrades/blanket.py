"""Upgrades of the results of Phase II."""

from typing import Any

import torch
from torch import Tensor


def unrecorded_folds(groups: Tensor, generator: torch.Generator) -> Tensor:
    """Deal the groups into four folds at random, as version 1 did without storing them.

    That takes the rows and the seed, so it cannot be done as the record is read.
    """
    distinct, group = groups.cpu().unique(return_inverse=True)
    return (torch.randperm(len(distinct), generator=generator) % 4)[group]


def _blanket(fields: dict[str, Any], tensors: dict[str, Tensor], version: int) -> None:
    for test in fields["decisions"]:
        test["given_mask"] = test.pop("given")
    fields["decisions"] = [{"class": "RecordedTest", "fields": t} for t in fields["decisions"]]


UPGRADES_TO_4 = {"blanket": _blanket}

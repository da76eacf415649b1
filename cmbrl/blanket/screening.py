"""The first half of Phase II: train the predictor behind the tests, and run the fast search."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from cmbrl.blanket.custom import CustomTest
from cmbrl.blanket.entropy import EntropyTest
from cmbrl.blanket.evidence import Evidence
from cmbrl.blanket.heldout import HeldOutTest
from cmbrl.blanket.search import Map, fast_search
from cmbrl.nn.crossfit import Curve
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import BlanketParams
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.utils import limits
from cmbrl.utils.folds import Folds
from cmbrl.utils.plugins import is_import_path
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

FOLDS, MANY_ROWS = 4, 6_000
"""From so many rows on, half of them train a predictor well enough, and two folds do."""
TESTS: dict[str, type[HeldOutTest] | type[EntropyTest]] = {
    "heldout": HeldOutTest,
    "entropy": EntropyTest,
}


@dataclass(frozen=True)
class Screening:
    test: str
    search: str
    max_rows: int
    network: MLP | None
    """None if there is nothing to test, or if the test is the user's own."""
    evidence: list[Evidence]
    curve: Curve
    fold: Tensor | None = None
    """That of each tested row. The network's member of that number has not seen the row."""

    def restore_test(
        self, latents: Rows, seed: int, device: torch.device
    ) -> HeldOutTest | EntropyTest | CustomTest | None:
        """Rebuild the test that gave the evidence, for the rest of the search."""
        if is_import_path(self.test):
            return CustomTest(self.test, _tested_rows(latents, self.max_rows, seed, device))
        if self.network is None:
            return None
        rows, fold = _tested_rows(latents, self.max_rows, seed, device), self.fold
        if fold is None:  # Format version 1 dealt the groups at random, and stored no folds.
            distinct, group = rows.group.cpu().unique(return_inverse=True)
            shuffled = torch.randperm(len(distinct), generator=torch_generator(seed, "folds"))
            fold = (shuffled % FOLDS)[group]
        folds = Folds(rows, self.network.members, seed, fold)
        return TESTS[self.test](self.network.to(device), rows, folds, seed)

    def save(self, folder: Path) -> None:
        save_parts(folder, "screening", **vars(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**load_parts(folder, "screening", [MLP, Evidence], required=True))


def screen_latents(
    latents: Rows, params: BlanketParams, seed: int, device: torch.device, map_: Map = map
) -> Screening:
    test, search, max_rows = params.test, params.search, params.max_rows
    count = latents.x.shape[1]
    if test == "none" or search == "pc" or count == 0:
        return Screening(test, search, max_rows, None, [], [])
    limits.refuse_above(limits.TESTED_LATENTS, count, "latents to test", "Set latent.encoder to x.")
    rows = _tested_rows(latents, max_rows, seed, device)
    if is_import_path(test):
        own = CustomTest(test, rows)
        found = [] if search == "iamb" else fast_search(own, count, map_)
        return Screening(test, search, max_rows, None, found, [])
    folds = Folds(rows, 2 if test == "heldout" and len(rows) >= MANY_ROWS else FOLDS, seed)
    network, curve = TESTS[test].train(rows, folds, params.max_steps, seed)
    evidence = []
    if search != "iamb":
        evidence = fast_search(TESTS[test](network, rows, folds, seed), count, map_)
    return Screening(test, search, max_rows, network, evidence, curve, folds.fold)


def _tested_rows(latents: Rows, limit: int, seed: int, device: torch.device) -> Rows:
    return latents.sample(limit, torch_generator(seed, "tested rows")).to(device)

"""The second half of Phase II: verify the fast search's answer, and record every test."""

from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Self

import pandas as pd
import torch

from cmbrl.blanket.custom import CustomTest, one_row_per_group
from cmbrl.blanket.evidence import FalseDiscoveryRate, Rule, Threshold
from cmbrl.blanket.heldout import HeldOutTest
from cmbrl.blanket.iamb import iamb
from cmbrl.blanket.parents import label_parents
from cmbrl.blanket.screening import Screening
from cmbrl.blanket.search import Decision, Search, verify, widen
from cmbrl.params.schema import BlanketParams
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

LENIENT_LEVELS = (0.25, 0.75)
LENIENT_BELOW_ROWS = 10_000


@dataclass(frozen=True)
class Blanket:
    selected: list[int]
    """In a trained model, with any further latents that the predictor takes."""
    latents: int
    """How many latents they were selected from."""
    level: float | None
    """The level of the search that gave the blanket. None if nothing was tested."""
    converged: bool
    decisions: list[Decision]
    """Every test, those of the other levels that were tried included."""

    def last_tests(self) -> list[Decision]:
        """Each latent's last test in the search that gave the blanket."""
        last = {test.latent: test for test in self.decisions if test.level == self.level}
        return [last[latent] for latent in sorted(last)]

    @property
    def members(self) -> list[int]:
        """The tests' own answer."""
        if not self.decisions:
            return self.selected
        return [test.latent for test in self.last_tests() if test.dependent]

    def widenings(self) -> list[list[int]]:
        """List the blanket, and ever larger sets that add the other latents by their tests."""
        tests = [test for test in self.last_tests() if test.latent not in self.selected]
        tests.sort(key=lambda test: (test.p_value or 0, -test.estimate))
        counts = sorted({round(share * len(tests)) for share in (0, 0.25, 0.5, 1)})
        return [sorted([*self.selected, *(test.latent for test in tests[:n])]) for n in counts]

    def tests_table(self, names: list[str]) -> pd.DataFrame:
        columns = [field.name for field in fields(Decision)]
        table = pd.DataFrame([vars(decision) for decision in self.decisions], columns=columns)
        table.insert(3, "name", [names[decision.latent] for decision in self.decisions])
        return table

    def save(self, folder: Path) -> None:
        # A conditioning set as a hexadecimal bit mask keeps N tests on N latents from filling
        # N^2 lines.
        decisions = [
            {**vars(decision), "given": format(sum(1 << i for i in decision.given), "x")}
            for decision in self.decisions
        ]
        save_parts(folder, "blanket", **vars(self) | {"decisions": decisions})

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = load_parts(folder, "blanket", [], required=True)
        for decision in stored["decisions"]:
            mask = int(decision["given"], 16)
            decision["given"] = [i for i in range(mask.bit_length()) if mask >> i & 1]
        stored["decisions"] = [Decision(**decision) for decision in stored["decisions"]]
        return cls(**stored)


def verify_blanket(
    latents: Rows, screening: Screening, params: BlanketParams, seed: int, device: torch.device
) -> Blanket:
    """Finish the search, and add the latents that the user wants to keep."""
    found = _search(latents, screening, params, seed, device)
    return replace(found, selected=sorted({*found.selected, *latents.hints.keep}))


def _search(
    latents: Rows, screening: Screening, params: BlanketParams, seed: int, device: torch.device
) -> Blanket:
    """For prediction a missed member costs more than an extra one. So with `lenient` and few rows,
    the tests are also judged at higher levels, and the lowest held-out loss picks the blanket."""
    count, level, max_rounds = latents.x.shape[1], params.level, params.max_rounds
    if screening.search == "pc" and count:
        rows = latents.sample(screening.max_rows, torch_generator(seed, "tested rows"))
        return Blanket(label_parents(one_row_per_group(rows), level, seed), count, level, True, [])
    test = screening.restore_test(latents, seed, device)
    if test is None:
        return Blanket(list(range(count)), count, None, True, [])
    cached = cache(test)

    def search(rule: Rule) -> Search:
        if screening.search == "iamb":
            return iamb(cached, rule, count)
        return verify(cached, rule, screening.evidence, max_rounds)

    if not isinstance(test, HeldOutTest):
        has_p_values = isinstance(test, CustomTest)
        rule = FalseDiscoveryRate(level, count) if has_p_values else Threshold(params.threshold)
        only = search(rule)
        return Blanket(only.selected, count, rule.level, only.converged, only.decisions)
    least = 0.0
    if latents.hints.identified and params.min_effect:
        # No unmixing is exact, and enough rows would show each latent's trace of the others.
        everything, nothing = frozenset(range(count)), frozenset[int]()
        information = test.held_out_loss(nothing) - test.held_out_loss(everything)
        least = params.min_effect * information
    levels = [level]
    if params.lenient and len(latents) < LENIENT_BELOW_ROWS:
        levels += [higher for higher in LENIENT_LEVELS if higher > level]
    searches = {level: search(FalseDiscoveryRate(level, count, least))}
    for tried in levels[1:]:
        searches[tried] = widen(searches[level], FalseDiscoveryRate(tried, count))
    best = min(levels, key=lambda tried: test.held_out_loss(frozenset(searches[tried].selected)))
    decisions = [decision for found in searches.values() for decision in found.decisions]
    return Blanket(searches[best].selected, count, best, searches[best].converged, decisions)

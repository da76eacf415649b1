"""Phase II, in two halves that DVC runs as stages.

`screen_latents` trains the predictor behind the tests, and runs step 1 of Algorithm 1.
`verify_blanket` runs step 2, and records every test.
"""

import inspect
import math
from dataclasses import dataclass, fields, replace
from functools import cache

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.blanket import search
from cmbrl.blanket.entropy import EntropyTest
from cmbrl.blanket.heldout import HeldOutTest
from cmbrl.blanket.search import Evidence, FalseDiscoveryRate, Map, RecordedTest, Rule, Threshold
from cmbrl.errors import InputError
from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import Curve
from cmbrl.params.schema import BlanketParams
from cmbrl.storage.parts import Record
from cmbrl.storage.upgrades.blanket import unrecorded_folds
from cmbrl.utils import limits
from cmbrl.utils.folds import Folds
from cmbrl.utils.groups import MIN_GROUPS, Groups
from cmbrl.utils.plugins import import_object, one_line
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

MANY_ROWS = 6_000
"""From so many rows on, half of them train a predictor well enough, so two folds replace four."""
LENIENT_LEVELS = (0.25, 0.75)
LENIENT_BELOW_ROWS = 10_000
TESTS: dict[str, type[HeldOutTest | EntropyTest]] = {"heldout": HeldOutTest, "entropy": EntropyTest}


def one_row_per_group(rows: Rows) -> Rows:
    """Take independent rows, for a test that knows nothing of groups."""
    index = Groups.at_least(MIN_GROUPS, rows.group).index.cpu().numpy()
    return rows.take(torch.from_numpy(np.unique(index, return_index=True)[1]))


class CustomTest:
    """A user's own test, named as `package.module:Name`.

    It is called with the arrays z, y and given, and returns an effect and a p-value.
    It gets `groups`, `weights` and `domains` if it names them. One that does not name `groups`
    takes its rows to be independent, and so gets one row of each group.
    """

    def __init__(self, path: str, rows: Rows) -> None:
        self.path = path
        self.function = import_object(path)
        rows = rows.to(CPU)
        if not inspect.isroutine(self.function):
            raise InputError(f"The test {path!r} is not a function. See docs/extending.md.")
        named = inspect.signature(self.function).parameters
        if rows.weight is not None and "weights" not in named:
            raise InputError(f"The rows have weights, and the test {path!r} takes no `weights`.")
        if "groups" not in named:
            rows = one_row_per_group(rows)
        self.z = rows.x.double().numpy()
        self.y = rows.y.numpy()
        extras = {"groups": rows.group, "weights": rows.weight, "domains": rows.u}
        self.extras = {key: own for key, own in extras.items() if key in named and own is not None}

    def __call__(self, latent: int, given: frozenset[int]) -> Evidence:
        arrays = self.z[:, latent].copy(), self.y.copy(), self.z[:, sorted(given)]
        try:
            extras = {key: own.numpy().copy() for key, own in self.extras.items()}
            effect, p_value = map(float, self.function(*arrays, **extras))
        except Exception as error:
            raise InputError(
                f"The test {self.path!r} gave no effect and p-value: {one_line(error)}."
            ) from error
        if not (math.isfinite(effect) and 0 <= p_value <= 1):
            raise InputError(f"The test {self.path!r} gave the effect {effect} and p = {p_value}.")
        return Evidence(effect, p_value)


@dataclass(frozen=True)
class Screening:
    """The result of the fast search, with what it takes to go on testing."""

    test: str
    search: str
    max_rows: int
    network: MLP | None
    """None if there is nothing to test, or if the test is the user's own."""
    evidence: list[Evidence]
    curve: Curve
    fold: Tensor | None = None
    """Each tested row's fold. The network's member of that number has not seen the row."""

    def tested_rows(self, latents: Rows, seed: int) -> Rows:
        return latents.sample(self.max_rows, torch_generator(seed, "tested rows"))

    def independence_test(
        self, latents: Rows, seed: int, device: torch.device
    ) -> HeldOutTest | EntropyTest | CustomTest:
        rows = self.tested_rows(latents, seed).to(device)
        if self.network is None:
            return CustomTest(self.test, rows)
        fold = self.fold
        if fold is None:
            fold = unrecorded_folds(rows.group, torch_generator(seed, "folds"))
        folds = Folds(rows, self.network.members, seed, fold)
        return TESTS[self.test](self.network.to(device), rows, folds, seed)


SCREENING = Record("screening", Screening, (MLP, Evidence))


def screen_latents(
    latents: Rows, params: BlanketParams, seed: int, device: torch.device, map_: Map = map
) -> Screening:
    """Train the tests' predictor, and run the fast search. `map_` may run its tests in parallel."""
    screening = Screening(params.test, params.search, params.max_rows, None, [], [])
    count = latents.x.shape[1]
    if params.test == "none" or params.search == "pc" or count == 0:
        return screening
    limits.refuse_above(limits.TESTED_LATENTS, count, "latents to test", "Set latent.encoder to x.")
    if params.test in TESTS:
        rows = screening.tested_rows(latents, seed).to(device)
        folds = Folds(rows, 2 if params.test == "heldout" and len(rows) >= MANY_ROWS else 4, seed)
        network, curve = TESTS[params.test].train(rows, folds, params.max_steps, seed)
        screening = replace(screening, network=network, curve=curve, fold=folds.fold)
    if params.search == "iamb":
        return screening
    test = screening.independence_test(latents, seed, device)
    return replace(screening, evidence=search.fast_search(test, count, map_))


@dataclass(frozen=True)
class Blanket:
    """The selected latents, and the tests that chose them."""

    selected: list[int]
    latents: int
    """How many latents they were selected from."""
    level: float | None
    """The level of the search that gave the blanket. None if nothing was tested."""
    converged: bool
    decisions: list[RecordedTest]
    """Every test, those of the other levels that were tried included."""

    def last_tests(self) -> list[RecordedTest]:
        """List each latent's last test in the search that gave the blanket."""
        last = {test.latent: test for test in self.decisions if test.level == self.level}
        return [last[latent] for latent in sorted(last)]

    @property
    def members(self) -> list[int]:
        """The latents that the tests selected, without any that were added afterwards."""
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
        """Make a table with a row for each test."""
        columns = [field.name.removesuffix("_mask") for field in fields(RecordedTest)]
        rows = [vars(test) | {"given": test.given} for test in self.decisions]
        table = pd.DataFrame(rows, columns=columns)
        table.insert(3, "name", [names[test.latent] for test in self.decisions])
        return table


BLANKET = Record("blanket", Blanket, (RecordedTest,))


def verify_blanket(
    latents: Rows, screening: Screening, params: BlanketParams, seed: int, device: torch.device
) -> Blanket:
    """Finish the search, and add the latents that the user wants to keep."""
    count, keep = latents.x.shape[1], latents.hints.keep
    if screening.search == "pc" and count:
        rows = one_row_per_group(screening.tested_rows(latents, seed))
        parents = search.label_parents(rows, params.level, seed)
        return Blanket(sorted({*parents, *keep}), count, params.level, True, [])
    if screening.test == "none" or count == 0:
        return Blanket(list(range(count)), count, None, True, [])

    test = screening.independence_test(latents, seed, device)
    rule: Rule = FalseDiscoveryRate(params.level, count)
    if isinstance(test, EntropyTest):
        rule = Threshold(params.threshold)
    elif isinstance(test, HeldOutTest) and latents.hints.identified:
        # No unmixing is exact, and enough rows would show each latent's trace of the others.
        everything = frozenset(range(count))
        information = test.held_out_loss(frozenset()) - test.held_out_loss(everything)
        rule = FalseDiscoveryRate(params.level, count, params.min_effect * information)
    if screening.search == "iamb":
        best = search.iamb(cache(test), rule, count)
    else:
        best = search.forward_backward_search(
            cache(test), rule, screening.evidence, params.max_rounds
        )

    searches = [best]
    if isinstance(test, HeldOutTest) and params.lenient and len(latents) < LENIENT_BELOW_ROWS:
        # For prediction a missed member costs more than an extra one. So the tests are also
        # judged at higher levels, and the lowest held-out loss picks the blanket.
        higher = [level for level in LENIENT_LEVELS if level > params.level]
        searches += [search.widen(best, FalseDiscoveryRate(level, count)) for level in higher]
        best = min(searches, key=lambda found: test.held_out_loss(found.selected))
    decisions = [decision for found in searches for decision in found.decisions]
    return Blanket(
        sorted({*best.selected, *keep}), count, best.rule.level, best.converged, decisions
    )

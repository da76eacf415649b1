"""Algorithm 1: search for the Markov blanket. It works with any independence test and any rule.

Step 1 is `fast_search`, and step 2 is `forward_backward_search`. The searches that it is compared
with come last: IAMB, and the PC algorithm of iCaRL.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from cmbrl.errors import InputError
from cmbrl.utils.progress import map_in_threads, progress
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator

PC_LATENTS = 64
PC_CLASSES = 16
PC_TESTS = 300_000
"""PC's conditioning sets grow until one size could take more tests than this."""


@dataclass(frozen=True)
class Evidence:
    """The result of testing whether y and latent z_i are independent given the latents C."""

    estimate: float
    """I(y; z_i | C) in nats."""
    p_value: float | None = None
    effect: float | None = None
    """A second estimate in nats, which is far more precise where it is small."""


Map = Callable[[Callable[[int], Evidence], Sequence[int]], Iterable[Evidence]]
Step = Literal["fast", "backward", "forward"]
IndependenceTest = Callable[[int, frozenset[int]], Evidence]
"""Maps (i, C) to evidence. It must be a pure function, and safe to call from several threads."""


@dataclass(frozen=True)
class Threshold:
    """The paper's rule: dependent unless the estimate is below alpha."""

    level: float

    def screen(self, evidence: Sequence[Evidence]) -> list[bool]:
        return [self.keeps(item, 1) for item in evidence]

    def keeps(self, evidence: Evidence, size: int) -> bool:
        return evidence.estimate >= self.level

    adds = keeps


@dataclass(frozen=True)
class FalseDiscoveryRate:
    """The Benjamini-Hochberg rule: each of k members among N latents needs p <= level * k / N.

    Joining takes five times stronger evidence than staying, or a noisy test would make the search
    drop and add the same latents for ever.
    """

    level: float
    latents: int
    min_effect: float = 0.0
    """In nats. A smaller effect shows no dependence, however significant it is."""

    def screen(self, evidence: Sequence[Evidence]) -> list[bool]:
        ranked = enumerate(sorted(evidence, key=self._p_value), start=1)
        size = max((rank for rank, item in ranked if self.keeps(item, rank)), default=1)
        return [self.keeps(item, size) for item in evidence]

    def keeps(self, evidence: Evidence, size: int) -> bool:
        return self._p_value(evidence) <= self.level * size / self.latents

    def adds(self, evidence: Evidence, size: int) -> bool:
        return self._p_value(evidence) <= self.level * size / self.latents / 5

    def _p_value(self, evidence: Evidence) -> float:
        is_slight = evidence.effect is not None and evidence.effect < self.min_effect
        return 1.0 if is_slight or evidence.p_value is None else evidence.p_value


Rule = Threshold | FalseDiscoveryRate
"""Decides whether evidence shows dependence.

`screen` judges all the tests of the fast search together. `keeps` judges a member of the blanket,
and `adds` a latent outside it. Their `size` is that of the blanket with the tested latent.
"""


@dataclass(frozen=True)
class RecordedTest:
    """One test of a search, and its decision."""

    step: Step
    round: int
    latent: int
    given_mask: str
    """The conditioning set as a hexadecimal bit mask. As lists, N tests would store N² numbers."""
    estimate: float
    p_value: float | None
    level: float
    dependent: bool

    @property
    def given(self) -> list[int]:
        mask = int(self.given_mask, 16)
        return [i for i in range(mask.bit_length()) if mask >> i & 1]


@dataclass
class Search:
    """The state of a search: the blanket so far, and every test that led to it."""

    test: IndependenceTest
    rule: Rule
    selected: frozenset[int] = frozenset()
    decisions: list[RecordedTest] = field(default_factory=list)
    rounds: int = 0
    converged: bool = True

    def record(
        self, step: Step, latent: int, given: Iterable[int], found: Evidence, dependent: bool
    ) -> None:
        """Note a decision. The latent is then a member if it is dependent, and otherwise not."""
        mask = format(sum(1 << i for i in given), "x")
        result = found.estimate, found.p_value, self.rule.level, dependent
        self.decisions.append(RecordedTest(step, self.rounds, latent, mask, *result))
        self.selected = self.selected | {latent} if dependent else self.selected - {latent}

    def backward_pass(self, members: list[int]) -> None:
        """Drop each member that is independent of y given the rest of the blanket."""
        for i in progress(members, f"Phase II: backward pass {self.rounds}", "test"):
            rest = self.selected - {i}
            found = self.test(i, rest)
            self.record("backward", i, rest, found, self.rule.keeps(found, len(self.selected)))

    def forward_pass(self, others: list[int]) -> None:
        """Add each other latent that depends on y given the blanket."""
        for i in progress(others, f"Phase II: forward pass {self.rounds}", "test"):
            found = self.test(i, self.selected)
            dependent = self.rule.adds(found, len(self.selected) + 1)
            self.record("forward", i, self.selected, found, dependent)


def in_threads(test: Callable[[int], Evidence], latents: Sequence[int]) -> list[Evidence]:
    """Run the tests on every core."""
    return map_in_threads(test, latents, "Phase II: fast search", "test")


def fast_search(test: IndependenceTest, latents: int, map_: Map = map) -> list[Evidence]:
    """Step 1: test each latent given all the others. The N tests are independent of each other."""
    everything = frozenset(range(latents))
    return list(map_(lambda latent: test(latent, everything - {latent}), range(latents)))


def forward_backward_search(
    test: IndependenceTest, rule: Rule, fast: Sequence[Evidence], max_rounds: int
) -> Search:
    """Step 2: backward and forward passes until nothing changes. k rounds make (k + 1) N tests.

    Both passes are sequential. Two copies of one signal each look redundant given the other, and
    exactly one of them has to end up in the blanket.
    """
    everything = frozenset(range(len(fast)))
    search = Search(test, rule)
    for i, dependent in enumerate(rule.screen(fast)):
        search.record("fast", i, everything - {i}, fast[i], dependent)
    # Of two latents that share a signal, the stronger should be the one that stays or joins.
    strongest_first = sorted(everything, key=lambda i: (-fast[i].estimate, i))
    visited: list[frozenset[int]] = []
    while search.selected not in visited and search.rounds < max_rounds:
        visited.append(search.selected)
        search.rounds += 1
        members = [i for i in reversed(strongest_first) if i in search.selected]
        others = [i for i in strongest_first if i not in search.selected]
        search.backward_pass(members)
        search.forward_pass(others)
    search.converged = search.selected == visited[-1]
    return search


def widen(search: Search, rule: Rule) -> Search:
    """Judge each latent's last test again by a more lenient rule, which takes no new test.

    Members stay. The others join in the order of their p-values, up to the last that passes.
    """
    last = {decision.latent: decision for decision in search.decisions}
    others = sorted(last.keys() - search.selected, key=lambda i: (last[i].p_value, i))
    selected = search.selected
    for rank, i in enumerate(others, start=1):
        if rule.adds(Evidence(last[i].estimate, last[i].p_value), len(search.selected) + rank):
            selected = search.selected.union(others[:rank])
    decisions = [replace(last[i], level=rule.level, dependent=i in selected) for i in sorted(last)]
    return replace(search, rule=rule, selected=selected, decisions=decisions)


def iamb(test: IndependenceTest, rule: Rule, latents: int) -> Search:
    """Run IAMB (Tsamardinos et al., 2003): add the most dependent latent until none is.

    Then one backward pass drops those that have become redundant. Each addition tests every latent
    outside the blanket, so k members take about (k + 1) N tests.
    """
    search = Search(test, rule, rounds=1)
    added: list[int] = []
    while len(added) < latents:
        given = search.selected
        found = {i: test(i, given) for i in range(latents) if i not in given}
        best = min(found, key=lambda i: (found[i].p_value or 0, -found[i].estimate))
        joins = rule.keeps(found[best], len(added) + 1)
        for i, evidence in found.items():
            search.record("forward", i, given, evidence, joins and i == best)
        if not joins:
            break
        added.append(best)
    search.backward_pass(added)
    return search


def label_parents(rows: Rows, level: float, seed: int) -> list[int]:
    """Find the label's parents by the PC algorithm, as iCaRL does (Lu et al., 2022).

    A neighbour whose edge PC cannot direct may be a parent, and is kept. Each class is a node.
    Of many latents, PC gets those that correlate most with the label.
    """
    try:
        from causallearn.search.ConstraintBased.PC import pc
    except ModuleNotFoundError:
        raise InputError('The method icarl needs causal-learn: pip install ".[icarl]".') from None

    y = rows.y.cpu().numpy()
    labels = y[:, None]
    if rows.classes is not None:
        commonest = np.argsort(-np.bincount(y))[: 1 if rows.classes == 2 else PC_CLASSES]
        labels = labels == commonest
    data = np.hstack([labels, rows.x.double().cpu().numpy()])
    # Fisher's test fails on constant and duplicate columns, unless they get a little noise.
    data += 1e-4 * numpy_generator(seed, "pc").normal(size=data.shape)
    data = (data - data.mean(0)) / data.std(0)
    labels, latents = np.hsplit(data, [labels.shape[1]])
    candidates = np.argsort(-np.square(labels.T @ latents).sum(0))[:PC_LATENTS]
    nodes = labels.shape[1] + len(candidates)
    depth = 1
    while depth < nodes - 2 and nodes**2 * math.comb(nodes - 2, depth + 1) <= PC_TESTS:
        depth += 1
    if len(rows) < depth + 6:
        return sorted(candidates.tolist())
    table = np.hstack([labels, latents[:, candidates]])
    ends = pc(table, level, "fisherz", show_progress=False, max_k=depth).G.graph
    # ends[a, b] is -1 for a tail at a, and 1 for an arrowhead there.
    tails = ends[labels.shape[1] :, : labels.shape[1]] == -1
    return sorted(candidates[tails.any(1)].tolist())

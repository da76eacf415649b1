"""Algorithm 1: search for the Markov blanket. It works with any independence test and any rule.

Step 1 is `fast_search`, and step 2 is `forward_backward_search`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from cmbrl.blanket.evidence import Evidence, IndependenceTest, Rule
from cmbrl.utils.progress import map_in_threads, progress

Map = Callable[[Callable[[int], Evidence], Sequence[int]], Iterable[Evidence]]
Step = Literal["fast", "backward", "forward"]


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

    level: float
    selected: frozenset[int] = frozenset()
    decisions: list[RecordedTest] = field(default_factory=list)
    rounds: int = 0
    converged: bool = True

    def record(
        self, step: Step, latent: int, given: Iterable[int], found: Evidence, dependent: bool
    ) -> None:
        mask = format(sum(1 << i for i in given), "x")
        result = found.estimate, found.p_value, self.level, dependent
        self.decisions.append(RecordedTest(step, self.rounds, latent, mask, *result))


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
    search = Search(rule.level)
    for i, dependent in enumerate(rule.screen(fast)):
        search.record("fast", i, everything - {i}, fast[i], dependent)
        if dependent:
            search.selected |= {i}
    # Of two latents that share a signal, the stronger should be the one that stays or joins.
    strongest_first = sorted(everything, key=lambda i: (-fast[i].estimate, i))
    visited: list[frozenset[int]] = []
    while search.selected not in visited and search.rounds < max_rounds:
        visited.append(search.selected)
        search.rounds += 1
        members = [i for i in reversed(strongest_first) if i in search.selected]
        others = [i for i in strongest_first if i not in search.selected]
        backward_pass(search, test, rule, members)
        forward_pass(search, test, rule, others)
    search.converged = search.selected == visited[-1]
    return search


def backward_pass(search: Search, test: IndependenceTest, rule: Rule, members: list[int]) -> None:
    """Drop each member that is independent of y given the rest of the blanket."""
    for i in progress(members, f"Phase II: backward pass {search.rounds}", "test"):
        rest = search.selected - {i}
        found = test(i, rest)
        dependent = rule.keeps(found, len(search.selected))
        search.record("backward", i, rest, found, dependent)
        if not dependent:
            search.selected = rest


def forward_pass(search: Search, test: IndependenceTest, rule: Rule, others: list[int]) -> None:
    """Add each other latent that depends on y given the blanket."""
    for i in progress(others, f"Phase II: forward pass {search.rounds}", "test"):
        found = test(i, search.selected)
        dependent = rule.adds(found, len(search.selected) + 1)
        search.record("forward", i, search.selected, found, dependent)
        if dependent:
            search.selected |= {i}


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
    return replace(search, level=rule.level, selected=selected, decisions=decisions)

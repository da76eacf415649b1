"""Algorithm 1. It knows nothing of networks: any test and any rule will do."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cmbrl.blanket.evidence import Evidence, IndependenceTest, Rule
from cmbrl.utils.progress import map_in_threads, progress

Map = Callable[[Callable[[int], Evidence], Sequence[int]], Iterable[Evidence]]
Step = Literal["fast", "backward", "forward"]


@dataclass(frozen=True)
class Decision:
    """One test of the search."""

    step: Step
    round: int
    latent: int
    given: list[int]
    estimate: float
    p_value: float | None
    level: float
    dependent: bool


@dataclass(frozen=True)
class Search:
    selected: list[int]
    decisions: list[Decision]
    rounds: int
    converged: bool


def in_threads(test: Callable[[int], Evidence], latents: Sequence[int]) -> list[Evidence]:
    """The `Map` that uses every core."""
    return map_in_threads(test, latents, "Phase II: fast search", "test")


def fast_search(test: IndependenceTest, latents: int, map_: Map = map) -> list[Evidence]:
    """Step 1: test each latent given all the others. The N tests are independent of each other."""
    everything = frozenset(range(latents))
    return list(map_(lambda latent: test(latent, everything - {latent}), range(latents)))


def verify(test: IndependenceTest, rule: Rule, fast: Sequence[Evidence], max_rounds: int) -> Search:
    """Step 2: backward and forward passes until nothing changes. k rounds make (k + 1) N tests.

    Both passes are sequential. Two copies of one signal each look redundant given the other, and
    exactly one of them has to end up in the blanket.
    """
    everything = frozenset(range(len(fast)))
    decisions: list[Decision] = []
    rounds = 0

    def record(step: Step, i: int, given: frozenset[int], found: Evidence, dependent: bool) -> bool:
        figures = found.estimate, found.p_value, rule.level
        decisions.append(Decision(step, rounds, i, sorted(given), *figures, dependent))
        return dependent

    blanket = frozenset(
        i
        for i, dependent in enumerate(rule.screen(fast))
        if record("fast", i, everything - {i}, fast[i], dependent)
    )
    visited: list[frozenset[int]] = []
    while blanket not in visited and rounds < max_rounds:
        visited.append(blanket)
        rounds += 1
        # Of two latents that share a signal, the stronger should be the one that stays or joins.
        strongest_first = sorted(everything, key=lambda i: (-fast[i].estimate, i))
        selected = [i for i in reversed(strongest_first) if i in blanket]
        spurious = [i for i in strongest_first if i not in blanket]
        for i in progress(selected, f"Phase II: backward pass {rounds}", "test"):
            rest = blanket - {i}
            found = test(i, rest)
            if not record("backward", i, rest, found, rule.keeps(found, len(blanket))):
                blanket = rest
        for i in progress(spurious, f"Phase II: forward pass {rounds}", "test"):
            found = test(i, blanket)
            if record("forward", i, blanket, found, rule.adds(found, len(blanket) + 1)):
                blanket |= {i}
    return Search(sorted(blanket), decisions, rounds, converged=blanket == visited[-1])


def widen(search: Search, rule: Rule) -> Search:
    """Judge each latent's last test again by a more lenient rule, which takes no new test.

    Members stay. The others join in the order of their p-values, for as long as the rule agrees.
    """
    last = {decision.latent: decision for decision in search.decisions}
    others = sorted(last.keys() - search.selected, key=lambda i: (last[i].p_value, i))
    size = len(search.selected)
    found = (Evidence(last[i].estimate, last[i].p_value) for i in others)
    passed = (rank for rank, item in enumerate(found, 1) if rule.adds(item, size + rank))
    selected = {*search.selected, *others[: max(passed, default=0)]}
    decisions = [replace(last[i], level=rule.level, dependent=i in selected) for i in sorted(last)]
    return replace(search, selected=sorted(selected), decisions=decisions)

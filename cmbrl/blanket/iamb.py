"""IAMB (Tsamardinos et al., 2003), over the same tests and rules as Algorithm 1."""

from cmbrl.blanket.evidence import Evidence, IndependenceTest, Rule
from cmbrl.blanket.search import Decision, Search, Step


def iamb(test: IndependenceTest, rule: Rule, latents: int) -> Search:
    """Add the most dependent latent until none is, then drop those that have become redundant.

    Each addition tests every latent outside the blanket, so k members take about (k + 1) N tests.
    """
    blanket: list[int] = []
    decisions: list[Decision] = []

    def record(step: Step, i: int, given: list[int], found: Evidence, dependent: bool) -> None:
        figures = found.estimate, found.p_value, rule.level
        decisions.append(Decision(step, 1, i, sorted(given), *figures, dependent))

    while len(blanket) < latents:
        found = {i: test(i, frozenset(blanket)) for i in range(latents) if i not in blanket}
        best = min(found, key=lambda i: (found[i].p_value or 0, -found[i].estimate))
        joins = rule.keeps(found[best], len(blanket) + 1)
        for i, evidence in found.items():
            record("forward", i, blanket, evidence, joins and i == best)
        if not joins:
            break
        blanket.append(best)
    for i in list(blanket):
        rest = [member for member in blanket if member != i]
        evidence = test(i, frozenset(rest))
        record("backward", i, rest, evidence, stays := rule.keeps(evidence, len(blanket)))
        if not stays:
            blanket = rest
    return Search(sorted(blanket), decisions, rounds=1, converged=True)

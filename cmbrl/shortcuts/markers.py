"""Markers of the domain: columns that predict the label only by telling where a row is from.

A marker's slope is equal in all domains, so no comparison of slopes can find it. What gives it
away is that its effect lies between the domains, and vanishes within them.
"""

from scipy import special

from cmbrl.shortcuts.attempts import Attempt, Fitter
from cmbrl.shortcuts.contributions import Contributions
from cmbrl.shortcuts.findings import Finding, format_cost

MOSTLY = 0.4
"""A marker's contribution varies between the domains by at least this share."""
MATTERS, WORTH_LISTING = 0.002, 0.01
"""The least shares of the prediction's variance for a marker, and for a doubtful one."""
OWN_EFFECT = 1 / 3
MANY_DOMAINS = 8
"""So many domains can themselves be evidence for a column that describes a domain."""


def remove_markers(
    plain: Attempt, contributions: Contributions, fitter: Fitter, level: float
) -> tuple[Attempt, list[Finding]]:
    """Leave out the markers that are shown to have no effect within domains, and list the rest."""
    domains, output, values = fitter.domains, plain.fit.out_of_fold, contributions.values
    rows, total = domains.rows, values.var(0).sum(1)
    between = total - domains.centred(values.flatten(1)).view(values.shape).var(0).sum(1)
    share = between / domains.by_outcome(output).var(0).sum()
    beyond = domains.on_residual(values, output)
    precision = beyond.precisions.sum((0, 1)).clip(min=1e-12)
    # The model gives a contribution the slope 1, and this is the slope within domains.
    effect = 1 + (beyond.slopes * beyond.precisions).sum((0, 1)) / precision
    suspects = {}
    for i in ((share > MATTERS) & (between > MOSTLY * total)).nonzero()[:, 0].tolist():
        if (effect[i] - OWN_EFFECT) * precision[i] ** 0.5 < 1:
            suspects[i] = float(special.ndtr((effect[i] - 1) * precision[i] ** 0.5))
    removable = [
        i
        for i, p_value in suspects.items()
        if p_value < level
        and effect[i] < OWN_EFFECT
        and len(rows.domains) < MANY_DOMAINS
        and not set(contributions.sources[i]) & set(rows.hints.keep)
    ]
    columns = sorted(column for i in removable for column in contributions.sources[i])
    result = fitter.attempt(columns) if columns else plain
    cost = result.outcome.error / max(plain.outcome.error, 1e-12) - 1
    findings = []
    for i, p_value in suspects.items():
        if effect[i] >= OWN_EFFECT and share[i] < WORTH_LISTING:
            continue
        evidence = (
            f"It tells the domain: {between[i] / total[i]:.0%} of its part in the "
            "prediction lies between domains, and it shows no clear effect within them. "
        )
        if removed := i in removable:
            evidence += f"Without it, {format_cost(cost)}."
        elif set(contributions.sources[i]) & set(rows.hints.keep):
            evidence += "It was kept, as asked."
        elif len(rows.domains) < MANY_DOMAINS:
            evidence += "It was kept, since the rows are too few to rule out an effect of its own."
        else:
            evidence += "It was kept, since it may describe a real difference between the domains."
        findings.append(
            Finding(
                "marker",
                contributions.sources[i],
                p_value,
                removed,
                evidence,
                cost if removed else None,
            )
        )
    return result, findings

"""What is done about a shortcut, whether the search found it or the user named it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from cmbrl.shortcuts.axes import Projection
from cmbrl.shortcuts.balancing import Balancing
from cmbrl.utils.rows import Rows

Step = Projection | Balancing
WithScores = Callable[[Rows], Rows]
"""Gives rows the label scores that were learnt under their weights."""


@dataclass(frozen=True)
class Remedy:
    """Latents to leave out, and what keeps a learner from finding the shortcut in the others.

    A `Projection` takes out what leaks into them linearly, and `Balancing` makes useless what
    leaks in any other way.
    """

    dropped: list[int] = field(default_factory=list)
    steps: tuple[Step, ...] = ()
    axes: tuple[Tensor, ...] = ()
    """Each (latents, axes): where a shortcut lies that is neither left out nor projected out."""

    def __add__(self, later: "Remedy") -> "Remedy":
        dropped = sorted({*self.dropped, *later.dropped})
        return Remedy(dropped, self.steps + later.steps, self.axes + later.axes)

    def __call__(self, rows: Rows, with_scores: WithScores | None = None) -> Rows:
        """Give labelled rows as a learner must see them. The dropped latents are still there.

        Label scores are learnt under the weights, or they would hold the shortcut themselves.
        """
        cleaned = rows
        for step in self.steps:
            if isinstance(step, Projection):
                cleaned = cleaned.with_x(step(cleaned.x))
            else:
                cleaned = step(cleaned)
        if with_scores and self.reweights and rows.hints.scores:
            return self.projected(with_scores(replace(rows, weight=cleaned.weight)))
        return cleaned

    def projected(self, rows: Rows) -> Rows:
        return rows.with_x(self.projection(rows.x)) if self.projection else rows

    @property
    def reweights(self) -> bool:
        return any(isinstance(step, Balancing) for step in self.steps)

    @property
    def projection(self) -> Projection | None:
        found = [step for step in self.steps if isinstance(step, Projection)]
        return sum(found[1:], found[0]) if found else None

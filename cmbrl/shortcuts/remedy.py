"""What is done about a shortcut, whether the search found it or the user named it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from cmbrl.latent.representation import Representation
from cmbrl.shortcuts.axes import Projection
from cmbrl.shortcuts.balancing import Balancing
from cmbrl.utils.origins import positions
from cmbrl.utils.rows import Rows


@dataclass(frozen=True)
class Rescoring:
    """Replaces the latents that were learnt from the labels, and so hold the shortcut."""

    representation: Representation
    latents: Rows
    """Of all the labelled rows, under the new representation."""

    @classmethod
    def fit(cls, old: Representation, inputs: Rows, latents: Rows, some: Rows, seed: int) -> Self:
        """Learn from `some` weighted rows. `inputs` and `latents` hold all the labelled ones."""
        at = positions(latents.origin, some.origin)
        new, scored = old.relearn_rest(inputs.take(at), some, seed)
        x = new.with_rest(latents.x, inputs.x)
        return cls(new, latents.with_x(x.index_copy(0, at, scored.x)))

    def __call__(self, rows: Rows) -> Rows:
        return rows.with_x(self.latents.x[positions(self.latents.origin, rows.origin)])


Step = Projection | Balancing | Rescoring
Rescore = Callable[[Rows], Rescoring]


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

    def __call__(self, rows: Rows) -> Rows:
        """Give labelled rows as a learner must see them. The dropped latents are still there."""
        for step in self.steps:
            rows = rows.with_x(step(rows.x)) if isinstance(step, Projection) else step(rows)
        return rows

    @property
    def reweights(self) -> bool:
        return any(isinstance(step, Balancing) for step in self.steps)

    @property
    def projection(self) -> Projection | None:
        found = [step for step in self.steps if isinstance(step, Projection)]
        return sum(found[1:], found[0]) if found else None

    @property
    def rescoring(self) -> Rescoring | None:
        return next((step for step in self.steps[::-1] if isinstance(step, Rescoring)), None)

    def rescored(self, rows: Rows, rescore: Rescore | None) -> Self:
        """Add the step that learns those latents again, unless a projection has cleaned them."""
        if rescore is None or not self.reweights or self.projection:
            return self
        return replace(self, steps=(*self.steps, rescore(self(rows))))

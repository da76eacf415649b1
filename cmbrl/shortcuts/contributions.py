"""What a model does with each of the user's columns, whatever its form and the learner."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cmbrl.shortcuts.attempts import Attempt, Fitter
from cmbrl.utils.outputs import blanked

MAX_SOURCES = 24
RANKING_ROWS = 200


@dataclass(frozen=True)
class Contributions:
    sources: list[list[int]]
    """The columns of each source, for those that move the prediction most."""
    values: Tensor
    """(rows, sources, outcomes): the held-out output, less that with the source blanked."""

    @classmethod
    def of(cls, attempt: Attempt, fitter: Fitter) -> Self:
        rows, reads = fitter.domains.rows, set(attempt.reads)
        sources = [columns for columns in rows.by_source() if reads.intersection(columns)]
        by_outcome = fitter.domains.by_outcome
        if len(sources) > MAX_SOURCES:
            x = rows.x[fitter.folds.held_out[0][:RANKING_ROWS].cpu()]

            def output(columns: list[int]) -> Tensor:
                found = attempt.fit.ensemble.outputs(blanked(x, columns)[:, attempt.reads], 0)
                return by_outcome(found)

            whole = output([])
            sources.sort(key=lambda columns: -float((whole - output(columns)).var(0).sum()))
            sources = sorted(sources[:MAX_SOURCES])
        held_out = attempt.fit.out_of_fold
        without = (fitter.held_out(attempt, blanked(rows.x, columns)) for columns in sources)
        return cls(sources, torch.stack([by_outcome(held_out - part) for part in without], 1))

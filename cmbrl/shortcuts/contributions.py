"""What a model does with each of the user's columns, whatever its form and the learner."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cmbrl.shortcuts.attempts import Attempt, Fitter
from cmbrl.utils.outputs import blanked
from cmbrl.utils.rows import Rows

MAX_SOURCES = 24
RANKING_ROWS = 200


def columns_by_source(rows: Rows) -> list[list[int]]:
    """Group the columns that came from one of the user's, such as a category's indicators."""
    found: dict[int, list[int]] = {}
    for column, source in enumerate(rows.hints.sources or range(rows.x.shape[1])):
        found.setdefault(source, []).append(column)
    return list(found.values())


@dataclass(frozen=True)
class Contributions:
    sources: list[list[int]]
    """The columns of each source, for those that move the prediction most."""
    values: Tensor
    """(rows, sources, outcomes): the held-out output, less that with the source blanked."""

    @classmethod
    def of(cls, attempt: Attempt, fitter: Fitter) -> Self:
        rows, reads = fitter.domains.rows, set(attempt.reads)
        sources = [columns for columns in columns_by_source(rows) if reads.intersection(columns)]
        by_outcome = fitter.domains.by_outcome
        if len(sources) > MAX_SOURCES:
            x = rows.x[fitter.folds.held_out[0][:RANKING_ROWS].cpu()]

            def output(columns: list[int]) -> Tensor:
                found = attempt.fit.ensemble.outputs(blanked(x, columns)[:, attempt.reads], 0)
                return by_outcome(found)

            whole = output([])
            sources.sort(key=lambda columns: -float((whole - output(columns)).var(0).sum()))
            sources = sorted(sources[:MAX_SOURCES])
        held_out = attempt.fit.out_of_fold.detach().cpu()
        without = (fitter.held_out(attempt, blanked(rows.x, columns)) for columns in sources)
        return cls(sources, torch.stack([by_outcome(held_out - part) for part in without], 1))

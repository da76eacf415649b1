"""Do without a column, or the cells of it, that the audit finds broken."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from cmbrl.adaptation.step import Batch, Proposal
from cmbrl.audit import faults
from cmbrl.audit.batch import TargetBatch
from cmbrl.audit.findings import Problem
from cmbrl.inputs.dataset import Array
from cmbrl.utils.privacy import MIN_PEOPLE

UNDECIDED = (
    "Without labels a real difference cannot be told from a fault, so it is read as it is. If it "
    "is a fault, mend the column or empty it. Labels would decide it too."
)


@dataclass(frozen=True)
class Repair:
    """Reads cells as empty."""

    name: ClassVar[str] = "broken column"
    columns: list[int]
    code: float | None = None
    """The scaled value of the cells that are broken. None if all are."""
    weights: Array | None = None
    """(all columns, these): fills the cells from the other columns, in place of the mean."""
    doubt: str = ""

    @classmethod
    def of(cls, problem: Problem, new: TargetBatch) -> Self | None:
        """Make the repair for a severe finding. None if its cells are read as empty already.

        The user has decided by leaving a column out or empty, and a code like -999 speaks for
        itself. Anything else may be real.
        """
        field, fault = problem.field, problem.fault
        assert field is not None
        if fault.cells is None:
            decided = fault.problem in (faults.ABSENT, faults.EMPTY) and fault.share == 1
            return cls(field.columns) if decided else None
        doubt = "" if fault.sentinel else UNDECIDED
        if fault.problem == faults.CODE and new.design[fault.cells].people >= MIN_PEOPLE:
            code = float(new.sample[int(fault.cells.argmax()), field.columns[0]])
            return cls(field.columns, code, doubt=doubt)
        return cls(field.columns, doubt=UNDECIDED)

    @property
    def effect(self) -> str:
        return f"{'It is' if self.code is None else 'Those cells are'} no longer read."

    def fit(self, batch: Batch) -> Proposal | str:
        return Proposal(replace(self, doubt=""), self.doubt)

    def __call__(self, batch: Batch) -> Batch:
        assert batch.source is not None
        x, predict = batch.source
        return replace(predict(self.repaired(x)), y=batch.y, sampling=batch.sampling)

    def repaired(self, x: Tensor) -> Tensor:
        own = x[:, self.columns]
        filled = own * 0 if self.weights is None else x @ torch.from_numpy(self.weights)
        if self.code is not None:
            filled = torch.where(own[:, :1] == self.code, filled, own)
        return x.index_copy(1, torch.tensor(self.columns), filled)

"""Do without a column, or those of its cells, that the audit finds broken."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from cmbrl.adaptation.step import PredictedRows, Proposal
from cmbrl.audit import faults
from cmbrl.audit.findings import AuditFinding
from cmbrl.audit.new_rows import NewRows
from cmbrl.inputs.dataset import Array
from cmbrl.utils.privacy import MIN_PEOPLE

UNDECIDED = (
    "Without labels a real difference cannot be told from a fault, so it is read as it is. If it "
    "is a fault, mend the column or empty it. Labels would decide it too."
)


@dataclass(frozen=True)
class Repair:
    """The step that reads broken cells as empty."""

    name: ClassVar[str] = "broken column"
    columns: list[int]
    code: float | None = None
    """The scaled value of the cells that are broken. None if all are."""
    weights: Array | None = None
    """(all columns, these): imputes the cells from the other columns. None takes their mean."""
    doubt: str = ""

    @classmethod
    def of(cls, finding: AuditFinding, new: NewRows) -> Self | None:
        """Make the repair for a severe finding. None if its cells are read as empty already.

        There is no doubt about a column that the user left out or emptied, or about a code like
        -999. Anything else may be a real difference.
        """
        field, fault = finding.field, finding.fault
        assert field is not None
        if fault.cells is None:
            all_missing = fault.problem in (faults.ABSENT, faults.EMPTY) and fault.share == 1
            return cls(field.columns) if all_missing else None
        if fault.problem == faults.CODE and new.design[fault.cells].people >= MIN_PEOPLE:
            code = float(new.sample[int(fault.cells.argmax()), field.columns[0]])
            return cls(field.columns, code, doubt="" if fault.sentinel else UNDECIDED)
        return cls(field.columns, doubt=UNDECIDED)

    @property
    def effect(self) -> str:
        return "It is no longer read." if self.code is None else "Those cells are no longer read."

    def fit(self, rows: PredictedRows) -> Proposal | str:
        return Proposal(replace(self, doubt=""), self.doubt)

    def __call__(self, rows: PredictedRows) -> PredictedRows:
        assert rows.source is not None
        x, predict = rows.source
        return replace(predict(self.repaired(x)), y=rows.y, sampling=rows.sampling)

    def repaired(self, x: Tensor) -> Tensor:
        own = x[:, self.columns]
        filled = own * 0 if self.weights is None else x @ torch.from_numpy(self.weights)
        if self.code is not None:
            filled = torch.where(own[:, :1] == self.code, filled, own)
        return x.index_copy(1, torch.tensor(self.columns), filled)

"""Phase III as a whole: fit, check, and correct if the check fails and the correction helps."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

import torch
from scipy import stats
from torch import Tensor

from cmbrl.data.rows import Rows
from cmbrl.nn.crossfit import Curve, Folds
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.axes import shift_axes
from cmbrl.predictor.check import Check, check_invariance
from cmbrl.predictor.correction import fit_corrected
from cmbrl.predictor.network import fit_plain
from cmbrl.storage import read_record, under_prefix, with_prefix, write_record

Status = Literal["invariant", "corrected", "differs", "inconclusive"]

REQUIRED_CUT = 5


@dataclass(frozen=True)
class Predictor:
    network: MLP
    """Reads the blanket's latents and nothing else."""
    status: Status
    before: Check | None
    after: Check | None
    """The check of the corrected predictor, if one was tried, whether or not it was kept."""
    axes: Tensor
    curves: dict[str, Curve]

    def save(self, folder: Path, name: str = "predictor") -> None:
        checks = {"before": self.before, "after": self.after}
        fields = {key: check and asdict(check) for key, check in checks.items()}
        tensors = {"axes": self.axes, **with_prefix("network", self.network.state_dict())}
        write_record(
            folder, name, {"status": self.status, **fields, "curves": self.curves}, tensors
        )

    @classmethod
    def load(cls, folder: Path, name: str = "predictor") -> Self:
        fields, tensors = read_record(folder, name)
        for key in ("before", "after"):
            fields[key] = fields[key] and Check(**fields[key])
        return cls(MLP.from_state(under_prefix("network", tensors)), axes=tensors["axes"], **fields)


def fit_predictor(rows: Rows, params: PredictorParams, seed: int, device: torch.device) -> Predictor:
    """`rows` holds the blanket's latents."""
    rows = rows.to(device)
    folds = Folds(rows.group, params.folds, seed)
    fit = fit_plain(rows, folds, params, seed)
    before, after = check_invariance(fit.out_of_fold, rows), None
    axes, curves = rows.x.new_zeros(rows.x.shape[1], 0), {"plain": fit.curve}

    status: Status = "inconclusive"
    if before is not None:
        status = "invariant" if before.p_value >= params.check_level else "differs"
    if before is not None and status == "differs" and params.correction:
        axes = shift_axes(rows, seed)
        if axes.shape[1]:
            corrected = fit_corrected(rows, axes, folds, params, seed)
            after = check_invariance(corrected.out_of_fold, rows)
            curves["corrected"] = corrected.curve
            if after is not None and correction_helps(before, after, params.check_level):
                fit, status = corrected, "corrected"
    return Predictor(fit.network, status, before, after, axes, curves)


def correction_helps(before: Check, after: Check, level: float) -> bool:
    """Did the correction remove a shortcut, and not the signal?

    It must cut the statistic, less its degrees of freedom, to a fifth. The statistic also falls in
    step with the predictor's skill, down to nothing for a useless one, so the cut is measured from
    what the loss of skill alone would have left.
    """
    expected = before.excess * min(after.skill / before.skill, 1) if before.skill > 0 else 0
    could_have_failed = stats.chi2.sf(expected + after.degrees, after.degrees) < level
    return bool(could_have_failed and after.excess <= expected / REQUIRED_CUT)

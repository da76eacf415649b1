"""Phase III as a whole: fit, check, and correct if the check fails and the correction helps."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor

from cmbrl.baselines.training import fit_objective
from cmbrl.data.rows import Rows
from cmbrl.nn.crossfit import Curve, Folds
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.axes import shift_axes
from cmbrl.predictor.check import Check, check_invariance, correction_helps
from cmbrl.predictor.columns import Removal, remove_shifting_columns
from cmbrl.predictor.correction import fit_corrected
from cmbrl.predictor.network import Fit, fit_plain
from cmbrl.storage import read_record, under_prefix, with_prefix, write_record

Status = Literal["invariant", "corrected", "differs", "inconclusive"]


@dataclass(frozen=True)
class Predictor:
    network: MLP
    """Reads the blanket's latents and nothing else."""
    status: Status
    p_value: float | None
    """Of the plain predictor: the smaller of its check's and its most suspect column's."""
    before: Check | None
    after: Check | None
    """The check of the corrected predictor, if one was tried, whether or not it was kept."""
    axes: Tensor
    left_out: list[int]
    """Positions in the blanket of the columns that the correction gave no weight."""
    curves: dict[str, Curve]

    def save(self, folder: Path, name: str = "predictor") -> None:
        checks = {"before": self.before, "after": self.after}
        fields = {key: check and asdict(check) for key, check in checks.items()}
        tensors = {"axes": self.axes, **with_prefix("network", self.network.state_dict())}
        plain = {key: getattr(self, key) for key in ("status", "p_value", "left_out", "curves")}
        write_record(folder, name, {**plain, **fields}, tensors)

    @classmethod
    def load(cls, folder: Path, name: str = "predictor") -> Self:
        fields, tensors = read_record(folder, name)
        for key in ("before", "after"):
            fields[key] = fields[key] and Check(**fields[key])
        return cls(MLP.from_state(under_prefix("network", tensors)), axes=tensors["axes"], **fields)


def fit_predictor(
    rows: Rows,
    params: PredictorParams,
    seed: int,
    device: torch.device,
    members: list[int] | None = None,
) -> Predictor:
    """It reads the latents in `members`, or all."""
    rows, plain_params = rows.to(device), params
    folds = Folds(rows.group, params.folds, seed)
    if members and rows.feature_latents:
        # Among hundreds of faint latents, some joined the blanket by their luck on these very rows.
        # Held-out loss would reward learning that luck, which it does not do on all latents.
        plain_params = replace(params, max_steps=fit_plain(rows, folds, params, seed).best_step)
    if members is not None:
        rows = rows.with_x(rows.x[:, members])
    if params.objective in ("auto", "erm") or not rows.x.shape[1]:
        fit = fit_plain(rows, folds, plain_params, seed)
    else:
        fit = fit_objective(rows, folds, params, seed)
    before = check_invariance(fit.out_of_fold, rows)
    no_axes = rows.x.new_zeros(rows.x.shape[1], 0)
    plain = Predictor(
        fit.network, "inconclusive", None, None, None, no_axes, [], {"plain": fit.curve}
    )
    if before is None:
        return plain

    removal = Removal(None, [], None)
    if params.correction and rows.own_columns:
        failed = before.p_value < params.check_level
        removal = remove_shifting_columns(rows, fit, failed, folds, params, seed)
    p_value = before.p_value if removal.p_value is None else min(before.p_value, removal.p_value)
    status: Status = "invariant" if p_value >= params.check_level else "differs"
    plain = replace(plain, status=status, p_value=p_value, before=before)

    def corrected(new: Fit, axes: Tensor, left_out: list[int]) -> Predictor:
        after = check_invariance(new.out_of_fold, rows)
        curves = {**plain.curves, "corrected": new.curve}
        return Predictor(new.network, "corrected", p_value, before, after, axes, left_out, curves)

    if removal.fit is not None:
        return corrected(
            removal.fit, torch.eye(rows.x.shape[1])[:, removal.columns], removal.columns
        )
    if status == "invariant" or not params.correction:
        return plain
    axes = shift_axes(rows, seed)
    if not axes.shape[1]:
        return plain
    tried = corrected(fit_corrected(rows, axes, folds, params, seed), axes, [])
    if tried.after is not None and correction_helps(before, tried.after, params.check_level):
        return tried
    return replace(tried, network=fit.network, status=status)

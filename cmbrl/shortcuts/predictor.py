"""Phase III as a whole: fit, check, and correct if the check fails and the correction helps."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor

from cmbrl.learners.choice import ENSEMBLES
from cmbrl.learners.network import fit_constant
from cmbrl.learners.protocol import Ensemble, Fit, Learner, base_rate
from cmbrl.nn.crossfit import Curve
from cmbrl.nn.folds import Folds
from cmbrl.params.schema import PredictorParams
from cmbrl.rows import Rows
from cmbrl.shortcuts.axes import shift_axes
from cmbrl.shortcuts.check import Check, compare_slopes, correction_helps
from cmbrl.shortcuts.columns import Removal, remove_shifting_columns
from cmbrl.shortcuts.correction import shift_expert
from cmbrl.storage import Trust, read_record, write_record

Status = Literal["invariant", "corrected", "differs", "inconclusive"]


@dataclass(frozen=True)
class Predictor:
    ensemble: Ensemble
    reads: list[int]
    """The positions in the blanket of the ensemble's inputs. It reads nothing else."""
    axes: Tensor
    """(blanket, axes): the directions that were found to shift between domains."""
    intercept: Tensor
    """Added to the ensemble's outputs. It restores the class frequencies that an offset took."""
    curves: dict[str, Curve]
    status: Status = "inconclusive"
    p_value: float | None = None
    """Of the plain predictor: the smaller of its check's and its most suspect column's."""
    before: Check | None = None
    after: Check | None = None
    """The check of the corrected predictor, if one was tried, whether or not it was kept."""
    left_out: list[int] = field(default_factory=list)
    """The positions in the blanket of the columns that were removed as shortcuts."""
    notes: list[str] = field(default_factory=list)

    def outputs(self, z: Tensor) -> Tensor:
        """Compute logits, or a standardised y, from the blanket's latents."""
        return self.ensemble.outputs(z[:, self.reads]) + self.intercept

    def save(self, folder: Path, name: str = "predictor") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        own, tensors = self.ensemble.save(folder / name)
        fields = {key: value for key, value in vars(self).items() if not isinstance(value, Tensor)}
        fields |= {key: fields[key] and asdict(fields[key]) for key in ("before", "after")}
        fields["ensemble"] = {"kind": self.ensemble.kind, **own}
        write_record(
            folder, name, fields, {"axes": self.axes, "intercept": self.intercept, **tensors}
        )

    @classmethod
    def load(cls, folder: Path, trust: Trust, name: str = "predictor") -> Self:
        """Read what `save` wrote.

        In format version 1 the ensemble is a network, which reads the whole blanket.
        """
        fields, tensors = read_record(folder, name)
        fields |= {key: fields[key] and Check(**fields[key]) for key in ("before", "after")}
        fields.setdefault("reads", list(range(len(tensors["axes"]))))
        own = fields.pop("ensemble", {"kind": "network"})
        ensemble = ENSEMBLES[own.pop("kind")].load(folder / name, own, tensors, trust)
        intercept = tensors.get("intercept", torch.zeros(1))
        return cls(ensemble, axes=tensors["axes"], intercept=intercept, **fields)


def fit_predictor(
    rows: Rows,
    learner: Learner,
    params: PredictorParams,
    seed: int,
    blanket: list[int] | None = None,
) -> Predictor:
    """Learn from the latents in `blanket`, or from all, on the device of the rows."""
    folds, first = Folds(rows, params.folds, seed), learner
    if blanket is not None:
        if rows.hints.many_faint and 0 < len(blanket) < rows.x.shape[1]:
            first = learner.for_a_selection_of(rows, folds, seed)
        rows = rows.with_columns(blanket)
    count = rows.x.shape[1]
    fit = first.fit(rows, folds, seed) if count else fit_constant(rows)
    plain = Predictor(
        fit.ensemble,
        list(range(count)),
        torch.zeros(count, 0),
        torch.zeros(1),
        {"plain": fit.curve},
    )
    if learner.needs_domains and len(rows.domains) < 2:
        note = "This method compares domains, and there is only one, so it is ordinary training."
        return replace(plain, notes=[note])
    before = compare_slopes(fit.out_of_fold, rows)
    if before is None:
        return plain

    def refit(columns: list[int]) -> Fit:
        return learner.fit(rows.with_columns(columns), folds, seed)

    removal = Removal(None, [], None)
    if params.correction and rows.hints.removable:
        failed = before.p_value < params.check_level
        removal = remove_shifting_columns(rows, fit, failed, refit, params, seed)
    p_value = before.p_value if removal.p_value is None else min(before.p_value, removal.p_value)
    status: Status = "invariant" if p_value >= params.check_level else "differs"
    plain = replace(plain, status=status, p_value=p_value, before=before)
    if removal.fit is not None:
        reads = [column for column in plain.reads if column not in removal.columns]
        corrected = _corrected(plain, removal.fit, rows, torch.eye(count)[:, removal.columns])
        return replace(corrected, reads=reads, left_out=removal.columns)
    if status == "invariant" or not params.correction:
        return plain
    return _with_offset(plain, rows, learner, folds, params, seed)


def _corrected(plain: Predictor, fit: Fit, rows: Rows, axes: Tensor) -> Predictor:
    curves, after = {**plain.curves, "corrected": fit.curve}, compare_slopes(fit.out_of_fold, rows)
    return replace(
        plain, ensemble=fit.ensemble, status="corrected", axes=axes, curves=curves, after=after
    )


def _with_offset(
    plain: Predictor, rows: Rows, learner: Learner, folds: Folds, params: PredictorParams, seed: int
) -> Predictor:
    """Fit again beside a model of the shift axes, and keep that if it passes `correction_helps`."""
    free = [column for column in plain.reads if column not in rows.hints.keep]
    if not free or not (found := shift_axes(rows.with_columns(free), seed)).shape[1]:
        return plain
    axes = found.new_zeros(len(plain.reads), found.shape[1])
    axes[free] = found
    if not learner.takes_offset(rows):
        note = (
            "Something shifts between the domains that no column can be removed for. Correcting "
            f"it needs an offset, which the learner {learner.name} cannot take. "
            "The learners network, boosting and linear can."
        )
        return replace(plain, axes=axes, notes=[note])
    fit = learner.fit(rows, folds, seed, shift_expert(rows, axes, folds, params.max_steps, seed))
    intercept = base_rate(rows) * (rows.classes is not None)
    tried = _corrected(plain, replace(fit, out_of_fold=fit.out_of_fold + intercept), rows, axes)
    if (
        plain.before
        and tried.after
        and correction_helps(plain.before, tried.after, params.check_level)
    ):
        return replace(tried, intercept=intercept.cpu())
    return replace(tried, ensemble=plain.ensemble, status=plain.status)

"""Settle a learner before its final fit, and choose the latents that it reads."""

from functools import cache

from cmbrl.learners.cross_validation import CrossValidated, cross_validate
from cmbrl.learners.protocol import Learner
from cmbrl.predictor.blend.trial import TRIAL_ROWS, Stacking, Tuned
from cmbrl.predictor.held_out import forward_models
from cmbrl.predictor.pruning import smallest_harmless
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.shortcuts.removal import Removal
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator


def tune(
    rows: Rows,
    learner: Learner | Stacking,
    selections: list[list[int]],
    removal: Removal | None,
    final_rows: int,
    count: int,
    seed: int,
) -> Tuned:
    """Choose the smallest selection that costs the learner nothing, on `count` folds.

    `rows` are under the removal's remedy. Each selection holds the one before it.
    """
    remedy, findings = (removal.remedy, removal.findings) if removal else (Remedy(), [])
    selections = [sorted({*own} - {*remedy.dropped}) for own in selections]
    if isinstance(learner, Stacking):
        # Weights leave some domains few rows. A marker shows that their base rates differ.
        steady = remedy.reweights or any(f.removed and f.kind == "marker" for f in findings)
        return learner.tune(rows, selections, seed, final_rows, steady)

    sample = rows.sample(TRIAL_ROWS, torch_generator(seed, "trial rows"))
    folds = Folds(sample, count, seed)

    @cache
    def fitted(*columns: int) -> CrossValidated:
        if removal and (len(removal.result.rows), *removal.result.reads) == (len(rows), *columns):
            return removal.result.fit
        return cross_validate(learner, sample.with_columns([*columns]), folds, seed)

    reads = smallest_harmless(selections, sample.to(CPU), lambda own: fitted(*own).out_of_fold)
    tried = fitted(*reads) if len(sample) == len(rows) else None
    return Tuned(
        reads, learner, tried, forward_models(learner, rows.with_columns(reads), count, seed)
    )

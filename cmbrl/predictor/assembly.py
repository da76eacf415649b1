"""Put a fitted ensemble, its remedy and the verdict together as the predictor that is stored."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.learners.base import CrossValidated
from cmbrl.predictor.predictor import Predictor, Status
from cmbrl.shortcuts.erasure import fit_erasure
from cmbrl.shortcuts.nuisance import with_reliance
from cmbrl.shortcuts.reliance import MAX_ROWS, measure_reliance
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.shortcuts.search import Removal
from cmbrl.shortcuts.slopes import compare_slopes
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.origins import positions
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator


def assembled(
    reads: list[int], tried: CrossValidated, remedy: Remedy, intercept: Tensor | None = None
) -> Predictor:
    """Number the latents by their positions among those that are read or taken out."""
    projection, moves = remedy.projection, None
    blanket = sorted({*reads, *remedy.dropped, *(projection.columns if projection else [])})
    position = {latent: i for i, latent in enumerate(blanket)}
    left_out = [position[i] for i in remedy.dropped]
    axes = torch.eye(len(blanket))[:, left_out]
    if directions := [*([projection.axes] if projection else []), *remedy.axes]:
        axes = torch.cat(directions, 1)[blanket]
    if projection:
        moves = pad(projection.moves[:, blanket], (0, 0, 0, axes.shape[1] - len(projection.moves)))
    return Predictor(
        tried.ensemble,
        [position[i] for i in reads],
        axes,
        torch.zeros(1) if intercept is None else intercept,
        {"plain": tried.curve},
        left_out=left_out,
        blanket=blanket,
        moves=None if moves is None else moves.contiguous(),
    )


def with_remains(
    predictor: Predictor,
    removal: Removal,
    nuisances: list[Nuisance],
    held_out: Rows,
    cleaned: Rows,
    seed: int,
) -> Predictor:
    """Measure what is left of each nuisance, and fit what `transform` needs to leave none.

    `held_out` has the held-out outputs as x, and `cleaned` holds the rows under the remedy.
    """
    if removal.remedy.reweights:
        rows, cleaned = held_out.sample(MAX_ROWS, torch_generator(seed, "erasure")), cleaned.to(CPU)
        balanced, blanket = cleaned.take(positions(cleaned.origin, rows.origin)), predictor.blanket
        erasure = fit_erasure(removal.remedy, nuisances, rows, balanced, blanket or [], seed)
        predictor = replace(predictor, erasure=erasure)
    named, before = {own.name: own for own in nuisances}, removal.plain
    reliance = {
        name: measure_reliance(own, before.rows.with_x(before.outputs), held_out)
        for name, own in named.items()
    }
    findings = [
        with_reliance(own, named[own.name], reliance[own.name]) if own.name else own
        for own in predictor.findings
    ]
    return replace(predictor, findings=findings, reliance=reliance)


def with_verdict(
    predictor: Predictor, removal: Removal | None, tried: CrossValidated, rows: Rows, level: float
) -> Predictor:
    """Add what the check and the search found. `tried` holds the held-out outputs of `rows`."""
    if removal is not None:
        predictor = _with_findings(predictor, removal, tried)
    search = removal.search if removal else None
    if search is None:
        before = compare_slopes(tried.out_of_fold, rows)
    else:
        before = compare_slopes(search.plain.fit.out_of_fold, search.plain.rows)
    if before is None:
        return predictor
    p_value = min(before.p_value, search.p_value if search else 1)
    status: Status = "invariant" if p_value >= level else "differs"
    after = None
    if search and search.result is not search.plain:
        status = "corrected"
        after = compare_slopes(search.result.fit.out_of_fold, search.result.rows)
    untested = [name for name in rows.domains if name not in before.slopes]
    return replace(
        predictor, status=status, p_value=p_value, before=before, after=after, untested=untested
    )


def _with_findings(predictor: Predictor, removal: Removal, tried: CrossValidated) -> Predictor:
    """Add the findings, except kept suspects that the model does not read, and both curves."""
    blanket = predictor.blanket or []
    reads = {blanket[i] for i in predictor.reads}
    findings = [f for f in removal.findings if f.removed or f.name or reads.intersection(f.latents)]
    curves = predictor.curves
    if removal.result is not removal.plain:
        curves = {"plain": removal.plain.fit.curve, "corrected": tried.curve}
    return replace(predictor, findings=findings, curves=curves)

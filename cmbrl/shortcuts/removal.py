"""All that is taken out before Phase III: what the user named, and then what the search finds."""

from dataclasses import dataclass, replace

from cmbrl.params.schema import PredictorParams
from cmbrl.shortcuts.attempts import Attempt, Fitter
from cmbrl.shortcuts.findings import Finding
from cmbrl.shortcuts.nuisance import remove_nuisances
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.shortcuts.search import Search, search_shortcuts
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.origins import positions
from cmbrl.utils.rows import Rows


@dataclass(frozen=True)
class Removal:
    plain: Attempt
    """With nothing taken out."""
    result: Attempt
    remedy: Remedy
    findings: list[Finding]
    search: Search | None


def remove_shortcuts(
    fitter: Fitter, nuisances: list[Nuisance], params: PredictorParams, before: Rows | None = None
) -> Removal:
    """`before` holds the rows as read with no regard to the nuisances, if that changes them."""
    first = before and replace(
        fitter, rows=before.take(positions(before.origin, fitter.rows.origin))
    )
    plain = start = (first or fitter).attempt(Remedy())
    findings: list[Finding] = []
    if nuisances:
        start, findings = remove_nuisances(nuisances, plain, fitter)
        rows, rescore = (
            start.remedy(fitter.rows),
            None if start.remedy.projection else fitter.rescore,
        )
        fitter = replace(
            fitter, rows=rows, reads=start.reads, available=start.reads, rescore=rescore
        )
    if not params.correction:
        return Removal(plain, start, start.remedy, findings, None)
    search = search_shortcuts(start, fitter, params)
    remedy = start.remedy if search.result is start else start.remedy + search.result.remedy
    return Removal(plain, search.result, remedy, findings + search.findings, search)

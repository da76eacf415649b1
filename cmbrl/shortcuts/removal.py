"""All that is taken out before Phase III: what the user named, and then what the search finds."""

from dataclasses import dataclass

from cmbrl.params.schema import PredictorParams
from cmbrl.shortcuts.attempts import Attempt, Fitter
from cmbrl.shortcuts.findings import Finding
from cmbrl.shortcuts.nuisance import remove_nuisances
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.shortcuts.search import Search, search_shortcuts
from cmbrl.utils.nuisance import Nuisance


@dataclass(frozen=True)
class Removal:
    plain: Attempt
    """With nothing taken out."""
    result: Attempt
    remedy: Remedy
    findings: list[Finding]
    search: Search | None


def remove_shortcuts(fitter: Fitter, nuisances: list[Nuisance], params: PredictorParams) -> Removal:
    plain = start = fitter.attempt(Remedy())
    findings: list[Finding] = []
    if nuisances:
        start, findings = remove_nuisances(nuisances, plain, fitter)
        fitter = fitter.after(start)
    if not params.correction:
        return Removal(plain, start, start.remedy, findings, None)
    search = search_shortcuts(start, fitter, params)
    remedy = start.remedy if search.result is start else start.remedy + search.result.remedy
    return Removal(plain, search.result, remedy, findings + search.findings, search)

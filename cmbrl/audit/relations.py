"""Whether a suspect still relates to the rest of the prediction as it did in training."""

from typing import NamedTuple

import numpy as np

from cmbrl.audit.faults import Fault

CHANGED = "shortcut changed"
MIN_CHANGE = 0.1


class Relation(NamedTuple):
    """A suspect's correlation with the rest of the prediction."""

    before: list[float]
    """In each training domain."""
    now: float
    rows: float
    """Their effective number."""

    @property
    def changed(self) -> bool:
        beyond = max(min(self.before) - self.now, self.now - max(self.before))
        return bool(beyond - 4 / self.rows**0.5 > MIN_CHANGE)

    @property
    def reversed(self) -> bool:
        usual = np.mean(self.before)
        turned = abs(usual) > MIN_CHANGE and self.now * np.sign(usual) < -MIN_CHANGE / 2
        return bool(turned and self.changed)

    def fault(self, used: bool) -> Fault:
        usual, ends = abs(np.mean(self.before)), (min(self.before), max(self.before))
        gone = usual > 2 * MIN_CHANGE and abs(self.now) < usual / 4
        evidence = (
            "Its correlation with the rest of the prediction was "
            f"{' to '.join(dict.fromkeys(f'{end:.2f}' for end in ends))}, and is {self.now:.2f}. "
            f"The model {'uses' if used else 'ignores'} it. Adapting may learn what it means here."
        )
        return Fault(CHANGED, 1.0, bool(self.reversed or gone), evidence)

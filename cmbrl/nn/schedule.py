"""A learning rate that depends on the step alone, so that a resumed training follows it too."""

import math

WARM_UP_SHARE = 0.1


def one_cycle(step: int, steps: int) -> float:
    """The share of the peak rate at a step from 1: a linear warm-up, then half a cosine."""
    done = (step - 0.5) / steps
    return min(done / WARM_UP_SHARE, 1) * 0.5 * (1 + math.cos(math.pi * done))

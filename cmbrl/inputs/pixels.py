"""Recognise small images that were flattened into rows."""

from cmbrl.inputs.dataset import Array

MIN_PIXELS = 129


def looks_like_pixels(values: Array) -> bool:
    """Whether there are many columns, from 0 to 1 or bytes, of which adjacent ones are alike."""
    sample = values[:: max(len(values) // 1_000, 1)].astype(float)
    if sample.shape[1] < MIN_PIXELS or not sample.min() >= 0:
        return False
    if sample.max() > 1 and (sample.max() > 255 or (sample % 1).any()):
        return False
    sample -= sample.mean(0)
    return bool((sample[:, 1:] * sample[:, :-1]).mean() > 0.3 * sample.var())

"""Decide from a model's scores whether it is off on some rows, so that adapting would help."""

from cmbrl.storage.records import Json

OFF_SHARE, OFF_SLOPE = 0.05, (0.8, 1.25)
WATCHED = ("mean_error", "calibration_slope", "coverage")


def drift(scores: Json, level: float, goal: Json | None = None) -> list[str]:
    """List the `WATCHED` metrics that miss their aim both clearly and by enough to matter.

    `level` is that of the prediction intervals or sets. A `goal`, such as {"sensitivity": 0.9},
    is watched too.
    """
    rate = scores.get("prevalence")
    bias = scores.get("rmse", 0) / 3 if rate is None else min(OFF_SHARE, rate / 3, (1 - rate) / 3)
    aims = {
        "mean_error": (0, -bias, bias),
        "calibration_slope": (1, *OFF_SLOPE),
        "coverage": (level, level - OFF_SHARE, 1),
        **{name: (aim, aim - OFF_SHARE, 1) for name, aim in (goal or {}).items()},
    }
    if rate is not None:
        # A few events show little variance in the errors. The rate's own interval allows for that.
        low, high = scores["intervals"]["prevalence"] or (0, 1)
        if low <= rate + scores["mean_error"] <= high:
            del aims["mean_error"]
    return [
        name
        for name, (aim, least, most) in aims.items()
        if (ends := scores["intervals"].get(name))
        and not ends[0] <= aim <= ends[1]
        and not least <= scores[name] <= most
    ]

"""A user's own independence test, named as `package.module:Name`."""

import inspect
import math

import numpy as np
import torch

from cmbrl.blanket.evidence import Evidence
from cmbrl.errors import InputError
from cmbrl.utils.groups import MIN_GROUPS, Groups
from cmbrl.utils.plugins import import_object, one_line
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU


def one_row_per_group(rows: Rows) -> Rows:
    """Take independent rows, for a test that knows nothing of groups."""
    index = Groups.at_least(MIN_GROUPS, rows.group).index.cpu().numpy()
    return rows.take(torch.from_numpy(np.unique(index, return_index=True)[1]))


class CustomTest:
    """Calls `function(z, y, given)` on arrays, which returns an effect and a p-value.

    It gets `groups`, `weights` and `domains` if it names them. One that does not name `groups`
    takes its rows to be independent, and so gets one row of each group.
    """

    def __init__(self, path: str, rows: Rows) -> None:
        self.path, self.function, rows = path, import_object(path), rows.to(CPU)
        if not inspect.isroutine(self.function):
            raise InputError(f"The test {path!r} is not a function. See docs/extending.md.")
        named = inspect.signature(self.function).parameters
        if rows.weight is not None and "weights" not in named:
            raise InputError(f"The rows have weights, and the test {path!r} takes no `weights`.")
        if "groups" not in named:
            rows = one_row_per_group(rows)
        self.z, self.y = rows.x.double().numpy(), rows.y.numpy()
        extras = {"groups": rows.group, "weights": rows.weight, "domains": rows.u}
        self.extras = {key: own for key, own in extras.items() if key in named and own is not None}

    def __call__(self, latent: int, given: frozenset[int]) -> Evidence:
        arrays = self.z[:, latent].copy(), self.y.copy(), self.z[:, sorted(given)]
        try:
            extras = {key: own.numpy().copy() for key, own in self.extras.items()}
            effect, p_value = map(float, self.function(*arrays, **extras))
        except Exception as error:
            raise InputError(
                f"The test {self.path!r} gave no effect and p-value: {one_line(error)}."
            ) from error
        if not (math.isfinite(effect) and 0 <= p_value <= 1):
            raise InputError(f"The test {self.path!r} gave the effect {effect} and p = {p_value}.")
        return Evidence(effect, p_value)

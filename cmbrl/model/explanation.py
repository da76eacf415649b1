"""Split a prediction among the user's columns, by Shapley values against the average row.

Each column in turn is moved from its training mean to its value, and gets the change. Taking each
order forwards and backwards is exact for effects of one or two columns, so a few orders suffice.
The orders are fixed, so a row's explanation does not depend on its batch.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.model.trained import Model
from cmbrl.utils.progress import progress
from cmbrl.utils.runtime import one_thread

MANY_COLUMNS = 24
"""With more, one order and its reverse are taken in place of two."""
VALUES_AT_ONCE = 2**22


@one_thread()
def contributions(model: Model, x: Tensor, device: str) -> pd.DataFrame:
    """Explain the outputs for scaled rows. Behind a VAE the columns are its latents."""
    reader, fields = model.preprocessing.reader, model.needed_fields()
    if model.representation.vae is None and reader.fields:
        names = reader.given_names or [field.name for field in reader.fields]
        parts = {field.name: field.columns for field in fields}
        values = _shapley(lambda rows: model.outputs(rows, device), x, list(parts.values()))
    else:
        latents = model.latent_names()
        parts = {latents[i]: [i] for i in model.blanket.selected}
        z = model.all_latents(model.repaired(x), device)
        names, values = list(parts), _shapley(model.outputs_of_latents, z, list(parts.values()))
    table = pd.DataFrame(
        values.double().numpy() * model.preprocessing.target.std, columns=list(parts)
    )
    return table.reindex(columns=names, fill_value=0.0)


def _shapley(outputs: Callable[[Tensor], Tensor], x: Tensor, parts: list[list[int]]) -> Tensor:
    total = x.new_zeros(len(x), len(parts))
    if not total.numel():
        return total
    rng = np.random.default_rng(0)
    orders = [rng.permutation(len(parts)) for _ in range(1 + (len(parts) <= MANY_COLUMNS))]
    orders += [order[::-1].copy() for order in orders]
    masks = x.new_zeros(len(orders), len(parts) + 1, x.shape[1])
    for mask, order in zip(masks, orders, strict=True):
        for position, part in enumerate(order, start=1):
            mask[position:, parts[part]] = 1
    chunks = torch.arange(len(x)).split(max(VALUES_AT_ONCE // masks[0].numel(), 1))
    for rows in progress(chunks, "Explaining", "batch"):
        for mask, order in zip(masks, orders, strict=True):
            found = outputs((mask[:, None] * x[rows]).flatten(0, 1)).view(len(mask), len(rows), -1)
            total[rows[:, None], order] += _explained(found).diff(dim=0).T / len(orders)
    return total


def _explained(outputs: Tensor) -> Tensor:
    """Reduce (steps, rows, outputs) to the one figure of each row that is explained."""
    if outputs.shape[2] <= 2:
        return outputs[..., 0] if outputs.shape[2] == 1 else outputs[..., 1] - outputs[..., 0]
    chosen = outputs[:, torch.arange(outputs.shape[1]), outputs[-1].argmax(1)]
    return chosen - outputs.mean(2)

"""Explain a model in the user's columns: Shapley values, and a linear model's coefficients."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.adaptation.label_shift import LabelShift
from cmbrl.adaptation.step import Recalibration
from cmbrl.inputs.dataset import Inputs
from cmbrl.inputs.reader import Field
from cmbrl.inputs.tables.reader import TableReader
from cmbrl.inputs.text.words import without
from cmbrl.learners.base import Networks
from cmbrl.model.trained import Model
from cmbrl.utils.outputs import as_array
from cmbrl.utils.progress import progress
from cmbrl.utils.runtime import one_thread

MANY_COLUMNS = 24
"""With more, one order and its reverse are taken in place of two."""
VALUES_AT_ONCE = 2**22
WORDS_PER_TEXT, MAX_WORDS = 3, 500
"""So many words of each text are explained, if they are among the batch's commonest such."""


@one_thread()
def contributions(
    model: Model, x: Tensor, device: str, inputs: Inputs | None = None
) -> pd.DataFrame:
    """Explain the outputs for scaled rows. Behind a VAE the columns are its latents.

    Given the rows' `inputs`, a text's contribution is split further, among its words.
    """
    reader, fields = model.preprocessing.reader, model.needed_fields()
    if model.representation.keeps_columns and reader.fields:
        names = reader.given_names or [field.name for field in reader.fields]
        parts = {field.name: field.columns for field in fields}
        values = _shapley(lambda rows: model.outputs(rows, device), x, list(parts.values()))
    else:
        latents = model.latent_names()
        parts = {latents[i]: [i] for i in model.selected}
        z = model.all_latents(x, device)
        names, values = list(parts), _shapley(model.outputs_of_latents, z, list(parts.values()))
    table = pd.DataFrame(
        values.double().numpy() * model.preprocessing.target.std, columns=list(parts)
    )
    table = table.reindex(columns=names, fill_value=0.0)
    for field in fields:
        if field.kind == "text" and field.name in table and len(x) and inputs is not None:
            words = _word_effects(model, reader.texts(inputs)[field.name], field, x, device)
            table[field.name] -= words.sum(axis=1)
            table = pd.concat([table, words.add_prefix(f"{field.name}: ")], axis=1)
    return table


def _word_effects(
    model: Model, texts: list[str], field: Field, x: Tensor, device: str
) -> pd.DataFrame:
    """Delete each text's strongest words in turn, and measure what the prediction loses."""
    preprocessing = model.preprocessing
    assert isinstance(preprocessing.reader, TableReader)
    strongest = preprocessing.reader.text.strongest_words(field.name, texts, WORDS_PER_TEXT)
    counts = Counter(word for words in strongest for word in words)
    listed = {word: i for i, (word, _) in enumerate(counts.most_common(MAX_WORDS))}
    effects = np.zeros((len(texts), len(listed)))
    for rank in range(WORDS_PER_TEXT):
        pairs = [(row, own[rank]) for row, own in enumerate(strongest) if rank < len(own)]
        if not (pairs := [(row, word) for row, word in pairs if word in listed]):
            continue
        rows, columns = [row for row, _ in pairs], [listed[word] for _, word in pairs]
        shorter = pd.DataFrame({field.name: [without([w], [texts[row]])[0] for row, w in pairs]})
        changed, own_columns = x[rows], field.columns
        scaled, _ = preprocessing.inputs(shorter, device, own_columns)
        changed[:, own_columns] = scaled[:, own_columns]
        both = _explained(torch.stack([model.outputs(own, device) for own in (changed, x[rows])]))
        effects[rows, columns] = as_array(both[1] - both[0]) * preprocessing.target.std
    return pd.DataFrame(effects, columns=list(listed))


def _shapley(outputs: Callable[[Tensor], Tensor], x: Tensor, parts: list[list[int]]) -> Tensor:
    """Estimate Shapley values against the average row, by antithetic sampling of orders.

    Each part in turn is moved from its training mean to its value, and gets the change. Taking each
    order forwards and backwards is exact for effects of one or two parts, so a few orders suffice.
    The orders are fixed, so a row's explanation does not depend on the other rows.
    """
    total = x.new_zeros(len(x), len(parts))
    if not total.numel():
        return total
    rng = np.random.default_rng(0)
    orders = [rng.permutation(len(parts)) for _ in range(1 if len(parts) > MANY_COLUMNS else 2)]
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


def coefficients(model: Model) -> pd.DataFrame | None:
    """Give a row for the intercept and each column that is used. None unless the model is linear.

    Numbers have a `coefficient`. Two classes have one in log-odds of the positive, and its
    `odds_ratio`. More have one for each class, in its logit.
    """
    ensemble, steps = model.predictor.ensemble, model.adaptation.steps if model.adaptation else []
    if not (
        model.representation.keeps_columns
        and model.preprocessing.reader.fields
        and isinstance(ensemble, Networks)
        and len(ensemble.network.weights) == 1
        and all(isinstance(step, Recalibration | LabelShift) for step in steps)
    ):
        return None
    used, scaler, target = model.used, model.preprocessing.scaler, model.preprocessing.target
    probes = torch.zeros(len(used) + 1, model.latent_count)
    probes[range(1, len(probes)), used] = 1
    output = as_array(model.outputs(probes, "cpu")) * target.std + target.mean
    slopes = (output[1:] - output[0]) * as_array(scaler.factor)[used, None]
    values = np.vstack([output[0] - as_array(scaler.centre)[used] @ slopes, slopes])
    names = model.latent_names()
    terms = pd.Index(["(intercept)", *(names[i] for i in used)], name="term")
    if target.labels is None:
        return pd.DataFrame({"coefficient": values[:, 0]}, terms)
    if len(target.labels) > 2:
        columns = [f"coefficient_{label}" for label in target.labels]
        return pd.DataFrame(values - values.mean(1, keepdims=True), terms, columns)
    odds = values[:, 1] - values[:, 0]
    return pd.DataFrame({"coefficient": odds, "odds_ratio": np.exp(odds.clip(max=700))}, terms)

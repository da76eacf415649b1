"""The table of a model's latents, and the maps between them and the inputs."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array
from cmbrl.model.trained import Model
from cmbrl.utils.outputs import blanking_effects, expected, observed
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, one_thread, torch_generator

PREDICTIONS, ROWS = 6_000, (20, 300)
"""The reliance is measured with about so many predictions, on a number of rows in this range."""
ASSOCIATION_ROWS = 10_000


@one_thread()
def importances(model: Model, latents: Rows) -> list[float]:
    """Give each latent the mean of two shares: of the model's reliance, and of the label's link.

    The second is large even for a shortcut that was removed, or for which others stand in.
    """
    parts = _reliance(model, latents), _association(latents)
    total = torch.stack([part / part.sum().clamp(min=1e-12) for part in parts]).sum(0)
    return [round(share, 4) for share in (total / total.sum().clamp(min=1e-12)).tolist()]


def _association(latents: Rows) -> Tensor:
    """Compute the share of each latent's variance that the label explains."""
    rows = latents.sample(ASSOCIATION_ROWS, torch_generator(0, "association"))
    z, label = rows.x - rows.x.mean(0), observed(rows.y, rows.classes or 1)
    label = label - label.mean(0) * (rows.classes is None)
    explained = ((label.T @ z).square() / label.square().sum(0)[:, None].clamp(min=1e-12)).sum(0)
    return explained / z.square().sum(0).clamp(min=1e-12)


def _reliance(model: Model, latents: Rows) -> Tensor:
    """Measure how far the prediction moves when a latent is set to its mean."""
    used, moved = model.used, torch.zeros(model.latent_count)
    count = int(np.clip(PREDICTIONS // (len(used) + 1), *ROWS))
    z = latents.sample(count, torch_generator(model.params.seed, "importances")).x.cpu()
    effects = blanking_effects(
        lambda own: expected(model.outputs_of_latents(own)), z, [[latent] for latent in used]
    )
    moved[used] = effects.abs().sum(2).mean(1).float()
    return moved


def latent_table(model: Model) -> pd.DataFrame:
    """List the latents, the most important first. The index holds their positions."""
    index = pd.RangeIndex(model.latent_count)
    tests = pd.DataFrame(
        map(vars, model.blanket.last_tests()), columns=["latent", "p_value", "estimate"]
    )
    tests = tests.set_index("latent").reindex(index).astype(float)
    left_out = [model.selected[i] for i in model.predictor.left_out]
    table = pd.DataFrame(
        {
            "name": pd.Series(model.latent_names(), dtype=str),
            "importance": pd.Series(model.importances, index, dtype=float),
            "in_blanket": index.isin(model.members),
            "p_value": tests["p_value"],
            "used": index.isin(model.used),
            "removed": index.isin(left_out) & ~index.isin(model.used),
            "stability": pd.Series(model.representation.stability, index, dtype=float),
            "estimate": tests["estimate"],
        }
    )
    order = ["importance", "used", "removed", "estimate"]
    return table.sort_values(order, ascending=False, kind="stable").drop(columns="estimate")


@one_thread()
def without_shortcuts(model: Model, x: Tensor, device: str) -> Tensor:
    """Give the latents that the model uses, less its shortcuts, unless `adapt` put those to use."""
    predictor, selected = model.predictor, model.selected
    z = model.all_latents(x, device).clone()
    if all(model.ignores(finding) for finding in predictor.findings if finding.removed):
        z[:, selected] = predictor.without_shortcuts(z[:, selected])
    return z[:, model.used]


@one_thread()
def decoded(model: Model, latents: pd.DataFrame | Array) -> Array:
    """Decode latents into the values that the reader gave the VAE."""
    names = model.latent_names()
    if isinstance(latents, pd.DataFrame):
        if absent := [name for name in names if name not in latents]:
            raise InputError(f"Z lacks the latents {listing(absent)}. Start from `encode`.")
        latents = latents[names]
    try:
        z = torch.tensor(np.asarray(latents, dtype=np.float32))
    except (TypeError, ValueError):
        raise InputError("Z must hold numbers. Start from `encode`.") from None
    if z.ndim != 2 or z.shape[1] != len(names) or not z.isfinite().all():
        raise InputError(f"Z must have a finite number for each of {len(names)} latents in a row.")
    values = model.preprocessing.scaler.undo(model.representation.decode(z, CPU))
    shape = model.preprocessing.reader.image_shape or values.shape[1:]
    return values.reshape(len(z), *shape).double().numpy()

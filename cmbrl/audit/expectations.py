"""What a model expects of new rows, and how much it relies on each column."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch

from cmbrl.audit.novelty import Novelty
from cmbrl.inputs.profile import ColumnProfile
from cmbrl.inputs.reader import Field
from cmbrl.utils.outputs import blanked, expected
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

if TYPE_CHECKING:
    from cmbrl.model.trained import Model

NOVELTY_ROWS, NOVELTY_VALUES = 3_000, 2**23
RELIANCE_ROWS, FEWEST_ROWS, ALL_ROWS = 500, 50, 10_000
ALL_INPUTS = "all inputs"


@dataclass(frozen=True)
class Expectations:
    columns: list[ColumnProfile]
    blocks: list[Novelty]
    """For each column of text, and for all the values if they mean nothing alone."""
    variance: float
    """Of the predicted number or probabilities in training."""
    reliance: dict[str, float]
    """By how much the prediction moves when a column is emptied, as a share of that variance."""

    @classmethod
    def of(cls, model: "Model", training: Rows, columns: list[ColumnProfile]) -> Self:
        seed, fields = model.params.seed, model.preprocessing.reader.fields
        count = min(NOVELTY_ROWS, max(NOVELTY_VALUES // training.x.shape[1], FEWEST_ROWS))
        rows = training.sample(count, torch_generator(seed, "expectations"))
        texts = [field for field in fields if field.kind == "text"]
        parts: dict[str, list[int] | None] = {field.name: field.columns for field in texts}
        if model.representation.vae is not None or not (columns or texts):
            parts[ALL_INPUTS] = None
        x, u = rows.x.numpy(), rows.u.numpy()
        blocks = [Novelty.fit(name, own, x, u) for name, own in parts.items()]
        sample = rows.sample(RELIANCE_ROWS, torch_generator(seed, "reliance"))
        return cls(columns, blocks, *_reliance(model, sample, [c.field for c in columns] + texts))


def _reliance(model: "Model", rows: Rows, fields: list[Field]) -> tuple[float, dict[str, float]]:
    """Empty each column in turn. Behind a VAE, a linear stand-in for the model saves the time."""
    if not fields:
        return 1.0, {}

    def predicted(x: torch.Tensor, fold: int | None = None) -> torch.Tensor:
        latents = model.latents(x, model.params.device)
        return expected(model.predictor.outputs(latents, fold))

    whole = predicted(rows.x)
    variance = max(float(whole.var(0, correction=0).sum()), 1e-12)
    if model.representation.vae is not None:
        x = rows.x - rows.x.mean(0)
        gram = x @ x.T + 0.1 * x.shape[1] * torch.eye(len(x))
        slopes = x.T @ torch.linalg.solve(gram, whole - whole.mean(0))
        moved = {f.name: x[:, f.columns] @ slopes[f.columns] for f in fields}
    else:
        needed = {field.name for field in model.needed_fields()}
        used = [field for field in fields if field.name in needed]
        x = rows.x[: max(ALL_ROWS // max(len(used), 1), FEWEST_ROWS)]
        changed = predicted(torch.cat([x, *(blanked(x, field.columns) for field in used)]), 0)
        first, *others = changed.split(len(x))
        moved = {field.name: part - first for field, part in zip(used, others, strict=True)}
    shares = {name: float(part.square().sum(1).mean()) / variance for name, part in moved.items()}
    return variance, {name: float(np.round(share, 6)) for name, share in shares.items()}

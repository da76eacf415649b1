"""The remedies that the search tries. Of two that do equally well, it keeps the earlier."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from cmbrl.shortcuts.axes import Projection, nearest_axes, shift_axes
from cmbrl.shortcuts.balancing import Balancing
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.shortcuts.switch import fit_switch
from cmbrl.utils.rows import Rows


def remedies_for(rows: Rows, latents: list[int], seed: int) -> Iterator[Remedy]:
    """Take out the direction that some latents share, or leave them out.

    A VAE's other latents hold a trace of whatever one holds, so there the rows are reweighted too.
    """
    if projection := Projection.of_shift(rows, latents, seed):
        yield Remedy(sorted({*latents} - {*projection.columns}), (projection,))
    if rows.hints.removable or rows.classes is None:
        yield Remedy(latents)
    if not rows.hints.removable and (own := sorted({*latents} - {*rows.hints.scores})):
        yield Remedy(
            own, (Balancing.fit(lambda some: _standard(some.x[:, own], rows.x[:, own]), rows),)
        )


def remedy_across(rows: Rows, latents: list[int], seed: int) -> tuple[Remedy, Tensor] | None:
    """Reweight by a position among a VAE's latents, for a shortcut that none of them holds alone.

    The rows' positions are returned too.
    """
    own = rows.with_columns(latents)
    locate = _straight if rows.hints.many_weak_features else fit_switch  # Curves need many rows.
    if (position := locate(own, seed)) is None:
        return None
    placed = position(own.x)
    balancing = Balancing.fit(lambda some: _standard(position(some.x[:, latents]), placed), rows)
    axes = torch.zeros(rows.x.shape[1], placed.shape[1])
    axes[latents] = nearest_axes(own.x, placed)
    return Remedy([], (balancing,), (axes,)), placed


def _straight(rows: Rows, seed: int) -> Callable[[Tensor], Tensor] | None:
    axes = shift_axes(rows, seed)
    return (lambda z: z @ axes.to(z.device)) if axes.shape[1] else None


def _standard(values: Tensor, reference: Tensor) -> Tensor:
    """Give standard scores, and a soft step at their mean for a shortcut of two states."""
    reference = reference.to(values.device)
    scores = (values - reference.mean(0)) / reference.std(0).clamp(min=1e-6)
    return torch.cat([scores, (3 * scores).tanh()], 1)

"""The result of Phase I: a map from inputs to the latents that the later phases use."""

from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from cmbrl.latent.inference import optimize_latents
from cmbrl.latent.rest import Rest
from cmbrl.latent.vae import VAE, context_of
from cmbrl.nn.crossfit import CHUNK_ROWS, Curve
from cmbrl.nn.flow import Flow
from cmbrl.nn.unmixing import Unmixing
from cmbrl.params.schema import InferenceParams
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.utils.outputs import observed
from cmbrl.utils.progress import progress
from cmbrl.utils.rows import Hints, Rows
from cmbrl.utils.runtime import CPU

TAG_ROWS, SHORT_TAG = 32, 6


@dataclass(frozen=True)
class Representation:
    vae: VAE | None
    """None for the identity encoder, whose latents are the input's columns."""
    kept: Tensor
    """The VAE's latents that carry information."""
    centre: Tensor
    scale: Tensor
    curve: Curve
    unmixing: Unmixing | None = None
    """Maps those to identified latents, which later phases number from 0."""
    rest: Rest | None = None
    """Its scores follow them as further latents."""

    @classmethod
    def identity(cls, columns: int) -> Self:
        return cls(None, torch.arange(columns), torch.zeros(columns), torch.ones(columns), [])

    @property
    def encoder(self) -> str:
        if self.vae is None:
            return "identity"
        return "xyu" if self.vae.architecture.encoder_sees_context else "x"

    @property
    def keeps_columns(self) -> bool:
        return self.vae is None

    def columns_of(self, latents: list[int]) -> list[int] | None:
        return latents if self.vae is None else None

    def tags(self, latents: Rows) -> list[str]:
        return [] if self.vae is None else tags(latents)[: len(self.kept)]

    @property
    def count(self) -> int:
        return len(self.kept) + (self.rest.count if self.rest else 0)

    @property
    def names(self) -> list[str]:
        """Name a VAE's latents. Columns that serve as latents have their reader's names."""
        scores = range(1, self.count - len(self.kept) + 1)
        return [*(f"z{i}" for i in range(len(self.kept))), *(f"rest {i}" for i in scores)]

    @property
    def stability(self) -> list[float | None]:
        """How well each latent comes back on another half of the rows, if that was measured."""
        known = (self.unmixing and self.unmixing.stability) or []
        return [*known, *[None] * (self.count - len(known))]

    def hints_after(self, hints: Hints) -> Hints:
        """Give the hints for a VAE's latents, from those of its inputs."""
        scores = list(range(len(self.kept), self.count))
        return replace(hints.after_vae(self.unmixing is not None), scores=scores)

    def training_latents(self, rows: Rows, device: torch.device) -> Rows:
        """The means of q for labelled rows, whose y and u the paper's encoder may see.

        The rest scores are as for new rows. Those that `fit_latents` gives are cross-fitted.
        """
        if self.vae is None:
            return rows
        means, _ = posterior(self.vae.to(device), rows, device)
        return replace(rows, x=self._latents(means, rows.x), hints=self.hints_after(rows.hints))

    def relearn_rest(self, rows: Rows, latents: Rows, seed: int) -> tuple[Self, Rows]:
        """Learn the rest scores anew, with the weights of `latents`. No other latent changes.

        `rows` holds the inputs of the same rows. The returned latents' scores are cross-fitted.
        """
        if self.rest is None:
            return self, latents
        z, labelled = latents.x[:, : len(self.kept)], latents.with_x(rows.x).to(CPU)
        rest, scores, _ = Rest.fit(self.rest.taken, labelled, seed)
        return replace(self, rest=rest), latents.with_x(torch.cat([z, scores.to(z.device)], 1))

    def encode(
        self,
        x: Tensor,
        params: InferenceParams,
        device: torch.device,
        blanket: list[int] | None = None,
    ) -> Tensor:
        """Compute all the latents for new inputs.

        Eq. 7 penalises those outside the `blanket` differently. Identified latents mix the VAE's,
        so they all take the blanket's penalty.
        """
        if self.vae is None:
            return x
        vae, chunks = self.vae.to(device), x.split(CHUNK_ROWS)
        if params.mode == "optimize":
            selected = self.kept if blanket is None or self.unmixing else self.kept[blanket]
            shown, selected = progress(chunks, "Eq. 7", "batch"), selected.to(device)
            z = [optimize_latents(vae, chunk.to(device), selected, params).cpu() for chunk in shown]
        else:
            z = [vae.encode(chunk.to(device))[0].cpu() for chunk in chunks]
        return self._latents(torch.cat(z), x)

    def decode(self, latents: Tensor, device: torch.device) -> Tensor:
        """The scaled inputs that these latents stand for. The rest scores have no part in it."""
        if self.vae is None:
            return latents
        latents = latents[:, : len(self.kept)]
        latents = self.unmixing.flow.inverse(latents) if self.unmixing else latents
        z = latents.new_zeros(len(latents), self.vae.architecture.latents)
        z[:, self.kept] = latents * self.scale + self.centre
        return self.vae.to(device).decode(z.to(device)).cpu()

    def with_rest(self, z: Tensor, x: Tensor) -> Tensor:
        """Follow the VAE's latents in z by the rest scores of x, in place of any that z has."""
        if self.rest is None:
            return z
        return torch.cat([z[:, : len(self.kept)], self.rest(x.cpu()).to(z.device)], 1)

    def _latents(self, means: Tensor, x: Tensor) -> Tensor:
        z = (means[:, self.kept] - self.centre) / self.scale
        return self.with_rest(self.unmixing.flow(z) if self.unmixing else z, x)

    def save(self, folder: Path) -> None:
        save_parts(folder, "representation", **vars(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(
            **load_parts(folder, "representation", [VAE, Unmixing, Flow, Rest], required=True)
        )


def posterior(vae: VAE, rows: Rows, device: torch.device) -> tuple[Tensor, Tensor]:
    """The means and log-variances of q, on the CPU."""
    chunks = zip(rows.x.split(CHUNK_ROWS), context_of(rows).split(CHUNK_ROWS), strict=True)
    parts = [torch.stack(vae.encode(x.to(device), given.to(device))).cpu() for x, given in chunks]
    means, log_variances = torch.cat(parts, 1)
    return means, log_variances


def tags(latents: Rows) -> list[str]:
    """Give each latent a tag, which other data, settings or seeds change along with its meaning.

    It hashes signs, which rounding on another machine seldom changes. The first `SHORT_TAG`
    characters come from the first rows, and may say no more than their classes. The others come
    from all over the data: whether the latent, less what the label explains, rises between rows.
    """
    spread = latents.take(torch.linspace(0, len(latents) - 1, 2 * TAG_ROWS).long()).to(CPU)
    label = observed(spread.y, spread.classes or 1).double()
    steps, label = spread.x.double().diff(dim=0), label.diff(dim=0)
    rises = steps - label @ (torch.linalg.pinv(label, rtol=1e-6) @ steps) > 1e-3
    pairs = zip((latents.x[:TAG_ROWS] > 0).T.cpu().numpy(), rises.T.numpy(), strict=True)
    return [
        "".join(sha256(own.tobytes()).hexdigest()[:SHORT_TAG] for own in pair) for pair in pairs
    ]

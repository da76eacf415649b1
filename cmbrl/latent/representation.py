"""The result of Phase I: a map from inputs to the latents that the later phases use."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from cmbrl.latent.inference import optimize_latents
from cmbrl.latent.vae import VAE, context_of
from cmbrl.nn.crossfit import CHUNK_ROWS, Curve
from cmbrl.params.schema import InferenceParams
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.utils.progress import progress
from cmbrl.utils.rows import Rows


@dataclass(frozen=True)
class Representation:
    vae: VAE | None
    """None for the identity encoder, whose latents are the input's columns."""
    active: Tensor
    """The VAE's latents that carry information. Later phases number these from 0."""
    centre: Tensor
    scale: Tensor
    curve: Curve

    @classmethod
    def identity(cls, columns: int) -> Self:
        return cls(None, torch.arange(columns), torch.zeros(columns), torch.ones(columns), [])

    @property
    def encoder(self) -> str:
        if self.vae is None:
            return "identity"
        return "xyu" if self.vae.architecture.encoder_sees_context else "x"

    def training_latents(self, rows: Rows, device: torch.device) -> Rows:
        """The means of q for training rows, whose y and u the paper's encoder may see."""
        if self.vae is None:
            return rows
        means, _ = posterior(self.vae.to(device), rows, device)
        return replace(rows, x=self._standardise(means), hints=rows.hints.after_vae())

    def infer(
        self, x: Tensor, blanket: list[int], params: InferenceParams, device: torch.device
    ) -> Tensor:
        """Compute the blanket's latents for new inputs."""
        if self.vae is None:
            return x[:, blanket]
        vae, selected = self.vae.to(device), self.active[blanket].to(device)
        chunks = x.split(CHUNK_ROWS)
        if params.mode == "optimize":
            shown = progress(chunks, "Eq. 7", "batch")
            z = [optimize_latents(vae, chunk.to(device), selected, params).cpu() for chunk in shown]
        else:
            z = [vae.encode(chunk.to(device))[0].cpu() for chunk in chunks]
        return self._standardise(torch.cat(z))[:, blanket]

    def decode(self, latents: Tensor, device: torch.device) -> Tensor:
        """The scaled inputs that these latents stand for."""
        if self.vae is None:
            return latents
        z = latents.new_zeros(len(latents), self.vae.architecture.latents)
        z[:, self.active] = latents * self.scale + self.centre
        return self.vae.to(device).decode(z.to(device)).cpu()

    def _standardise(self, z: Tensor) -> Tensor:
        return (z[:, self.active] - self.centre) / self.scale

    def save(self, folder: Path) -> None:
        save_parts(folder, "representation", **vars(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**load_parts(folder, "representation", [VAE], required=True))


def posterior(vae: VAE, rows: Rows, device: torch.device) -> tuple[Tensor, Tensor]:
    """The means and log-variances of q, on the CPU."""
    chunks = zip(rows.x.split(CHUNK_ROWS), context_of(rows).split(CHUNK_ROWS), strict=True)
    parts = [torch.stack(vae.encode(x.to(device), given.to(device))).cpu() for x, given in chunks]
    means, log_variances = torch.cat(parts, 1)
    return means, log_variances

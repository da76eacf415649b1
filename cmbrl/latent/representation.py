"""The result of Phase I: the map from scaled inputs to latents, with Eq. 7 for a new input.

There are two kinds. In `IdentityRepresentation` the columns themselves are the latents, and
`VAERepresentation` has those of a VAE. In a trained model, Phase III's label scores follow either.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import ClassVar, Self

import torch
from torch import Tensor

from cmbrl.inputs.wide import LinearMap
from cmbrl.latent.vae import VAE, posterior
from cmbrl.nn.coupled_prior import Flow
from cmbrl.nn.training import CHUNK_ROWS, Curve
from cmbrl.nn.unmixing import Unmixing
from cmbrl.params.schema import InferenceParams
from cmbrl.utils.outputs import observed
from cmbrl.utils.progress import progress
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

TAG_ROWS, SHORT_TAG = 32, 6


@dataclass(frozen=True)
class IdentityRepresentation:
    """The columns themselves are the latents. `VAERepresentation` describes the methods."""

    columns: int
    keeps_columns: ClassVar[bool] = True
    encoder: ClassVar[str] = "identity"

    @property
    def count(self) -> int:
        return self.columns

    @property
    def stability(self) -> list[float | None]:
        return [None] * self.count

    def training_curve(self) -> Curve:
        return []

    def names(self, columns: list[str]) -> list[str]:
        return columns

    def columns_of(self, latents: list[int]) -> list[int]:
        return latents

    def with_scores(self, maps: Sequence[LinearMap]) -> Self:
        return replace(self, columns=self.columns + sum(len(linear.names) for linear in maps))

    def training_latents(self, rows: Rows, device: torch.device) -> Rows:
        return rows

    def encode(self, x: Tensor, *_: object) -> Tensor:
        return x

    def decode(self, latents: Tensor, device: torch.device) -> Tensor:
        return latents

    def tags(self, latents: Rows) -> list[str]:
        return []


@dataclass(frozen=True)
class VAERepresentation:
    """The latents are the VAE's, then the reader's label scores, then those of its inputs."""

    vae: VAE
    active: Tensor
    """The VAE's latents that carry information."""
    centre: Tensor
    scale: Tensor
    curve: Curve
    unmixing: Unmixing | None = None
    """Maps the active latents to identified ones."""
    score_columns: int = 0
    """The number of the reader's label scores. They are the last inputs, and bypass the VAE."""
    score_maps: list[LinearMap] = field(default_factory=list)
    """Label scores of the VAE's inputs: from what the latents leave, and from class names."""
    keeps_columns: ClassVar[bool] = False
    """Whether each latent is the input column of the same number."""

    @property
    def encoder(self) -> str:
        """Its value of latent.encoder."""
        if self.vae.architecture.width:
            return "edges"
        return "xyu" if self.vae.architecture.encoder_sees_context else "x"

    @property
    def count(self) -> int:
        """The number of latents."""
        return len(self.active) + self.score_columns + len(self._score_names)

    @property
    def _score_names(self) -> list[str]:
        return [f"{own.name} {i + 1}" for own in self.score_maps for i in range(len(own.names))]

    @property
    def stability(self) -> list[float | None]:
        """How well each latent comes back on another half of the rows, if that was measured."""
        measured = self.unmixing.stability if self.unmixing and self.unmixing.stability else []
        return [*measured, *[None] * (self.count - len(measured))]

    def training_curve(self) -> Curve:
        return self.curve

    def names(self, columns: list[str]) -> list[str]:
        """Name the latents, given the names of the input columns."""
        return [
            *(f"z{i}" for i in range(len(self.active))),
            *columns[self.vae.architecture.inputs :],
            *self._score_names,
        ]

    def columns_of(self, latents: list[int]) -> None:
        """List the input columns that these latents are computed from. None stands for all."""
        return None

    def with_scores(self, maps: Sequence[LinearMap]) -> Self:
        """Append the label scores of Phase III to the latents."""
        columns = sum(len(linear.names) for linear in maps if linear.source is not None)
        of_inputs = [linear for linear in maps if linear.source is None] or self.score_maps
        return replace(self, score_columns=columns, score_maps=of_inputs)

    def training_latents(self, rows: Rows, device: torch.device) -> Rows:
        """Compute the latents of labelled rows, whose y and u the paper's encoder may see."""
        means, _ = posterior(self.vae.to(device), rows.with_x(self._inputs(rows.x)), device)
        hints = rows.hints.after_vae(identified=self.unmixing is not None)
        return replace(rows, x=self._latents(means, rows.x), hints=hints)

    def encode(
        self,
        x: Tensor,
        params: InferenceParams,
        device: torch.device,
        blanket: list[int] | None = None,
    ) -> Tensor:
        """Compute the latents of new inputs. Eq. 7 has another penalty outside the `blanket`."""
        vae, chunks = self.vae.to(device), self._inputs(x).split(CHUNK_ROWS)
        if params.mode != "optimize":
            means = [vae.encode(chunk.to(device))[0].cpu() for chunk in chunks]
            return self._latents(torch.cat(means), x)
        # Identified latents mix the VAE's, so all of those then take the blanket's penalty.
        members = self.active
        if blanket is not None and self.unmixing is None:
            members = self.active[[i for i in blanket if i < len(self.active)]]
        means = [
            optimize_latents(vae, chunk.to(device), members.to(device), params).cpu()
            for chunk in progress(chunks, "Eq. 7", "batch")
        ]
        return self._latents(torch.cat(means), x)

    def decode(self, latents: Tensor, device: torch.device) -> Tensor:
        """Compute the scaled inputs that these latents stand for."""
        own, scores, _ = latents.split(
            [len(self.active), self.score_columns, len(self._score_names)], 1
        )
        if self.unmixing:
            own = self.unmixing.flow.inverse(own)
        z = own.new_zeros(len(own), self.vae.architecture.latents)
        z[:, self.active] = own * self.scale + self.centre
        return torch.cat([self.vae.to(device).decoder(z.to(device)).cpu(), scores], 1)

    def tags(self, latents: Rows) -> list[str]:
        """List a fingerprint of each latent that the user can name as a nuisance, from z0 on."""
        return tags(latents)[: len(self.active)]

    def _inputs(self, x: Tensor) -> Tensor:
        return x[:, : self.vae.architecture.inputs]

    def _latents(self, means: Tensor, x: Tensor) -> Tensor:
        z = (means[:, self.active] - self.centre) / self.scale
        parts = [self.unmixing.flow(z) if self.unmixing else z]
        parts.append(x[:, self.vae.architecture.inputs :].cpu())
        for linear in self.score_maps:
            parts.append(torch.from_numpy(linear(self._inputs(x).cpu().numpy())))
        return torch.cat(parts, 1)


Representation = IdentityRepresentation | VAERepresentation
STORED_CLASSES = (IdentityRepresentation, VAERepresentation, VAE, Unmixing, Flow, LinearMap)


@torch.enable_grad()
def optimize_latents(vae: VAE, x: Tensor, blanket: Tensor, params: InferenceParams) -> Tensor:
    """Solve Eq. 7, starting from the mean of q.

        argmin_z  -log p(x | z) + lambda_1 |z_blanket|^2 + lambda_2 |z_other|^2

    The loss is a sum over rows and Adam works element by element, so a row's result does not
    depend on the other rows of its batch.
    """
    z = vae.encode(x)[0].detach().clone().requires_grad_()
    penalty = torch.full((z.shape[1],), params.spurious_penalty, device=z.device)
    penalty[blanket] = params.blanket_penalty
    optimizer = torch.optim.Adam([z], params.learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, params.steps)
    for _ in range(params.steps):
        optimizer.zero_grad()
        reconstruction = (vae.decoder(z) - x).square().sum() / (2 * vae.architecture.noise**2)
        (reconstruction + (penalty * z.square()).sum()).backward()
        optimizer.step()
        schedule.step()
    return z.detach()


def tags(latents: Rows) -> list[str]:
    """Fingerprint each latent, so that one of other data, settings or seeds has another tag.

    A tag hashes signs, which rounding on another machine seldom changes. Its first `SHORT_TAG`
    characters come from the first rows, and may say no more than their classes. The others come
    from all over the data: whether the latent, less what the label explains, rises between rows.
    """
    spread = latents.take(torch.linspace(0, len(latents) - 1, 2 * TAG_ROWS).long()).to(CPU)
    label = observed(spread.y, spread.classes or 1).double()
    steps, label = spread.x.double().diff(dim=0), label.diff(dim=0)
    rises = steps - label @ (torch.linalg.pinv(label, rtol=1e-6) @ steps) > 1e-3
    pairs = zip((latents.x[:TAG_ROWS] > 0).T.cpu().numpy(), rises.T.numpy(), strict=True)
    return [
        "".join(sha256(signs.tobytes()).hexdigest()[:SHORT_TAG] for signs in pair) for pair in pairs
    ]

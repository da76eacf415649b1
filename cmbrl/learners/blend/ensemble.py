"""A fitted blend: the members' ensembles, their views, and the mixture that combines them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor

from cmbrl.learners.blend.members import View, viewed
from cmbrl.learners.blend.mixture import Mixture
from cmbrl.learners.boosting import Trees
from cmbrl.learners.network import Networks
from cmbrl.learners.protocol import Ensemble
from cmbrl.storage.records import Json, Trust, under_prefix, with_prefix

_KINDS: dict[str, type[Ensemble]] = {Networks.kind: Networks, Trees.kind: Trees}


@dataclass(frozen=True)
class Blend(Ensemble):
    kind: ClassVar = "blend"
    names: list[str]
    views: list[View]
    parts: list[Ensemble]
    knots: Tensor
    mixture: Mixture

    def member_outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        """Predict with each member, as (members, rows, outputs)."""
        pairs = zip(self.parts, self.views, strict=True)
        return torch.stack(
            [part.outputs(viewed(z, view, self.knots), fold) for part, view in pairs]
        )

    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        return self.mixture(self.member_outputs(z, fold))

    def save(self, stem: Path) -> tuple[Json, dict[str, Tensor]]:
        parts, tensors = [], {"knots": self.knots}
        for number, part in enumerate(self.parts):
            fields, own = part.save(Path(f"{stem}-member{number}"))
            parts.append({"kind": part.kind, **fields})
            tensors |= with_prefix(f"member{number}", own)
        mixture = asdict(self.mixture)
        return {"names": self.names, "views": self.views, "parts": parts, **mixture}, tensors

    @classmethod
    def load(cls, stem: Path, fields: Json, tensors: Mapping[str, Tensor], trust: Trust) -> Self:
        names, views, stored = (fields.pop(key) for key in ("names", "views", "parts"))
        parts = [
            _KINDS[part.pop("kind")].load(
                Path(f"{stem}-member{number}"),
                part,
                under_prefix(f"member{number}", tensors),
                trust,
            )
            for number, part in enumerate(stored)
        ]
        return cls(names, views, parts, tensors["knots"], Mixture(**fields))

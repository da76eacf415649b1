"""Identify latents: find the map under which a prior p(z | y, u) is most likely.

Latents are first taken to be independent given (y, u), as in the iVAE's prior. What tells them
apart is that their variances differ between the strata of (y, u) (Pham and Cardoso, 2001), or that
they are not Gaussian (independent component analysis). Where the strata' covariances follow it, a
prior that lets the latents depend on each other then refines the map, linearly and by a flow.

The map sees x only after its mean given (y, u) is subtracted. So it cannot gather the chance
correlations with y into one latent, which Phase II would take for an effect.
"""

from dataclasses import dataclass
from typing import Self

import scipy
import torch
from torch import Tensor

from cmbrl.nn.coupled_prior import (
    Flow,
    Strata,
    coupled_map,
    fit_flow,
    label_classes,
    means_by,
    minimize,
    residuals_of,
    stratum_of,
    weights_of,
)
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

MAX_ROWS, SHAPE_ROWS = 50_000, 10_000
"""Covariances are taken from at most the first number of rows, and shapes from the second."""
BETWEEN_SHARE = 0.01
"""Whitening counts this much of the variance between strata. A direction that (y, u) determines
then becomes one latent, and is not blown up in all."""
LABEL_WEIGHT = 0.1
"""The weight of the variances by class, beside those by domain. It is small because the causes of
a label are not independent given that label."""
GAUSSIAN_MEAN, GAUSSIAN_VARIANCE = 1.35453, 0.0057
"""The mean of sqrt(1 + s^2) for a standard normal s, and its variance after regression on s^2."""
HEAVIEST_TILT = 1.7
"""No density of variance 1 is tilted further towards heavy tails: its Gaussian part is gone."""
FLOW_LATENTS, FLOW_ROWS = 16, 1_000
"""A flow is learnt for at most that many latents, with that many rows and a stratum for each."""


@dataclass(frozen=True)
class Unmixing:
    """The map from x to identified latents."""

    flow: Flow
    """A unit step in a latent is a step of about 1 in x."""
    stability: list[float] | None
    """For each latent, the correlation between its linear versions from two halves of the rows."""
    coupled: bool
    """Whether the latents depend on each other given (y, u)."""

    @classmethod
    def fit(cls, rows: Rows, seed: int, linear: bool = False) -> Self:
        """Find the latents, sorted by their association with the label, and rising with it."""
        generator = torch_generator(seed, "unmixing")
        rows = rows.to(CPU).take(torch.randperm(len(rows), generator=generator)[:MAX_ROWS])
        matrix, coupled = _linear_map(rows, start=None, couple=True)
        limit = min(FLOW_LATENTS, len(rows) / FLOW_ROWS, len(stratum_of(rows).unique()) - 1)
        if coupled and not linear and len(matrix) <= limit:
            flow = _arranged(fit_flow(rows, matrix, generator), rows)
        else:
            flow = _arranged(Flow.linear(matrix), rows)
        parts = [rows.take(half) for half in Folds(rows, 2, seed).held_out]
        halves = [_linear_map(part, generator, coupled)[0].float() for part in parts]
        x = rows.x[:SHAPE_ROWS]
        return cls(flow, _stability(flow(x), [x @ half for half in halves]), coupled)


def _linear_map(rows: Rows, start: torch.Generator | None, couple: bool) -> tuple[Tensor, bool]:
    """Find the most likely linear map, and say whether the coupled prior gave it.

    The search starts from the principal components, or from a rotation that `start` draws.
    """
    residuals = residuals_of(rows)
    weight = weights_of(rows)
    within, total = (
        own.T.cov(correction=0, aweights=weight) for own in (residuals, rows.x.double())
    )
    covariance = torch.atleast_2d(torch.lerp(within, total, BETWEEN_SHARE))
    variances, directions = torch.linalg.eigh(covariance)
    whitening = directions / variances.clamp(min=1e-8 * variances[-1] + 1e-20).sqrt()
    if start is not None:
        whitening = whitening @ _rotation(torch.randn(directions.shape, generator=start).double())
    matrix = whitening @ _independent_rotation(residuals @ whitening, rows)
    if couple:
        strata = Strata.of(residuals @ matrix, stratum_of(rows), weight)
        if (refinement := coupled_map(strata, 1 / weight.square().sum().item())) is not None:
            return matrix @ refinement, True
    return matrix, False


def _independent_rotation(white: Tensor, rows: Rows) -> Tensor:
    """Maximise the likelihood of latents z_i = sigma_i(y, u) s_i, with independent s_i.

    The density of s_i is a Gaussian, tilted by exp(-lambda_i sqrt(1 + s^2)) towards heavier or
    lighter tails. Both sigma and lambda have their best values in closed form, the second to
    second order.
    """
    weight = weights_of(rows)
    domains, strata = (Strata.of(white, by, weight) for by in (rows.u, stratum_of(rows)))
    sample = white[:SHAPE_ROWS].float()
    domain = domains.index[:SHAPE_ROWS]
    share = (weight[:SHAPE_ROWS] / weight[:SHAPE_ROWS].sum()).float()

    def loss(free: Tensor) -> Tensor:
        rotation = _rotation(free)
        variances = domains.variances(rotation)
        scale = variances.float().rsqrt()
        s = sample @ rotation.float() * (scale if len(scale) == 1 else scale[domain])
        excess = share @ (1 + s * s).sqrt() - GAUSSIAN_MEAN
        tilt = (excess.detach() / GAUSSIAN_VARIANCE).clamp(min=-HEAVIEST_TILT)
        shape = tilt * excess - GAUSSIAN_VARIANCE * tilt.square() / 2
        by_domain = domains.shares @ variances.log() / 2
        by_stratum = strata.shares @ strata.variances(rotation).log() / 2
        return (torch.lerp(by_domain, by_stratum, LABEL_WEIGHT) - shape).sum()

    return _rotation(minimize(loss, [torch.eye(white.shape[1]).double()], steps=80)[0])


def _rotation(matrix: Tensor) -> Tensor:
    orthogonal, triangular = torch.linalg.qr(matrix)
    return orthogonal * triangular.diagonal().sign()


def _arranged(flow: Flow, rows: Rows) -> Flow:
    """Centre and scale the latents, and sort them by how much the label explains in a domain."""
    z = flow(rows.x).double()
    weight = weights_of(rows)
    centre = weight @ z
    z = z - centre
    unit = z.square().mean(0).sqrt().clamp(min=1e-12)
    mixing = torch.linalg.lstsq(z / unit, rows.x.double(), driver="gelsd").solution
    scale = (mixing.norm(dim=1) / unit).clamp(min=1e-12)
    z = z - means_by(rows.u, z, weight)
    explained = weight @ means_by(label_classes(rows), z, weight).square()
    importance = explained / (weight @ z.square()).clamp(min=1e-20)
    signed = torch.where((weight * rows.y) @ z >= 0, scale, -scale)
    matrix = signed.diag()[:, importance.argsort(descending=True, stable=True)]
    return flow.then(matrix.float(), -(centre @ matrix).float())


def _stability(latents: Tensor, versions: list[Tensor]) -> list[float] | None:
    """Match two versions to the latents one to one, and correlate each latent's two matches."""
    if len(versions) < 2:
        return None
    latents, *versions = (
        torch.nn.functional.normalize(z - z.mean(0), dim=0) for z in (latents, *versions)
    )
    first, second = (
        z[:, scipy.optimize.linear_sum_assignment((latents.T @ z).abs().numpy(), maximize=True)[1]]
        for z in versions
    )
    return (first * second).sum(0).abs().clamp(max=1).tolist()

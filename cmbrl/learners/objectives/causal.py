"""Methods that adjust for a hidden common cause, with the help of a small VAE of their own."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from cmbrl.learners.base import Ensemble
from cmbrl.learners.objectives.context import beside
from cmbrl.learners.objectives.objective import Batch, Objective, Setting
from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import CHUNK_ROWS
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed, torch_generator

MIN_VARIANCE = 0.01
FEATURES, COMMON_CAUSES = 20, 16
"""CausalRep's numbers of learnt features, and at most of its VAE's latents."""
CODES, VIEW_WIDTH, VIEWS = 32, 8, 16
"""CTrans's number of latents, the columns of a coarse view, and the views that a model stores."""


def _vae(start: MLP, latents: int, seed: int) -> tuple[MLP, MLP]:
    """Build an encoder and a decoder for each member of the ensemble `start`."""
    generator = torch_generator(seed, "own vae")
    members, inputs, hidden = start.weights[0].shape
    return (
        MLP([inputs, hidden, 2 * latents], generator, members=members),
        MLP([latents, hidden, inputs], generator, members=members),
    )


def _encode(
    encoder: MLP, decoder: MLP, batch: Batch, variance: float | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the codes' means, a draw of them, and the negative ELBO.

    Without a `variance` for the decoder the best one is taken, so that the codes hold only what
    several inputs have in common.
    """
    mean, log_variance = encoder(batch.x).chunk(2, 2)
    noise = torch.randn(mean.shape, generator=batch.generator, device=mean.device)
    z = mean + (log_variance / 2).exp() * noise
    error = (decoder(z) - batch.x).square().mean((1, 2))
    misfit = (error + MIN_VARIANCE).log() if variance is None else error / variance
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(2).mean(1)
    return mean.detach(), z.detach(), (batch.x.shape[2] * misfit + divergence) / 2


def _standardised(values: Tensor) -> Tensor:
    variance, mean = torch.var_mean(values, 1, correction=0, keepdim=True)
    return (values - mean) * (variance + 1e-4).rsqrt()


def _ridge(x: Tensor, y: Tensor, penalty: float) -> Tensor:
    """Solve a ridge regression for each member, without reading the device as `solve` would."""
    ridge = penalty * x.shape[1] * torch.eye(x.shape[2], device=x.device)
    coefficients: Tensor = torch.linalg.solve_ex(x.mT @ x + ridge, x.mT @ y)[0]
    return coefficients


class CausalRep(Objective):
    """Wang and Jordan (2021): features that are necessary and sufficient causes of the label.

    Their effects in a linear model should be large given the inputs' common causes, and those
    causes must not determine them (positivity, which counts by `weight`). The head is trained
    separately, on the fixed features.
    """

    warms_up = True
    needs_domains = False

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__(network, setting)
        causes = min(max(network.sizes[0] // 4, 1), COMMON_CAUSES)
        self.encoder, self.decoder = _vae(network, causes, setting.seed)

    @classmethod
    def _network(cls, start: MLP, setting: Setting) -> MLP:
        members, inputs, hidden = start.weights[0].shape
        sizes = [inputs, hidden, FEATURES, start.sizes[-1]]
        generator = torch_generator(setting.seed, "features")
        return MLP(sizes, generator, members=members, zero_output=True)

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        causes, _, elbo = _encode(self.encoder, self.decoder, batch)
        features = network.features(batch.x)
        own, causes = _standardised(features), _standardised(causes)
        targets = batch.targets(network.sizes[-1])
        effects = _ridge(torch.cat([own, causes], 2), targets, penalty=0.1)[:, :FEATURES]
        explained = (causes @ _ridge(causes, own, penalty=1e-3)).square().mean(1)
        positivity = (1 + 1e-3 - explained).log().mean(1)
        gain = effects.square().sum((1, 2)) + self.setting.weight * positivity
        # The gain is blind to the features' scale, and the head needs it to be steady.
        scale = (features.var(1) + MIN_VARIANCE).log().square().mean(1)
        return elbo + scale + batch.risks(network.head(features.detach())).mean(1) - gain


def coarse_view(x: Tensor) -> Tensor:
    """Average runs of neighbouring inputs, which leaves an image its colour and little shape."""
    return adaptive_avg_pool1d(x, VIEW_WIDTH)


@dataclass(frozen=True)
class Transported(Ensemble):
    """Averages the prediction from a row's code over typical views of the training rows."""

    encoder: MLP
    network: MLP
    views: Tensor
    shares: Tensor

    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        members = range(self.network.members) if fold is None else [fold]
        parts = z.split(CHUNK_ROWS // VIEWS)
        found = [torch.cat([self._of_member(part, k) for part in parts]) for k in members]
        return torch.stack(found).mean(0)

    def _of_member(self, z: Tensor, member: int) -> Tensor:
        codes = self.encoder.cpu()(z, member)[:, :CODES].expand(len(self.views), -1, -1)
        output = self.network.cpu()(beside(codes, self.views).flatten(0, 1), member)
        output = output.unflatten(0, codes.shape[:2])
        shares = self.shares[:, None, None]
        if output.shape[2] == 1:
            return (shares * output).sum(0)
        return (shares.log() + output.log_softmax(2)).logsumexp(0)


class _WithEncoder(MLP):
    def __init__(self, start: MLP, seed: int) -> None:
        members, hidden, outputs = start.weights[-1].shape
        sizes = [CODES + VIEW_WIDTH, hidden, hidden, outputs]
        generator = torch_generator(seed, "codes")
        super().__init__(sizes, generator, members=members, zero_output=True)
        self.encoder, self.decoder = _vae(start, CODES, seed)


class CTrans(Objective):
    """Mao et al. (2022): p(y | do(x)) is the mean of p(y | code of x, x') over training rows x'.

    In training, x' is a coarse view of another row of the same class, or side of the mean.
    """

    warms_up = True
    needs_domains = False
    _scores_checkpoints = True

    @classmethod
    def _network(cls, start: MLP, setting: Setting) -> MLP:
        return _WithEncoder(start, setting.seed)

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        assert isinstance(network, _WithEncoder)
        _, codes, elbo = _encode(network.encoder, network.decoder, batch, variance=0.05)
        classes = (batch.y > 0).long() if batch.y.is_floating_point() else batch.y
        order = classes.argsort(dim=1, stable=True)
        other = torch.empty_like(order).scatter_(1, order, order.roll(1, 1))
        views = coarse_view(batch.x).gather(1, other[..., None].expand(-1, -1, VIEW_WIDTH))
        risk = batch.risks(network(torch.cat([codes, views], 2))).mean(1)
        return risk + elbo if network.training else risk

    def _stored(self, network: MLP, rows: Rows) -> Ensemble:
        from sklearn.cluster import KMeans

        assert isinstance(network, _WithEncoder)
        sample = rows.sample(5_000, torch_generator(self.setting.seed, "views"))
        views = coarse_view(sample.x).cpu()
        count = min(VIEWS, len(views.unique(dim=0)))
        state = derive_seed(self.setting.seed) % 2**32
        found = KMeans(count, random_state=state).fit(views.numpy())
        shares = torch.from_numpy(found.labels_).bincount(minlength=count) / len(views)
        centres = torch.from_numpy(found.cluster_centers_)
        return Transported(network.encoder, MLP.of_layers(network.layers()), centres, shares)

"""Objectives that compare the domains' risks: the robust ones, VREx, IRM and the IRM games."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from cmbrl.learners.base import Networks
from cmbrl.learners.objectives.objective import Batch, Objective, Setting, Turn
from cmbrl.nn.mlp import MLP
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

MAX_PLAYERS = 8


class MinMax(Objective):
    """Robust min-max: the risk of the worst domain."""

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        return batch.risks(network(batch.x)).amax(1)


class GroupDRO(Objective):
    """Sagawa et al. (2020): a domain's share grows with its risk, at the rate `weight`."""

    default_weight = 0.01
    log_shares: Tensor

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__(network, setting)
        self.register_buffer("log_shares", torch.zeros(network.members, setting.domains))

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        risks = batch.risks(network(batch.x))
        # Centred, so that a domain gains nothing from merely being drawn into the batch.
        gain = (risks - risks.mean(1, keepdim=True)).detach()
        self.log_shares.index_add_(1, batch.domains, gain, alpha=self.setting.weight)
        return (self.log_shares[:, batch.domains].softmax(1) * risks).sum(1)


class _Penalised(Objective):
    """The mean risk plus a penalty. Its weight is 1 in the warm-up, after which Adam is reset."""

    warms_up = True
    _resets_optimizer = True
    _scores_checkpoints = True  # With the penalty: the plain loss rises as a shortcut is unlearnt.

    def penalty(self, output: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        output = network(batch.x)
        full = self.setting.weight
        weight = min(full, 1) + max(full - 1, 0) * (batch.step > self.setting.warm_up)
        return batch.risks(output).mean(1) + weight * self.penalty(output, batch)


class VREx(_Penalised):
    """Krueger et al. (2021): the variance of the risks."""

    default_weight = 10.0

    def penalty(self, output: Tensor, batch: Batch) -> Tensor:
        return batch.risks(output).var(1, correction=0)


class IRM(_Penalised):
    """Arjovsky et al. (2019): no domain's risk should fall if the outputs are scaled."""

    default_weight = 100.0
    full_batch = False
    """Whether to square the batch's gradient. That is biased for a sample, so by default those of
    its two halves are multiplied. Scoring always squares, since a product can be negative."""

    def penalty(self, output: Tensor, batch: Batch) -> Tensor:
        if batch.y.is_floating_point():
            slopes = 2 * (output[..., 0] - batch.y) * output[..., 0]
        else:
            own = output.gather(2, batch.y[..., None])[..., 0]
            slopes = (output.softmax(2) * output).sum(2) - own
        # Those are the gradients of each row's loss in a factor on its output.
        slopes = batch.by_domain(slopes)
        whole = self.full_batch or not output.requires_grad
        halves = (slopes, slopes) if whole else slopes.chunk(2, 2)
        return (halves[0].mean(2) * halves[1].mean(2)).mean(1)


class Team(MLP):
    """The average of several players. Its own layers, if any, are their shared representation."""

    def __init__(self, start: MLP, setting: Setting, shared: bool) -> None:
        generator = torch_generator(setting.seed, "players")
        inputs, hidden, *_, outputs = start.sizes
        super().__init__([inputs, hidden] if shared else [], generator, members=start.members)
        sizes = [hidden if shared else inputs, hidden, hidden, outputs]
        self.players = nn.ModuleList(
            MLP(sizes, generator, members=start.members, zero_output=True)
            for _ in range(min(setting.domains, MAX_PLAYERS))
        )

    def forward(self, x: Tensor, member: int | None = None) -> Tensor:
        x = self.head(x, member).relu() if self.weights else x
        return torch.stack([player(x, member) for player in self.players]).mean(0)

    def joined(self) -> MLP:
        """Put the players side by side in one perceptron, which gives the same outputs."""
        players = [player for player in self.players if isinstance(player, MLP)]
        weights = list(zip(*(player.weights for player in players), strict=True))
        biases = list(zip(*(player.biases for player in players), strict=True))
        apart = torch.stack([torch.block_diag(*own) for own in zip(*weights[1], strict=True)])
        first = torch.cat(weights[0], 2), torch.cat(biases[0], 2)
        second = apart, torch.cat(biases[1], 2)
        last = torch.cat(weights[2], 1) / len(players), torch.stack(biases[2]).mean(0)
        return MLP.of_layers([*self.layers(), first, second, last])


class FixedGame(Objective):
    """IRM games (Ahuja et al., 2020): each domain owns a predictor, and their average predicts.

    In turn, each player lowers the team's risk in its own domain. The team then swings between
    using a shortcut and not. A member is kept as it is when its accuracy first falls below `weight`
    after the warm-up. The play goes on in a copy.
    """

    default_weight = 0.6
    warms_up = True
    _averages_weights = False
    _scores_checkpoints = True
    shared = False
    stopped: Tensor

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__(network, setting)
        assert isinstance(network, Team)
        self.team = copy.deepcopy(network).requires_grad_()
        members = len(next(network.parameters()))
        self.register_buffer("stopped", torch.zeros(members, dtype=torch.bool))

    @classmethod
    def _network(cls, start: MLP, setting: Setting) -> MLP:
        return Team(start, setting, cls.shared).requires_grad_(False)

    def forward(self, network: MLP, batch: Batch, player: int | None = None) -> Tensor:
        """Compute the risk in a player's domains, or the mean risk."""
        output = self.team(batch.x)
        self._keep(network, output, batch)
        risks = batch.risks(output)
        if player is None:
            return risks.mean(1)
        return (risks * (batch.domains % MAX_PLAYERS == player)).sum(1)

    @torch.no_grad()
    def _keep(self, network: MLP, output: Tensor, batch: Batch) -> None:
        """Copy the members that still play into `network`, and stop those whose accuracy fell."""
        playing = (~self.stopped).float()[:, None, None]
        for kept, weight in zip(network.parameters(), self.team.parameters(), strict=True):
            kept.lerp_(weight, playing)
        if not batch.y.is_floating_point():
            low = (output.argmax(2) == batch.y).float().mean(1) < self.setting.weight
            self.stopped.logical_or_(low & (batch.step > self.setting.warm_up))

    def _turns(self, network: MLP) -> list[Turn]:
        turns = []
        if self.shared:
            representation = [weight for layer in self.team.layers() for weight in layer]
            turns.append(Turn(representation, self, rate_factor=0.1))
        for number, player in enumerate(self.team.players):
            turns.append(Turn(list(player.parameters()), partial(self, player=number)))
        return turns

    def _held_out_loss(self, network: MLP, batch: Batch) -> Tensor:
        """Count only the members that still play, so that a stop is never undone."""
        return batch.risks(network(batch.x)).mean(1) * ~self.stopped

    def _stored(self, network: MLP, rows: Rows) -> Networks:
        assert isinstance(network, Team)
        return Networks(network.joined())


class VariableGame(FixedGame):
    """The players share a representation, which takes its own turn at the mean risk."""

    default_weight = 0.55
    shared = True

"""IRM games (Ahuja et al., 2020): each domain owns a predictor, and their average predicts."""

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
        players = [player.layers() for player in self.players if isinstance(player, MLP)]
        first, second, last = (
            list(zip(*layer, strict=True)) for layer in zip(*players, strict=True)
        )
        apart = torch.stack([torch.block_diag(*own) for own in zip(*second[0], strict=True)])
        return MLP.of_layers(
            [
                *self.layers(),
                (torch.cat(first[0], 2), torch.cat(first[1], 2)),
                (apart, torch.cat(second[1], 2)),
                (torch.cat(last[0], 1) / len(players), torch.stack(last[1]).mean(0)),
            ]
        )


class FixedGame(Objective):
    """In turn, each player lowers the team's risk in its own domain.

    The team then swings between using a shortcut and not. A member is kept as it is when its
    accuracy first falls below `weight` after the warm-up. The play goes on in a copy.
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
        self.register_buffer(
            "stopped", torch.zeros(len(next(network.parameters())), dtype=torch.bool)
        )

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

"""The base class of the objectives, and the batch that they get."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from cmbrl.learners.base import Ensemble, Networks
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.nn.optimizers import BETAS
from cmbrl.utils.rows import Rows


class Batch(NamedTuple):
    """The rows of one training step."""

    x: Tensor
    """(members, domains * rows, inputs): equally many rows of each domain, one after another."""
    y: Tensor
    domains: Tensor
    """Which domains those are."""
    step: Tensor
    """Counts from 1. It is a tensor, so that a recorded step sees it change."""
    generator: torch.Generator

    def by_domain(self, values: Tensor) -> Tensor:
        """Reshape (members, domains * rows, ...) to (members, domains, rows, ...)."""
        return values.unflatten(1, (len(self.domains), -1))

    def risks(self, output: Tensor) -> Tensor:
        """Compute the mean loss in each domain, of shape (members, domains)."""
        return self.by_domain(prediction_loss(output, self.y)).mean(2)

    def targets(self, outputs: int) -> Tensor:
        """Give y as a column, or as an indicator for each of that many classes."""
        if self.y.is_floating_point():
            return self.y[..., None]
        return (self.y[..., None] == torch.arange(outputs, device=self.y.device)).float()


class Setting(NamedTuple):
    """What an objective is built with. `Objective` describes the fields."""

    weight: float
    warm_up: int
    domains: int
    seed: int
    learning_rate: float = 3e-3
    options: Mapping[str, Any] = MappingProxyType({})


class Turn(NamedTuple):
    """One update within a step: some weights, with an optimiser of their own, lower one loss."""

    weights: list[Tensor]
    loss: Callable[[MLP, Batch], Tensor]
    rate_factor: float = 1.0
    """Multiplies the learning rate."""
    betas: tuple[float, float] = BETAS


class Objective(nn.Module):
    """The base class of a training loss that can compare domains.

    A subclass defines `forward`, and is then a method: give it as `package.module:Name`, or the
    class itself as an estimator's `learner`. It gets the same network, batches and stopping rule
    as the built-in baselines. Parameters of its own are trained with the network's.

    Parameters
    ----------
    network : torch.nn.Module
        The untrained network, for an objective that needs its sizes.
    setting : named tuple
        `weight` and `warm_up` from the parameters of the same names, the number of `domains`,
        the `seed`, the `learning_rate`, and the objective's own `options`.

    Attributes
    ----------
    default_weight : float
        The value of `setting.weight` unless predictor.weight is set.
    default_options : dict
        The names and defaults of its own options. predictor.options changes them, and
        `setting.options` holds the result.
    warms_up : bool
        Whether `setting.warm_up` steps pass before a checkpoint may be chosen.
    needs_domains : bool
        Whether to warn when there is one training domain.

    Examples
    --------
    >>> import numpy as np
    >>> from cmbrl import CMBRLRegressor, Objective
    >>> class MeanPlusWorst(Objective):
    ...     def forward(self, network, batch):
    ...         risks = batch.risks(network(batch.x))
    ...         return risks.mean(1) + self.setting.weight * risks.amax(1)
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> model = CMBRLRegressor("erm", learner=MeanPlusWorst, params={"predictor.max_steps": 100})
    >>> model.fit(X, X[:, 0], domains=np.arange(200) % 2).score(X, X[:, 0]) > 0.9
    True
    """

    default_weight: ClassVar[float] = 1.0
    default_options: ClassVar[Mapping[str, Any]] = {}
    warms_up: ClassVar[bool] = False
    needs_domains: ClassVar[bool] = True
    _resets_optimizer: ClassVar[bool] = False
    _scores_checkpoints: ClassVar[bool] = False
    _averages_weights: ClassVar[bool] = True

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__()
        self.setting = setting

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        """Compute the loss of one batch.

        The networks of all the folds train side by side, so every tensor has a first axis with an
        entry for each of these *members*.

        Parameters
        ----------
        network : torch.nn.Module
            `network(x)` gives logits, or one number, for each row. `network.features(x)` gives
            the last hidden layer, and `network.head(features)` the output from that.
        batch : named tuple
            `x` of shape (members, rows, inputs) and `y` of shape (members, rows), with equally
            many rows of each of the `domains`; the `step`, as a tensor; and a `generator`.
            `batch.risks(output)` gives each domain's mean loss, of shape (members, domains), and
            `batch.by_domain(values)` splits the rows into (domains, rows).

        Returns
        -------
        torch.Tensor of shape (members,)
            The loss to minimise. The class's example shows one.
        """
        raise NotImplementedError

    # The methods below are for the built-in baselines, and may change in any release.

    @classmethod
    def _network(cls, start: MLP, setting: Setting) -> MLP:
        """Give the network to train, for a method that needs more than the usual one."""
        return start

    def _turns(self, network: MLP) -> list[Turn]:
        """List the updates of one step. An adversarial method has several."""
        weights = [*network.parameters(), *self.parameters()]
        return [Turn([weight for weight in weights if weight.requires_grad], self)]

    def _held_out_loss(self, network: MLP, batch: Batch) -> Tensor:
        """Score a checkpoint in place of the plain held-out loss, if `_scores_checkpoints`."""
        return self(network, batch)

    def _stored(self, network: MLP, rows: Rows) -> Ensemble:
        """Turn the trained network into what predicts."""
        return Networks(network)

"""This project's IRM and VREx objectives under their authors' settings, which were tuned on the
unseen domain: one network, full batches, 501 steps, and the last step's weights."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Bench, Trial
from benchmarks.paper.table1 import full_cmnist
from cmbrl.datasets.sources import load_dataset
from cmbrl.learners.objectives.objective import Batch, Objective, Setting
from cmbrl.learners.objectives.risks import IRM, VREx
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import Params
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import no_denormals, resolve_device, torch_generator

STEPS = 501


class Published(NamedTuple):
    objective: type[Objective]
    hidden: int
    rate: float
    l2: float
    weight: float
    warm_up: int


PUBLISHED = {
    "irm": Published(IRM, 390, 4.9e-4, 1.1e-3, 91_257, 190),
    # Theirs is the sum of two risks, 1e-3 of L2, and 1e4 times the risks' squared difference.
    "vrex": Published(VREx, 256, 1e-3, 5e-4, 20_000, 100),
}


class _OneLogit(MLP):
    """Their network has one output, where the objective takes a logit per class."""

    def forward(self, x: Tensor, member: int | None = None) -> Tensor:
        return torch.nn.functional.pad(super().forward(x, member), (1, 0))


def trials(bench: Bench) -> Iterator[Trial]:
    for seed, name in product(bench.seeds(1), PUBLISHED):
        params = bench.params(seed, full_cmnist(bench))
        yield Trial({"method": name, "seed": seed}, partial(_train, PUBLISHED[name], params))


@no_denormals()
def _train(published: Published, params: Params) -> Json:
    data, device = load_dataset(params.data, params.seed), resolve_device(params.device)
    domain, generator = np.asarray(data.domain), torch_generator(params.seed, "published irm")
    order, unseen = domain.argsort(kind="stable"), int((domain == data.test_domain).sum())
    x, y = (torch.as_tensor(np.asarray(part)[order], device=device) for part in (data.x, data.y))
    (x, x_test), (y, y_test) = (t[None].split(len(y) - unseen, 1) for t in (x.flatten(1), y))
    network = _OneLogit([x.shape[2], published.hidden, published.hidden, 1], generator, members=1)
    for weight, bias in zip(network.weights, network.biases, strict=True):
        torch.nn.init.xavier_uniform_(weight[0], generator=generator)
        torch.nn.init.zeros_(bias)
    setting = Setting(published.weight, published.warm_up, 2, params.seed)
    objective = published.objective(network.to(device), setting)
    if isinstance(objective, IRM):
        objective.full_batch = True
    optimizer = torch.optim.Adam(network.parameters(), published.rate)
    for step in range(1, min(STEPS, params.predictor.max_steps) + 1):
        loss = objective(network, Batch(x, y, torch.arange(2), torch.tensor(step), generator))
        norm = sum(weight.square().sum() for weight in network.parameters())
        optimizer.zero_grad()
        # Both divide the loss by the penalty's weight, where DomainBed resets Adam.
        scale = published.weight if step > published.warm_up else 1
        ((loss + published.l2 * norm) / scale).backward()
        optimizer.step()
    seen, held = ((network(a).argmax(2) == b).float().mean() for a, b in ((x, y), (x_test, y_test)))
    return {"accuracy": held.item(), "training_accuracy": seen.item()}

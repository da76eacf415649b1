"""This project's IRM objective under Arjovsky et al.'s settings, which were tuned on the unseen
domain: 390 units, full batches, 501 steps, and the last step's weights."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Bench, Trial
from benchmarks.paper.table1 import full_cmnist
from cmbrl.datasets.sources import load_dataset
from cmbrl.learners.objectives.objective import Batch, Setting
from cmbrl.learners.objectives.risks import IRM
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import Params
from cmbrl.runtime import resolve_device, torch_generator
from cmbrl.storage import Json

HIDDEN, STEPS, RATE, L2 = 390, 501, 4.9e-4, 1.1e-3
PENALTY, WARM_UP = 91_257.0, 190


class _OneLogit(MLP):
    """Their network has one output, where the objective takes a logit per class."""

    def forward(self, x: Tensor, member: int | None = None) -> Tensor:
        return torch.nn.functional.pad(super().forward(x, member), (1, 0))


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(1):
        yield Trial({"seed": seed}, partial(_train, bench.params(seed, full_cmnist(bench))))


def _train(params: Params) -> Json:
    data, device = load_dataset(params.data, params.seed), resolve_device(params.device)
    domain, generator = np.asarray(data.domain), torch_generator(params.seed, "published irm")
    order, unseen = domain.argsort(kind="stable"), int((domain == data.test_domain).sum())
    x, y = (torch.as_tensor(np.asarray(part)[order], device=device) for part in (data.x, data.y))
    (x, x_test), (y, y_test) = (t[None].split(len(y) - unseen, 1) for t in (x.flatten(1), y))
    network = _OneLogit([x.shape[2], HIDDEN, HIDDEN, 1], generator, members=1)
    for weight, bias in zip(network.weights, network.biases, strict=True):
        torch.nn.init.xavier_uniform_(weight[0], generator=generator)
        torch.nn.init.zeros_(bias)
    objective = IRM(network.to(device), Setting(PENALTY, WARM_UP, 2, params.seed))
    objective.full_batch = True
    optimizer = torch.optim.Adam(network.parameters(), RATE)
    for step in range(1, min(STEPS, params.predictor.max_steps) + 1):
        loss = objective(network, Batch(x, y, torch.arange(2), step, generator))
        norm = sum(weight.square().sum() for weight in network.parameters())
        optimizer.zero_grad()
        (loss + L2 * norm / objective.weight_at(step)).backward()
        optimizer.step()
    seen, held = ((network(a).argmax(2) == b).float().mean() for a, b in ((x, y), (x_test, y_test)))
    return {"accuracy": held.item(), "training_accuracy": seen.item()}

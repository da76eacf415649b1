"""Train the network with an objective, on batches that hold each domain equally."""

from dataclasses import replace

import torch
from torch import Tensor

from cmbrl.learners.objectives import alignment, perturbation, risks
from cmbrl.learners.objectives.objective import Batch, Objective, Setting
from cmbrl.nn.crossfit import Curve, Schedule, crossfit
from cmbrl.nn.folds import Folds
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PredictorParams
from cmbrl.rows import Rows

OBJECTIVES: dict[str, type[Objective]] = {
    "irm": risks.IRM,
    "vrex": risks.VREx,
    "minmax": risks.MinMax,
    "groupdro": risks.GroupDRO,
    "coral": alignment.CORAL,
    "mmd": alignment.MMD,
    "dann": alignment.DANN,
    "cdann": alignment.CDANN,
    "mixup": perturbation.Mixup,
    "mldg": perturbation.MLDG,
    "rsc": perturbation.RSC,
}
DOMAINS_PER_BATCH = 8
MIN_ROWS_PER_DOMAIN = 4
WARM_UP_STEPS = (50, 500)
"""One epoch, within these bounds."""


class _DomainBatches:
    def __init__(self, rows: Rows, folds: Folds, size: int) -> None:
        self.rows, self.count = rows, len(rows.domains)
        self.shown = min(self.count, DOMAINS_PER_BATCH)
        self.size = max(size // self.shown, MIN_ROWS_PER_DOMAIN)
        self.pool = torch.cat([part[rows.u[part].argsort(stable=True)] for part in folds.training])
        sizes = torch.stack([rows.u[p].bincount(minlength=self.count) for p in folds.training])
        starts = sizes.flatten().cumsum(0).view_as(sizes) - sizes
        # A member that has no row of a domain draws from all its rows instead.
        self.starts = torch.where(sizes > 0, starts, starts[:, :1])[..., None]
        self.sizes = torch.where(sizes > 0, sizes, sizes.sum(1, keepdim=True))[..., None]

    def draw(self, step: int, generator: torch.Generator) -> Batch:
        device = self.pool.device
        domains = torch.rand(self.count, generator=generator, device=device).argsort()[: self.shown]
        shape = (len(self.sizes), self.shown, self.size)
        draws = torch.randint(2**62, shape, generator=generator, device=device)
        picked = self.pool[self.starts[:, domains] + draws % self.sizes[:, domains]].flatten(1)
        return Batch(self.rows.x[picked], self.rows.y[picked], domains, step, generator)


def train_with_objective(
    kind: type[Objective],
    start: MLP,
    rows: Rows,
    folds: Folds,
    params: PredictorParams,
    schedule: Schedule,
    seed: int,
) -> tuple[MLP, Curve]:
    """Train an ensemble, and choose its checkpoint by plain held-out loss.

    No checkpoint comes from the warm-up, since that would be ERM under another name.
    """
    weight = kind.default_weight if params.weight == "auto" else params.weight
    epoch = min(max(len(rows) // params.batch_size, WARM_UP_STEPS[0]), WARM_UP_STEPS[1])
    wanted = epoch if params.warm_up == "auto" else params.warm_up
    warm_up = min(wanted, params.max_steps // 2) * kind.warms_up
    objective = kind(start, Setting(weight, warm_up, len(rows.domains), seed)).to(rows.x.device)
    batches = _DomainBatches(rows, folds, params.batch_size)

    def row_loss(network: MLP, batch: Tensor, _: torch.Generator) -> Tensor:
        return prediction_loss(network(rows.x[batch]), rows.y[batch])

    def step_loss(network: MLP, step: int, generator: torch.Generator) -> Tensor:
        return objective(network, batches.draw(step, generator))

    schedule, helpers = replace(schedule, warm_up=warm_up), list(objective.parameters())
    return crossfit(start, row_loss, folds, schedule, seed, step_loss, helpers)

"""Train the network with an objective, on batches that hold each domain equally."""

from dataclasses import replace

import torch
from torch import Tensor

from cmbrl.learners.base import Fit
from cmbrl.learners.objectives import causal, context, features, risks
from cmbrl.learners.objectives.objective import Batch, Objective, Setting
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.nn.optimizers import AdamW
from cmbrl.nn.training import Schedule, best_checkpoint, rows_at, scored_rows
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.folds import Splits, weighted_pool
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

OBJECTIVES: dict[str, type[Objective]] = {
    "irm": risks.IRM,
    "vrex": risks.VREx,
    "minmax": risks.MinMax,
    "groupdro": risks.GroupDRO,
    "coral": features.CORAL,
    "mmd": features.MMD,
    "dann": features.DANN,
    "cdann": features.CDANN,
    "mixup": features.Mixup,
    "mldg": features.MLDG,
    "rsc": features.RSC,
    "sagnet": features.SagNet,
    "f-irm": risks.FixedGame,
    "v-irm": risks.VariableGame,
    "causalrep": causal.CausalRep,
    "ctrans": causal.CTrans,
    "mtl": context.MTL,
    "arm": context.ARM,
}
DOMAINS_PER_BATCH = 8
MIN_ROWS_PER_DOMAIN = 4
WARM_UP_STEPS = (50, 500)
"""One epoch, within these bounds."""
SCORED_ROWS = 8_192


class _DomainBatches:
    """Draws for each member equally many rows of some domains, from its own part of the rows.

    Weighted rows are drawn in proportion to their weights, so that no objective needs to know them.
    """

    def __init__(self, rows: Rows, parts: list[Tensor], size: int, shown: int) -> None:
        self.rows = rows
        self.count = len(rows.domains)
        self.shown = min(self.count, shown)
        self.size = max(size // self.shown, MIN_ROWS_PER_DOMAIN)
        if rows.weight is not None:
            parts = [weighted_pool(part, rows.weight) for part in parts]
        self.pool = torch.cat([part[rows.u[part].argsort(stable=True)] for part in parts])
        sizes = torch.stack([rows.u[part].bincount(minlength=self.count) for part in parts])
        starts = sizes.flatten().cumsum(0).view_as(sizes) - sizes
        # A member that has no row of a domain draws from all its rows instead.
        self.starts = torch.where(sizes > 0, starts, starts[:, :1])[..., None]
        self.sizes = torch.where(sizes > 0, sizes, sizes.sum(1, keepdim=True))[..., None]

    def draw(self, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Give the x, y and domains of a random batch."""
        device = self.pool.device
        domains = torch.rand(self.count, generator=generator, device=device).argsort()[: self.shown]
        shape = (len(self.sizes), self.shown, self.size)
        return self._take(domains, torch.randint(2**62, shape, generator=generator, device=device))

    def first(self) -> tuple[Tensor, Tensor, Tensor]:
        """Take the first rows of every domain. A small domain's rows are repeated."""
        domains, draws = (torch.arange(n, device=self.pool.device) for n in (self.count, self.size))
        return self._take(domains, draws)

    def _take(self, domains: Tensor, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        picked = self.pool[self.starts[:, domains] + draws % self.sizes[:, domains]].flatten(1)
        return rows_at(self.rows.x, picked), self.rows.y[picked], domains


def train_with_objective(
    kind: type[Objective],
    start: MLP,
    rows: Rows,
    folds: Splits,
    params: PredictorParams,
    schedule: Schedule,
    seed: int,
) -> Fit:
    """Train an ensemble, and choose its checkpoint on held-out rows of the training domains.

    No checkpoint comes from the warm-up, since that would be ERM under another name.
    """
    weight = kind.default_weight if params.weight == "auto" else params.weight
    epoch = min(max(len(rows) // params.batch_size, WARM_UP_STEPS[0]), WARM_UP_STEPS[1])
    wanted = epoch if params.warm_up == "auto" else params.warm_up
    warm_up = min(wanted, params.max_steps // 2) if kind.warms_up else 0
    given = dict(params.options)
    options = {name: given.get(name, default) for name, default in kind.default_options.items()}
    setting = Setting(weight, warm_up, len(rows.domains), seed, params.learning_rate, options)
    device = rows.x.device
    network = kind._network(start, setting).to(device)
    objective = kind(network, setting).to(device)
    turns = objective._turns(network)
    rate, decay = params.learning_rate, params.weight_decay
    optimizers = [AdamW([t.weights], [t.rate_factor * rate], decay, t.betas) for t in turns]
    batches = _DomainBatches(rows, folds.training, params.batch_size, DOMAINS_PER_BATCH)
    size = min(len(rows) // folds.count, SCORED_ROWS)
    generator = torch_generator(seed, schedule.label, device=device)
    number = rows.u.new_zeros(())

    def step() -> None:
        batch = Batch(*batches.draw(generator), number.add_(1), generator)
        for turn, optimizer in zip(turns, optimizers, strict=True):
            turn.loss(network, batch).mean().backward(inputs=turn.weights)
            optimizer.step()

    def held_out_loss(average: MLP) -> Tensor:
        if not kind._scores_checkpoints:
            scored = scored_rows(folds)
            losses = prediction_loss(average(rows.x[scored]), rows.y[scored])
            return rows.weighted(losses, scored)[scored >= 0].mean()
        held_out = _DomainBatches(rows, folds.held_out, size, len(rows.domains))
        batch = Batch(*held_out.first(), number, torch_generator(seed, "scoring", device=device))
        return objective._held_out_loss(average, batch).mean()

    def after_warm_up() -> None:
        if kind._resets_optimizer:
            for optimizer in optimizers:
                for tensor in optimizer.state():
                    tensor.zero_()  # In place, so that a recorded step stays valid.

    schedule = replace(schedule, warm_up=warm_up, averages=kind._averages_weights)
    best, curve = best_checkpoint(network, step, held_out_loss, schedule, generator, after_warm_up)
    return Fit(objective._stored(best, rows), curve)

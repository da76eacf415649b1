"""Train the network with an objective, on batches that hold each domain equally."""

from dataclasses import replace

import torch
from torch import Tensor

from cmbrl.learners.base import Fit
from cmbrl.learners.objectives import alignment, causal, context, games, perturbation, risks
from cmbrl.learners.objectives.objective import Batch, Objective, Setting
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.nn.optimizers import adamw, forget_moments, take_step
from cmbrl.nn.training import Schedule, best_checkpoint, rows_at, scored_rows
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.folds import Splits, resampled
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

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
    "sagnet": perturbation.SagNet,
    "f-irm": games.FixedGame,
    "v-irm": games.VariableGame,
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
            parts = [_repeated_by_weight(part, rows.weight[part]) for part in parts]
        self.pool = torch.cat([part[rows.u[part].argsort(stable=True)] for part in parts])
        sizes = torch.stack([rows.u[part].bincount(minlength=self.count) for part in parts])
        starts = sizes.flatten().cumsum(0).view_as(sizes) - sizes
        # A member that has no row of a domain draws from all its rows instead.
        self.starts = torch.where(sizes > 0, starts, starts[:, :1])[..., None]
        self.sizes = torch.where(sizes > 0, sizes, sizes.sum(1, keepdim=True))[..., None]

    def draw(self, step: Tensor, generator: torch.Generator) -> Batch:
        device = self.pool.device
        domains = torch.rand(self.count, generator=generator, device=device).argsort()[: self.shown]
        shape = (len(self.sizes), self.shown, self.size)
        draws = torch.randint(2**62, shape, generator=generator, device=device)
        return self._batch(domains, draws, step, generator)

    def first(self, step: Tensor, generator: torch.Generator) -> Batch:
        """Take the first rows of every domain. A small domain's rows are repeated."""
        domains, draws = (torch.arange(n, device=self.pool.device) for n in (self.count, self.size))
        return self._batch(domains, draws, step, generator)

    def _batch(
        self, domains: Tensor, draws: Tensor, step: Tensor, generator: torch.Generator
    ) -> Batch:
        picked = self.pool[self.starts[:, domains] + draws % self.sizes[:, domains]].flatten(1)
        return Batch(rows_at(self.rows.x, picked), self.rows.y[picked], domains, step, generator)


def _repeated_by_weight(part: Tensor, weight: Tensor) -> Tensor:
    """Resample to ten times the rows, interleaved so that the first ones are not all copies."""
    repeated = resampled(part, weight, 10 * len(part))
    return torch.cat([repeated[start::10] for start in range(10)])


def _setting(kind: type[Objective], rows: Rows, params: PredictorParams, seed: int) -> Setting:
    weight = kind.default_weight if params.weight == "auto" else params.weight
    epoch = min(max(len(rows) // params.batch_size, WARM_UP_STEPS[0]), WARM_UP_STEPS[1])
    wanted = epoch if params.warm_up == "auto" else params.warm_up
    warm_up = min(wanted, params.max_steps // 2) if kind.warms_up else 0
    return Setting(weight, warm_up, len(rows.domains), seed, params.learning_rate)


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
    setting = _setting(kind, rows, params, seed)
    device = rows.x.device
    network = kind._network(start, setting).to(device)
    objective = kind(network, setting).to(device)
    turns = objective._turns(network)
    optimizers = [
        adamw(
            [turn.weights],
            [turn.rate_factor * params.learning_rate],
            params.weight_decay,
            turn.betas,
        )
        for turn in turns
    ]
    batches = _DomainBatches(rows, folds.training, params.batch_size, DOMAINS_PER_BATCH)
    size = min(len(rows) // folds.count, SCORED_ROWS)
    generator = torch_generator(seed, schedule.label, device=device)
    number = rows.u.new_zeros(())

    def step() -> None:
        batch = batches.draw(number.add_(1), generator)
        for turn, optimizer in zip(turns, optimizers, strict=True):
            turn.loss(network, batch).mean().backward(inputs=turn.weights)
            take_step(optimizer)

    def held_out_loss(average: MLP) -> Tensor:
        if not kind._scores_checkpoints:
            scored = scored_rows(folds)
            losses = prediction_loss(average(rows.x[scored]), rows.y[scored])
            return rows.weighted(losses, scored)[scored >= 0].mean()
        held_out = _DomainBatches(rows, folds.held_out, size, len(rows.domains))
        batch = held_out.first(number, torch_generator(seed, "scoring", device=device))
        return objective._held_out_loss(average, batch).mean()

    def after_warm_up() -> None:
        if kind._resets_optimizer:
            for optimizer in optimizers:
                forget_moments(optimizer)

    schedule = replace(schedule, warm_up=setting.warm_up, averages=kind._averages_weights)
    best, curve = best_checkpoint(network, step, held_out_loss, schedule, generator, after_warm_up)
    return Fit(objective._stored(best, rows), curve)

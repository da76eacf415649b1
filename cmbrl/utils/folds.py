"""The rows that each model of an ensemble learns from: folds, or all of them."""

from copy import copy
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator, torch_generator

LEAST_SHARE = 0.1
"""A model that leaves domains out must keep this share of a class's rows to learn that class."""
LATEST_ROWS = 100
REPEATS = 10


class Splits:
    """For each of some models, the rows that it learns from, and any that may stop its training."""

    def __init__(self, training: list[Tensor], held_out: list[Tensor]) -> None:
        self.training, self.held_out, self.count = training, held_out, len(training)

    @property
    def is_whole(self) -> bool:
        """Whether it asks for one final model."""
        return self.count == 1 and not self.held_out

    @staticmethod
    def whole(rows: Rows, count: int = 1) -> "Splits":
        """Give all the rows to each of that many models."""
        return Splits([torch.arange(len(rows), device=rows.x.device)] * count, [])


class Folds(Splits):
    """A partition of the rows that keeps each group whole, and balances classes and domains."""

    def __init__(self, rows: Rows, count: int, seed: int, fold: Tensor | None = None) -> None:
        """Partition the rows into at most `count` folds.

        `fold` gives each row's fold, to restore an earlier partition.
        """
        groups = np.unique(rows.group.cpu().numpy(), return_inverse=True)[1]
        self.count = min(count, int(groups.max()) + 1)
        if fold is None:
            strata = rows.u if rows.classes is None else rows.u * rows.classes + rows.y
            fold = torch.from_numpy(_assign(groups, strata.cpu().numpy(), self.count, seed))
        self.fold = fold
        # Shuffled, so that the first rows of a fold are a fair sample of it.
        order = torch.randperm(len(fold), generator=torch_generator(seed, "order"))
        device = rows.x.device
        self.held_out = [order[fold[order] == k].to(device) for k in range(self.count)]
        self.training = [order[self._teaches(k)[order]].to(device) for k in range(self.count)]

    def _teaches(self, number: int) -> Tensor:
        return self.fold != number

    @property
    def scored(self) -> Tensor:
        """The positions of the rows that some fold holds out."""
        return (self.fold >= 0).nonzero()[:, 0].to(self.held_out[0].device)

    def in_row_order(self, parts: list[Tensor]) -> Tensor:
        """Join a result for each held-out fold into one for all the `scored` rows."""
        joined = torch.cat(parts).to(self.held_out[0].device)
        return joined[torch.cat(self.held_out).argsort()]

    def last(self) -> Self:
        """Keep the last fold alone."""
        folds = copy(self)
        folds.fold, folds.count = torch.where(self.fold == self.count - 1, 0, -1), 1
        folds.training, folds.held_out = self.training[-1:], self.held_out[-1:]
        return folds

    def on_copies(self) -> Self:
        """Let each model learn from a copy of its training rows, whose columns may then differ.

        The copies follow the rows themselves, fold after fold, and are never held out.
        """
        folds, sizes = copy(self), [len(part) for part in self.training]
        copies = len(self.fold) + torch.arange(sum(sizes), device=self.training[0].device)
        folds.training = list(copies.split(sizes))
        folds.fold = torch.cat([self.fold, self.fold.new_full([sum(sizes)], -1)])
        return folds


class DomainFolds(Folds):
    """No model has seen the domains that it is scored on."""


class ForwardFolds(DomainFolds):
    """Forward chaining: each fold is a run of periods, and its model learns from earlier ones.

    The first periods are never held out, and have the fold -1.
    """

    def _teaches(self, number: int) -> Tensor:
        return self.fold < number


def forward_folds(rows: Rows, count: int, seed: int) -> ForwardFolds | None:
    """Cut the periods into at most `count` + 1 runs of like size, whatever their groups.

    A period is held out only if those before it have enough of the classes. None if none is.
    """
    shares = rows.u.bincount().cpu().numpy() / len(rows)
    before = shares.cumsum() - shares
    counts = _class_counts(rows, rows.u.cpu().numpy())
    can_learn = [_can_learn(earlier, counts.sum(0), rows) for earlier in counts.cumsum(0) - counts]
    run = ((before + shares / 2) * (count + 1)).astype(int) * can_learn
    runs, fold = np.unique(run[rows.u.cpu().numpy()], return_inverse=True)
    if len(runs) < 2:
        return None
    return ForwardFolds(rows, len(runs) - 1, seed, torch.from_numpy(fold - 1))


def in_latest_period(u: Tensor) -> Tensor:
    """Mark the rows of the last period, and of as many before it as make `LATEST_ROWS` rows."""
    return u >= u.topk(min(LATEST_ROWS, len(u))).values[-1]


def domain_folds(rows: Rows, count: int, seed: int) -> DomainFolds | None:
    """Deal whole domains into at most `count` folds of like size.

    None if leaving out a fold would leave too little to learn from, as with one domain, or where
    one has nearly all the cases. A group that spans domains stays whole, in the fold of its first
    row. Periods are chained forward instead.
    """
    if rows.hints.time_ordered:
        return forward_folds(rows, count, seed)
    sizes = rows.u.bincount().cpu().numpy()
    totals = np.zeros(min(count, len(rows.u.unique())))
    of_domain = np.zeros(len(sizes), dtype=int)
    for domain in np.argsort(-sizes, kind="stable"):
        of_domain[domain] = totals.argmin()
        totals[of_domain[domain]] += sizes[domain]
    _, first, group = np.unique(rows.group.cpu().numpy(), return_index=True, return_inverse=True)
    fold = of_domain[rows.u.cpu().numpy()[first[group]]]
    if len(np.unique(fold)) < len(totals):
        return None
    counts = _class_counts(rows, fold)
    if not _can_learn(counts.sum(0) - counts.max(0), counts.sum(0), rows):
        return None
    return DomainFolds(rows, len(totals), seed, torch.from_numpy(fold))


def _class_counts(rows: Rows, part: NDArray[np.int64]) -> NDArray[np.int64]:
    """Count the rows as (parts, classes). Numbers have two: the commonest value, and all others."""
    y = rows.y.cpu()
    classes = y if rows.classes else (y != y.mode().values).long()
    counts = np.zeros((part.max() + 1, rows.classes or 2), dtype=np.int64)
    np.add.at(counts, (part, classes.numpy()), 1)
    return counts


def _can_learn(kept: NDArray[np.int64], total: NDArray[np.int64], rows: Rows) -> bool:
    """Whether a model that keeps so many rows of each class can learn all but a few rare ones.

    Otherwise its failure would be blamed on the columns, though the final model has every class.
    """
    outside_commonest = total.sum() - (total.max() if rows.classes else total[0])
    return bool(total[kept < LEAST_SHARE * total].sum() <= LEAST_SHARE * outside_commonest)


def resampled(part: Tensor, weight: Tensor, size: int) -> Tensor:
    """Repeat each row in proportion to its weight, to `size` rows (systematic resampling)."""
    ends = (weight.double().cumsum(0) * (size / weight.double().sum())).round().long()
    return part.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))


def weighted_pool(part: Tensor, weight: Tensor) -> Tensor:
    """Repeat those rows so that a uniform draw follows `weight`, which is that of all the rows.

    The copies are interleaved, so that the first ones are a fair sample too.
    """
    return resampled(part, weight[part], REPEATS * len(part)).view(-1, REPEATS).T.flatten()


def _assign(
    groups: NDArray[np.int64], strata: NDArray[np.int64], count: int, seed: int
) -> NDArray[np.int64]:
    """Deal the groups out in turn: by their rarest stratum, then by size, and else at random."""
    sizes, rank = np.bincount(groups), np.bincount(strata).argsort(kind="stable").argsort()
    rarest = np.full(len(sizes), len(rank))
    np.minimum.at(rarest, groups, rank[strata])
    order = np.lexsort((numpy_generator(seed, "folds").random(len(sizes)), -sizes, rarest))
    # Dealing back and forth evens out groups of falling size.
    turn = order.argsort() % (2 * count)
    return np.minimum(turn, 2 * count - 1 - turn)[groups]

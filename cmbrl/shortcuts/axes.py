"""Shift axes: the directions in z whose relation to y changes from one domain to another."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, numpy_generator, torch_generator

SHRINKAGES = (0.0, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9)
SPLITS = 5
NULL_DRAWS = 50
MAX_ROWS = 100_000
EMPTY = 0.02
COMMON_FACTOR = 1.5
"""Along a cause that they share, latents vary this many times as much as independent ones would."""


def is_graded(column: Tensor) -> bool:
    """Whether a column takes many values, and has few empty cells, which are 0."""
    return bool((column == 0).float().mean() < EMPTY) and len(column.unique()) > 2


def shift_axes(rows: Rows, seed: int) -> Tensor:
    """Find every direction that shifts more than chance explains, as (latents, axes)."""
    sample = rows.sample(MAX_ROWS, torch_generator(seed, "axes rows"))
    rng = numpy_generator(seed, "axes")
    shifts = _Shifts(sample)
    whiten = shifts.whitener(_choose_shrinkage(sample, seed))
    _, strengths, directions = np.linalg.svd(shifts.observed @ whiten, full_matrices=False)
    chance = max(np.linalg.norm(shifts.null(rng) @ whiten, 2) for _ in range(NULL_DRAWS))
    axes = whiten @ directions[strengths > chance].T
    return torch.as_tensor(axes, dtype=torch.float32, device=rows.x.device)


def nearest_axes(z: Tensor, position: Tensor) -> Tensor:
    """Find the straight axes that are most like some rows' positions, by ridge regression."""
    z, position = (values.cpu().double() for values in (z, position))
    z = z - z.mean(0)
    return torch.linalg.solve(z.T @ z + torch.eye(z.shape[1]), z.T @ position).float()


@dataclass(frozen=True)
class Projection:
    """Takes out of each row its position along some axes, and all that moves with that position."""

    axes: Tensor
    """(latents, axes)"""
    moves: Tensor
    """(axes, latents): how far each latent moves with a step along each axis."""

    @classmethod
    def of_shift(cls, rows: Rows, latents: list[int], seed: int) -> "Projection | None":
        """Take out of those latents the directions that shift, at most one for each outcome.

        More would make any differences vanish. Indicators and columns with many empty cells are
        left alone, since a model could read the direction back from them. The moves are those of
        the shift itself, so that none of it remains.

        None unless the latents also move together within each class and domain, as under a batch
        effect. Otherwise they are several shortcuts, whose sum may be steady by coincidence.
        """
        rows = rows.to(CPU)
        columns = [latent for latent in latents if is_graded(rows.x[:, latent])]
        if len(columns) < 2:
            return None
        axes = shift_axes(rows.with_columns(columns), seed)[:, : (rows.classes or 2) - 1]
        if not 0 < axes.shape[1] < len(columns):
            return None
        found = _Shifts(rows.with_columns(columns))
        shifts = torch.from_numpy(found.observed).float()
        whole = torch.zeros(2, rows.x.shape[1], axes.shape[1])
        whole[0, columns] = axes
        whole[1, columns] = (torch.linalg.pinv(shifts @ axes) @ shifts).T
        variances = found.covariance.diagonal().clip(min=1e-12)
        along = whole[1, columns, 0].numpy() / variances
        is_factor = along @ found.covariance @ along > COMMON_FACTOR * along**2 @ variances
        return cls(whole[0], whole[1].T) if is_factor else None

    def __add__(self, later: "Projection") -> "Projection":
        """Join two projections into one that does both in turn."""
        axes = later.axes - self.axes @ (self.moves @ later.axes)
        return Projection(torch.cat([self.axes, axes], 1), torch.cat([self.moves, later.moves]))

    @property
    def columns(self) -> list[int]:
        return self.axes.any(1).nonzero()[:, 0].tolist()

    def __call__(self, z: Tensor) -> Tensor:
        return z - z @ self.axes.to(z.device) @ self.moves.to(z.device)


class _Shifts:
    """How z moves with y in each domain, beyond what it does in all of them.

    `observed` has a row per (class, domain), or per domain for regression, scaled so that chance
    gives it about the covariance of a single row. `null` draws what chance alone would give.
    """

    null: Callable[[np.random.Generator], Array]

    def __init__(self, rows: Rows) -> None:
        z, y, u = rows.x.double().cpu().numpy(), rows.y.cpu().numpy(), rows.u.cpu().numpy()
        if rows.classes is None:
            residual = self._slopes(z, y.astype(float), u, len(rows.domains))
        else:
            residual = self._class_means(z, y, u, rows.classes, len(rows.domains))
        self.covariance = residual.T @ residual / len(residual)
        self._spectrum = np.linalg.eigh(self.covariance)

    def whitener(self, shrinkage: float) -> Array:
        values, vectors = self._spectrum
        typical = max(values.mean(), 1e-12)
        return vectors / np.sqrt((1 - shrinkage) * values.clip(0) + (shrinkage + 1e-6) * typical)

    def _class_means(self, z: Array, y: Array, u: Array, classes: int, domains: int) -> Array:
        cell = y * domains + u
        root = np.sqrt(np.bincount(cell, minlength=classes * domains))[:, None]
        # Subtracting the additive fit z ~ class + domain leaves the interaction alone.
        design = np.hstack(
            [np.repeat(np.eye(classes), domains, 0), np.tile(np.eye(domains), (classes, 1))]
        )
        fit = np.linalg.pinv(design * root)

        def interaction(values: Array, cells: Array) -> tuple[Array, Array]:
            scaled = _sum_by(cells, values, len(root)) / np.maximum(root, 1)
            additive = design @ (fit @ scaled)
            return scaled - additive * root, additive

        self.observed, additive = interaction(z, cell)
        adjusted = z - additive[cell]
        by_class = np.argsort(y, kind="stable")

        def shuffle_domains_within_classes(rng: np.random.Generator) -> Array:
            shuffled = np.empty_like(cell)
            shuffled[by_class] = cell[np.lexsort((rng.random(len(y)), y))]
            return interaction(adjusted, shuffled)[0]

        self.null = shuffle_domains_within_classes
        return adjusted - (self.observed / np.maximum(root, 1))[cell]

    def _slopes(self, z: Array, y: Array, u: Array, domains: int) -> Array:
        counts = np.maximum(np.bincount(u, minlength=domains), 1)[:, None]
        z = z - (_sum_by(u, z, domains) / counts)[u]
        column = y[:, None] - (_sum_by(u, y[:, None], domains) / counts)[u]
        root = np.sqrt(_sum_by(u, column**2, domains)) + 1e-12

        def without_common_slope(scaled: Array) -> Array:
            return scaled - root * (root.T @ scaled) / (root.T @ root)

        scaled_slopes = _sum_by(u, column * z, domains) / root
        residual = z - column * (scaled_slopes / root)[u]
        self.observed = without_common_slope(scaled_slopes)

        def flip_signs(rng: np.random.Generator) -> Array:
            signs = rng.choice([-1.0, 1.0], column.shape)
            return without_common_slope(_sum_by(u, signs * column * residual, domains) / root)

        self.null = flip_signs
        return residual


def _sum_by(index: Array, values: Array, size: int) -> Array:
    totals = torch.zeros(size, values.shape[1], dtype=torch.float64)
    return totals.index_add_(0, torch.from_numpy(index), torch.from_numpy(values)).numpy()


def _choose_shrinkage(rows: Rows, seed: int) -> float:
    """Choose the shrinkage whose leading axis, fitted on half the rows, shifts most in the rest.

    Where the shift is faint, one split's choice is mostly chance, so several are averaged.
    """
    generator, totals = torch_generator(seed, "axes halves"), np.zeros(len(SHRINKAGES))
    for _ in range(SPLITS):
        order = torch.randperm(len(rows), generator=generator).to(rows.x.device)
        halves = [_Shifts(rows.take(half)) for half in order.chunk(2)]
        for fitted, scored in (halves, halves[::-1]):
            totals += [_held_out_shift(fitted, scored, shrinkage) for shrinkage in SHRINKAGES]
    return SHRINKAGES[totals.argmax()]


def _held_out_shift(fitted: _Shifts, scored: _Shifts, shrinkage: float) -> float:
    whiten = fitted.whitener(shrinkage)
    cells, _, directions = np.linalg.svd(fitted.observed @ whiten, full_matrices=False)
    axis = whiten @ directions[0]
    spread = np.sqrt(max(axis @ scored.covariance @ axis, 1e-12))
    return float(cells[:, 0] @ scored.observed @ axis / spread)

"""The remedies that the search tries, and the directions in z that they act along.

A *shift axis* is a direction whose association with the label differs between domains.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import Schedule, crossfit, rows_at
from cmbrl.shortcuts.remedy import Balancing, Projection, Remedy
from cmbrl.utils.folds import Splits
from cmbrl.utils.groups import sums_by
from cmbrl.utils.linear import residuals, ridge
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

SHRINKAGES = (0.0, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9)
"""Of the covariance towards the identity. Cross-validation chooses one."""
COMMON_FACTOR = 1.5
"""Along a cause that they share, latents vary this many times as much as independent ones would."""


def remedies_for(rows: Rows, latents: list[int], seed: int) -> Iterator[Remedy]:
    """Project out the direction that some latents share, or leave them out.

    A VAE's other latents hold a trace of whatever one holds, so there the rows are reweighted too.
    """
    if projection := _shift_projection(rows.to(CPU), latents, seed):
        yield Remedy(sorted(set(latents) - set(projection.columns)), (projection,))
    if rows.hints.removable or rows.classes is None:
        yield Remedy(latents)
    own = sorted(set(latents) - set(rows.hints.scores))
    if own and not rows.hints.removable:
        yield Remedy(own, (_balancing_by(lambda z: z[:, own], rows),))


def remedy_across(rows: Rows, latents: list[int], seed: int) -> tuple[Remedy, Tensor] | None:
    """Reweight by a position among all those latents, and give the rows' positions too."""
    own = rows.with_columns(latents)
    locate = _straight if rows.hints.many_weak_features else _curved  # Curves need many rows.
    position = locate(own, seed)
    if position is None:
        return None
    placed = position(own.x)
    axes = torch.zeros(rows.x.shape[1], placed.shape[1])
    axes[latents] = nearest_axes(own.x, placed)
    return Remedy([], (_balancing_by(lambda z: position(z[:, latents]), rows),), (axes,)), placed


def nearest_axes(z: Tensor, position: Tensor) -> Tensor:
    """Find the straight axes that are most like some rows' positions."""
    return ridge((z - z.mean(0)).cpu(), position.cpu(), penalty=1)


def is_continuous(column: Tensor) -> bool:
    """Whether a column is no indicator, and has few empty cells, which are 0.

    Only such columns are projected, since a model could read the direction back from the others.
    """
    return bool((column == 0).float().mean() < 0.02) and len(column.unique()) > 2


def shift_axes(rows: Rows, seed: int) -> Tensor:
    """Find the directions that shift more than in any of 50 null draws, as (latents, axes)."""
    generator = torch_generator(seed, "axes")
    shifts = _Shifts(rows)
    whiten = shifts.whitener(_choose_shrinkage(rows, generator))
    _, strengths, directions = torch.linalg.svd(shifts.observed @ whiten, full_matrices=False)
    chance = max(torch.linalg.matrix_norm(shifts.null(generator) @ whiten, 2) for _ in range(50))
    return (whiten @ directions[strengths > chance].T).to(rows.x)


class _Shifts:
    """The interaction of the label and the domain in z, as in a two-way analysis of variance.

    For classes, `observed` has a row for each pair of a class and a domain: its mean, less the
    additive fit. For a number it has one for each domain: the slope on y, less the common slope.
    The rows are scaled so that by chance each has about the `covariance` of one residual.
    """

    def __init__(self, rows: Rows) -> None:
        rows = rows.to(CPU)
        domains = len(rows.domains)
        z = rows.x.double()
        if rows.classes is None:
            both = torch.cat([rows.y[:, None], z], 1)
            both -= sums_by(rows.u, both)[rows.u] / rows.u.bincount()[rows.u, None]
            self._regressor, z = both[:, :1], both[:, 1:]
            self._stratum = rows.u
            main_effects = torch.ones(domains, 1)
        else:
            self._regressor = torch.ones_like(z[:, :1])
            self._stratum = rows.y * domains + rows.u
            pairs = torch.arange(rows.classes * domains)
            main_effects = torch.cat([one_hot(pairs // domains), one_hot(pairs % domains)], 1)
        self._scale = sums_by(self._stratum, self._regressor**2, len(main_effects)).sqrt() + 1e-12
        self._main_effects = main_effects * self._scale

        estimates = self._estimates(z)
        self.observed = residuals(estimates, self._main_effects)
        self._null_residual = z - self._fitted(estimates - self.observed)
        residual = z - self._fitted(estimates)
        self.covariance = residual.T @ residual / len(residual)
        self._spectrum = torch.linalg.eigh(self.covariance)

    def null(self, generator: torch.Generator) -> Tensor:
        """Draw what `observed` would be without an interaction, by the wild bootstrap."""
        signs = 2 * torch.randint(2, self._regressor.shape, generator=generator) - 1
        return residuals(self._estimates(signs * self._null_residual), self._main_effects)

    def whitener(self, shrinkage: float) -> Tensor:
        values, vectors = self._spectrum
        typical = values.mean().clamp(min=1e-12)
        return vectors / ((1 - shrinkage) * values.clamp(0) + (shrinkage + 1e-6) * typical).sqrt()

    def _estimates(self, z: Tensor) -> Tensor:
        return sums_by(self._stratum, self._regressor * z, len(self._scale)) / self._scale

    def _fitted(self, estimates: Tensor) -> Tensor:
        return self._regressor * (estimates / self._scale)[self._stratum]


def _choose_shrinkage(rows: Rows, generator: torch.Generator) -> float:
    """Choose the shrinkage whose leading axis, fitted on half the rows, shifts most in the rest.

    Where the shift is faint, one split's choice is mostly chance, so five are averaged.
    """

    def held_out_shift(shrinkage: float, fitted: _Shifts, scored: _Shifts) -> float:
        whiten = fitted.whitener(shrinkage)
        pattern, _, directions = torch.linalg.svd(fitted.observed @ whiten, full_matrices=False)
        axis = whiten @ directions[0]
        spread = (axis @ scored.covariance @ axis).clamp(min=1e-12).sqrt()
        return float(pattern[:, 0] @ scored.observed @ axis / spread)

    pairs = []
    for _ in range(5):
        order = torch.randperm(len(rows), generator=generator).to(rows.x.device)
        first, second = (_Shifts(rows.take(half)) for half in order.chunk(2))
        pairs += [(first, second), (second, first)]
    return max(SHRINKAGES, key=lambda own: sum(held_out_shift(own, *pair) for pair in pairs))


def _shift_projection(rows: Rows, latents: list[int], seed: int) -> Projection | None:
    """Project the shift axes out of those latents, if they share a cause such as a batch effect.

    They do if they also move together within each class and domain. Otherwise they are several
    shortcuts, whose sum may be steady by coincidence. There is at most one axis for each outcome,
    since more would make any differences vanish.
    """
    columns = [latent for latent in latents if is_continuous(rows.x[:, latent])]
    if len(columns) < 2:
        return None
    own = rows.with_columns(columns)
    axes = shift_axes(own, seed)[:, : (rows.classes or 2) - 1].double()
    if not 0 < axes.shape[1] < len(columns):
        return None
    shifts = _Shifts(own)
    moves = ridge(shifts.observed @ axes, shifts.observed)  # So that none of the shift remains.
    variances = shifts.covariance.diagonal().clamp(min=1e-12)
    along = moves[0] / variances
    if along @ shifts.covariance @ along <= COMMON_FACTOR * along**2 @ variances:
        return None
    return Projection.among(rows.x.shape[1], columns, axes, moves)


def _balancing_by(position: Callable[[Tensor], Tensor], rows: Rows) -> Balancing:
    """Balance a position's standard scores, and a soft step in case it has two states."""
    placed = position(rows.x).cpu()
    mean, spread = placed.mean(0), placed.std(0).clamp(min=1e-6)

    def features(some: Rows) -> Tensor:
        scores = (position(some.x) - mean) / spread
        return torch.cat([scores, (3 * scores).tanh()], 1)

    return Balancing.fit(features, rows)


def _straight(rows: Rows, seed: int) -> Callable[[Tensor], Tensor] | None:
    axes = shift_axes(rows, seed)
    return (lambda z: z @ axes.to(z.device)) if axes.shape[1] else None


class _SwitchModel(nn.Module):
    """output = g(z) + a(u) s(z), where the switch s lies between -1 and 1."""

    def __init__(self, rows: Rows, generator: torch.Generator) -> None:
        super().__init__()
        sizes, outputs = [rows.x.shape[1], 64, 64], rows.classes or 1
        self.switch = MLP([*sizes, 1], generator)
        self.steady = MLP([*sizes, outputs], generator, zero_output=True)
        self.strengths = nn.Parameter(torch.zeros(len(rows.domains), outputs))

    def shortcut(self, s: Tensor, u: Tensor) -> Tensor:
        return 4 * self.strengths[u] * s  # The factor lets the strengths learn faster.


def _curved(rows: Rows, seed: int) -> Callable[[Tensor], Tensor] | None:
    """Learn a shortcut of two states that no latent holds, such as an image's being upside down.

    The switch starts as the first shift axis among a Gaussian kernel's features. That axis is
    rough, since only the domains' differences show it. Training on the label then sharpens it.
    """
    from sklearn.kernel_approximation import Nystroem  # It is slow to import.

    centres = rows.sample(256, torch_generator(seed, "centres")).x.double().cpu().numpy()
    typical_square = max(2 * float(rows.x.var(0).sum()), 1e-12)  # Of the distance between rows.
    kernel = Nystroem(gamma=5 / typical_square, n_components=len(centres), random_state=0)
    features = torch.from_numpy(kernel.fit(centres).transform(rows.x.double().cpu().numpy()))
    features = (features - features.mean(0)).to(rows.x)
    axes = shift_axes(rows.with_x(features), seed)
    if not axes.shape[1]:
        return None
    start, jitter = (features @ axes[:, :1]).sign(), rows.jitter(rows.hints.jitter)

    def inputs(batch: Tensor, generator: torch.Generator) -> Tensor:
        return jitter(rows_at(rows.x, batch[0]), generator)

    def imitation(model: _SwitchModel, batch: Tensor, generator: torch.Generator) -> Tensor:
        s = model.switch(inputs(batch, generator)).tanh()
        output = model.shortcut(s.detach(), rows.u[batch[0]])
        return (s - start[batch[0]]).square()[:, 0] + prediction_loss(output, rows.y[batch[0]])

    def likelihood(model: _SwitchModel, batch: Tensor, generator: torch.Generator) -> Tensor:
        z = inputs(batch, generator)
        output = model.steady(z) + model.shortcut(model.switch(z).tanh(), rows.u[batch[0]])
        return prediction_loss(output, rows.y[batch[0]])

    model = _SwitchModel(rows, torch_generator(seed, "switch"))
    for loss, steps in ((imitation, 150), (likelihood, 1_200)):
        schedule = Schedule("shortcut", steps, 256, 0.01)
        model, _ = crossfit(model.requires_grad_(), loss, Splits.whole(rows), schedule, seed)
    return lambda z: model.switch.to(z.device)(z).sign()

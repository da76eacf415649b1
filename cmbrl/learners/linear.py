"""The linear learner: logistic or ridge regression, with its penalty chosen by held-out loss."""

from dataclasses import dataclass, replace
from typing import Self

import scipy
import torch
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.learners.base import Fit, Learner, Networks, base_rate
from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import Curve, best_step
from cmbrl.utils.folds import Splits
from cmbrl.utils.outputs import observed
from cmbrl.utils.progress import progress
from cmbrl.utils.rows import Rows

PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6)
PATIENCE = 2
MAX_ITERATIONS = 200
PRECONDITIONER_ROWS, PRECONDITIONER_COLUMNS = 5_000, 1_024


@dataclass
class LinearLearner(Learner):
    """Fits each of `PENALTIES` in turn, until the held-out loss stops falling."""

    penalty: float | None = None
    """The weight of half the squared coefficients beside the mean loss. None chooses it."""
    name = "linear"
    tolerance = 1e-7
    """The solver stops once a step lowers the loss by less."""

    def __post_init__(self) -> None:
        is_valid = isinstance(self.penalty, int | float) and self.penalty >= 0
        if self.penalty is not None and not is_valid:
            raise InputError(f"The option penalty must be a number from 0, not {self.penalty!r}.")

    def fit(self, rows: Rows, splits: Splits, seed: int) -> Fit:
        """Fit all the models in one problem. Each penalty starts from the last solution."""
        problem = _JointLoss(rows, splits.count)
        training, held_out = (problem.shares(part) for part in (splits.training, splits.held_out))
        curve: Curve = []
        path = PENALTIES if self.penalty is None else [self.penalty]
        for step, penalty in enumerate(progress(path, "Linear model", "penalty"), start=1):
            problem.minimise(training, penalty, self.tolerance)
            if splits.held_out:
                curve.append({"step": step, "held_out_loss": problem.loss(held_out)[0]})
            if not curve or best_step(curve) == step:
                best = MLP.of_layers([(problem.slopes.mT, problem.intercepts.mT)])
            elif step >= best_step(curve) + PATIENCE:
                break
        return Fit(Networks(best), curve)

    def fixed_at(self, fit: Fit, growth: float = 1.0) -> Self:
        if self.penalty is not None or not fit.curve:
            return self
        return replace(self, penalty=PENALTIES[best_step(fit.curve) - 1] / growth)


class _JointLoss:
    """The penalised loss of all the folds' models together, which one run of L-BFGS minimises.

    Tensors are laid out (models, outputs, rows or columns), which is quickest for few outputs.
    """

    def __init__(self, rows: Rows, models: int) -> None:
        self.rows = rows
        self.target = observed(rows.y, rows.classes or 1).T.contiguous()
        start = base_rate(rows)
        self.slopes = rows.x.new_zeros(models, len(start), rows.x.shape[1])
        self.intercepts = start.repeat(models, 1)[..., None]
        self.curvature = 2.0 if rows.classes is None else 0.2 / max(rows.classes - 1, 1) ** 0.5
        """The second derivative of a typical row's loss."""
        self.variances = rows.x.new_ones(rows.x.shape[1])
        self.axes = None
        if rows.x.shape[1] <= PRECONDITIONER_COLUMNS:
            sample = rows.x[:: len(rows) // PRECONDITIONER_ROWS + 1].double()
            variances, axes = torch.linalg.eigh(sample.T @ sample / len(sample))
            self.variances = variances.float().clamp(min=1e-4)
            self.axes = axes.float()

    def shares(self, parts: list[Tensor]) -> Tensor:
        """Give each model's rows their weights, which add up to 1 over all the models."""
        mask = self.rows.x.new_zeros(len(parts), len(self.rows))
        for model, part in enumerate(parts):
            weight = self.rows.weight
            mask[model, part] = 1 if weight is None else weight[part] / weight[part].mean()
        return mask / mask.sum()

    def loss(self, shares: Tensor) -> tuple[float, Tensor]:
        """Compute the mean loss, and its gradient in the outputs."""
        output = self.slopes @ self.rows.x.T + self.intercepts
        if self.rows.classes is None:
            error = output - self.target
            losses = error[:, 0].square()
            gradient = 2 * error
        else:
            log_p = output.log_softmax(1)
            losses = -(log_p * self.target).sum(1)
            gradient = log_p.exp() - self.target
        return float((losses * shares).sum(dtype=torch.float64)), gradient * shares[:, None]

    def minimise(self, shares: Tensor, penalty: float, tolerance: float) -> None:
        """Run L-BFGS along the principal axes, scaled so that the loss curves alike along each."""
        start = torch.cat([self.slopes, self.intercepts], 2)
        models = len(self.slopes)
        curvatures = torch.cat([self.variances, self.variances.new_ones(1)]) * self.curvature
        curvatures[:-1] += penalty
        scale = (models / curvatures).sqrt()

        def move(theta: Array) -> None:
            step = start.new_tensor(theta).view_as(start) * scale
            turned = step[..., :-1] if self.axes is None else step[..., :-1] @ self.axes.T
            self.slopes = start[..., :-1] + turned
            self.intercepts = (start + step)[..., -1:]

        def objective(theta: Array) -> tuple[float, Array]:
            move(theta)
            loss, by_output = self.loss(shares)
            by_slope = by_output @ self.rows.x + penalty / models * self.slopes
            by_slope = by_slope if self.axes is None else by_slope @ self.axes
            gradient = torch.cat([by_slope, by_output.sum(2, keepdim=True)], 2) * scale
            loss += penalty / (2 * models) * float(self.slopes.square().sum())
            return loss, gradient.flatten().double().cpu().numpy()

        options = {"maxiter": MAX_ITERATIONS, "ftol": tolerance, "gtol": 0, "maxls": 5}
        zero = torch.zeros(start.numel()).numpy()
        found = scipy.optimize.minimize(
            objective, zero, jac=True, method="L-BFGS-B", options=options
        )
        move(found.x)

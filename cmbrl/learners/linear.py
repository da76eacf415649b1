"""The linear learner: logistic or ridge regression, with its penalty chosen by held-out loss."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.learners.network import as_fit
from cmbrl.learners.protocol import Fit, base_rate
from cmbrl.learners.weighted import WeightedLearner
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.utils.folds import Folds
from cmbrl.utils.progress import progress
from cmbrl.utils.rows import Rows

PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6)
PATIENCE = 2
ITERATIONS = 200


@dataclass
class LinearLearner(WeightedLearner):
    name: ClassVar[str] = "linear"  # type: ignore[misc]
    precise: ClassVar[bool] = True
    """Whether to solve in float64 to a fine tolerance, which takes about three times as long."""
    penalty: float | None = None
    """The weight of half the squared coefficients beside the mean loss. None chooses it."""

    def __post_init__(self) -> None:
        if not (
            self.penalty is None or (isinstance(self.penalty, int | float) and self.penalty >= 0)
        ):
            raise InputError(f"The option penalty must be a number from 0, not {self.penalty!r}.")

    @torch.enable_grad()
    def fit_folds(
        self, rows: Rows, folds: Folds, seed: int, logits: Tensor | None, weights: Tensor | None
    ) -> Fit:
        """Fit all the folds' models in one problem. Each penalty starts from the last solution."""
        x, y = rows.x.double() if self.precise else rows.x, rows.y.expand(folds.count, -1)
        held_out = x.new_zeros(folds.count, len(x))
        for member, part in enumerate(folds.held_out):
            held_out[member, part] = 1
        start = base_rate(rows).to(x.dtype) * (logits is None)
        slopes = x.new_zeros(x.shape[1], folds.count, len(start)).requires_grad_()
        intercepts = start.repeat(folds.count, 1, 1).requires_grad_()

        def mean_loss(mask: Tensor) -> Tensor:
            output = (x @ slopes.flatten(1)).view(len(x), folds.count, -1).transpose(
                0, 1
            ) + intercepts
            mask = mask if weights is None else mask * weights
            losses = prediction_loss(output if logits is None else output + logits, y)
            return (losses * mask).sum() / mask.sum()

        def minimise(penalty: float) -> None:
            optimizer = torch.optim.LBFGS(
                [slopes, intercepts],
                max_iter=ITERATIONS,
                history_size=20 if self.precise else 8,
                tolerance_grad=1e-5,
                tolerance_change=1e-8 if self.precise else 1e-6,
                line_search_fn="strong_wolfe",
            )

            def objective() -> Tensor:
                optimizer.zero_grad()
                loss = mean_loss(1 - held_out) + penalty / 2 * slopes.square().sum() / folds.count
                loss.backward()
                return loss

            optimizer.step(objective)

        curve, best, best_step, state = [], torch.inf, 0, {}
        path = PENALTIES if self.penalty is None else [self.penalty]
        for step, penalty in enumerate(progress(path, "Linear model", "penalty"), start=1):
            minimise(penalty)
            curve.append({"step": step, "held_out_loss": (loss := mean_loss(held_out).item())})
            if loss < best:
                best, best_step = loss, step
                state = {"weights.0": slopes.transpose(0, 1), "biases.0": intercepts}
                state = {key: value.detach().float().contiguous() for key, value in state.items()}
            elif step >= best_step + PATIENCE:
                break
        return as_fit(MLP.from_state(state), curve, rows, folds)

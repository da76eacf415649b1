"""A base for learners that know only ordinary losses, which gives them an offset for numbers.

Beside a first expert N(m, v), a second one has the natural parameters eta(z) and tau. Together they
predict (eta + m / v) / P with the precision P = tau + 1 / v. For a given tau, the best eta is thus
a least-squares fit to tau y + (y - m) / v with the weights 1 / P, which any regressor can make.
Used alone, for a standardised y, the second expert predicts eta / (1 + tau).
"""

from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from cmbrl.learners.network import fit_constant
from cmbrl.learners.protocol import Fit, Learner
from cmbrl.nn.likelihoods import Gaussian
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows

PRECISIONS = torch.logspace(-2, 3, 60).tolist()


class WeightedLearner(Learner):
    @abstractmethod
    def fit_folds(
        self, rows: Rows, folds: Folds, seed: int, logits: Tensor | None, weights: Tensor | None
    ) -> Fit:
        """Fit with `logits` added to a classifier's own, or with weighted squared errors."""

    def fit(self, rows: Rows, folds: Folds, seed: int, offset: Tensor | None = None) -> Fit:
        if not rows.x.shape[1]:
            return fit_constant(rows)
        if offset is None or rows.classes is not None:
            return self.fit_folds(rows, folds, seed, offset, None)
        mean, variance = Gaussian().moments(offset)
        surprise = (rows.y - mean) / variance

        def fit_to(target: Tensor, weights: Tensor | None = None) -> Fit:
            return self.fit_folds(replace(rows, y=target), folds, seed, None, weights)

        # The target is linear in tau, so two fits show how every tau would do.
        of_y, of_surprise = (fit_to(part).out_of_fold[:, 0] for part in (rows.y, surprise))

        def loss(tau: float) -> float:
            precision, error = tau + 1 / variance, tau * (rows.y - of_y) + surprise - of_surprise
            return float((error.square() / precision - precision.log()).mean())

        tau = min(PRECISIONS, key=loss)
        weights = 1 / (tau + 1 / variance)
        return fit_to((tau * rows.y + surprise) / (1 + tau), weights / weights.mean())

"""How unlike training some images or texts are, by their distance in a Gaussian model of it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cmbrl.audit.faults import LARGE_SHARE, Fault
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.profile import MIN_DOMAIN_ROWS, QUANTILES, DomainSample, Share, outside
from cmbrl.utils.privacy import MIN_PEOPLE, count_people, pooled_quantiles
from cmbrl.utils.rows import Rows

UNLIKE = "unlike training"
COMPONENTS = 24
TAIL = 0.005
"""A row is unusual if it lies nearer or further than all but this share at each end."""
MIN_SHIFT = 0.5
"""The least squared distance of the rows' mean that is extreme."""
FOLDS, EXAMPLES = 4, 8


@dataclass(frozen=True)
class Novelty:
    """A probabilistic PCA of some inputs, with the distances that left-out domains had in it."""

    name: str
    columns: list[int] | None
    """Of the scaled values. None stands for all."""
    centre: Array
    components: Array
    """(columns, components), of length 1."""
    variances: Array
    """Along each component, and last the sum of what they leave."""
    quantiles: Array
    """Of the distances of rows whose domain was left out: 0.5%, 5, 25, 50, 75, 95 and 99.5."""
    worst_share: float = 0.0
    worst_shift: float = 0.0
    """The most that a training domain showed when it was left out."""

    @classmethod
    def fit(cls, name: str, columns: list[int] | None, rows: Rows) -> Self | None:
        """Measure each training domain against the others. One domain is split at random.

        None if too few people stand behind the rows.
        """
        x, u, person = rows.x.numpy(), rows.u.numpy(), rows.group.numpy()
        people = count_people(person)
        if people < MIN_PEOPLE:
            return None
        x = x if columns is None else x[:, columns]
        domains = [np.flatnonzero(u == domain) for domain in np.unique(u)]
        fold = np.unique(u, return_inverse=True)[1] % FOLDS if np.ptp(u) else np.arange(len(x)) % 2
        distances, shifts = np.empty(len(x)), [0.0]
        for number in np.unique(fold):
            held = fold == number
            others = cls._of(name, x[~held], people)
            distances[held] = others.distances(x[held])
            shifts += [others.shift(x[held & (u == domain)]) for domain in np.unique(u[held])]
        whole = cls._of(name, x, people)
        quantiles = pooled_quantiles(distances, person, [TAIL, *QUANTILES[1:-1], 1 - TAIL])
        # The whole model has seen every domain, so an ordinary row lies nearer than those did.
        quantiles[0] = min(quantiles[0], *pooled_quantiles(whole.distances(x), person, [TAIL]))
        sample = DomainSample(person, [own for own in domains if len(own) >= MIN_DOMAIN_ROWS])
        worst = sample.share(outside(distances, quantiles[0], quantiles[-1])).worst
        return replace(
            whole, columns=columns, quantiles=quantiles, worst_share=worst, worst_shift=max(shifts)
        )

    @classmethod
    def _of(cls, name: str, x: Array, people: int) -> Self:
        from sklearn.utils.extmath import randomized_svd

        centred = x - x.mean(0)
        count = max(min(COMPONENTS, x.shape[1] - 1, min(len(x), people) // MIN_PEOPLE), 1)
        _, singular, components = randomized_svd(centred, count, n_iter=2, random_state=0)
        total = np.square(centred).sum() + 1e-6
        variances = np.append(singular**2, max(total - singular @ singular, 0)) + 1e-3 * total
        return cls(name, None, x.mean(0), components.T, variances / len(x), np.empty(0))

    def distances(self, x: Array) -> Array:
        """Compute each row's distance from training, which is about 1 for a training row."""
        centred = (x if self.columns is None else x[:, self.columns]) - self.centre
        along = np.square(centred @ self.components)
        left = (np.square(centred).sum(1) - along.sum(1)).clip(0)
        return np.sqrt(((along / self.variances[:-1]).mean(1) + left / self.variances[-1]) / 2)

    def shift(self, x: Array, design_effect: float = 1.0) -> float:
        """Compute the squared distance of the rows' mean, less what chance could add."""
        chance = 4 * np.square(self.distances(x)).mean() * design_effect / len(x)
        return float(self.distances(x.mean(0, keepdims=True))[0] ** 2 - chance)

    def compare(self, x: Array, design_effect: float) -> Fault:
        """Describe new rows. They are extreme if many are unusual, or their mean has moved."""
        distances = self.distances(x)
        low, usual, high = self.quantiles[[0, 3, -1]]
        unusual = outside(distances, low, high)
        in_training = Share(2 * TAIL, self.worst_share).at_least(2 * TAIL)
        many = in_training.is_exceeded(unusual, LARGE_SHARE, design_effect)
        extreme = many or self.shift(x, design_effect) > 3 * self.worst_shift + MIN_SHIFT
        evidence = (
            f"The typical row lies {np.median(distances) / max(usual, 1e-6):.1f} times as far from "
            f"training as one of a left-out training domain did. {unusual.mean():.0%} of the rows "
            f"are unusual, against at most {self.worst_share:.0%} in such a domain."
        )
        oddness = np.maximum(distances / max(high, 1e-6), low / distances.clip(1e-6))
        examples = np.argsort(-oddness, kind="stable")[:EXAMPLES].tolist()
        return Fault(UNLIKE, float(unusual.mean()), extreme, evidence, examples=examples)

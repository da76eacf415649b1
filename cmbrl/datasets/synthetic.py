"""Simulated tables: the causal model of the paper's Figure 1, and one with a planted shortcut."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.utils.runtime import numpy_generator

LATENTS = ("p1", "p2", "s", "c", "o1", "o2")
"""The label's two parents, its child's other parent, its child, and two spurious latents."""
BLANKET = (0, 1, 2, 3)
DOMAINS = 20
CLASSES = 4
COLUMNS = 12
SHORTCUT = "shortcut"
VARIANTS = ("strong", "weak", "additive")


def structural_model(rows: int, seed: int, variant: str = "strong") -> Dataset:
    """Simulate Figure 1 as the paper's text describes it. `truth` holds the true latents.

    A latent is m + w * parent + noise / sqrt(d). d and m are drawn for each domain, or for the
    child for each class. w is 5 / d if `strong`, 1 / d if `weak`, and 1 if `additive`.
    """
    from scipy.stats import ortho_group  # Takes a second to import.

    rng = numpy_generator(seed, "scm")
    domain = np.arange(rows) % DOMAINS

    def latent(parent: Array | float = 0, by: Array = domain) -> Array:
        d = np.exp(rng.uniform(0, np.log(6), DOMAINS))[by]
        m = rng.uniform(-0.3, 0.3, DOMAINS)[by]
        weight = {"strong": 5 / d, "weak": 1 / d, "additive": np.ones(rows)}[variant]
        return m + weight * parent + rng.normal(size=rows) / np.sqrt(d)

    p1, s = latent(), latent()
    p2, o1, o2 = latent(p1), latent(-p1), latent(s)
    y = (np.stack([p1, p2, -p1, -p2], 1) + rng.gumbel(size=(rows, CLASSES))).argmax(1)
    z = np.stack([p1, p2, s, latent(s, by=y), o1, o2], 1)
    seen = domain < DOMAINS - 1

    def standardised(values: Array) -> Array:
        return (values - values[seen].mean(0)) / values[seen].std(0)

    h = standardised(z)
    for _ in range(2):
        h = h @ ortho_group.rvs(len(LATENTS), random_state=rng)
        h = standardised(0.5 * h + 0.25 * np.logaddexp(0, 2 * h))
    x = h @ ortho_group.rvs(COLUMNS, random_state=rng)[: len(LATENTS)]
    x += 0.02 * rng.normal(size=x.shape)
    names = np.array([f"domain-{number:02}" for number in range(DOMAINS)])
    return Dataset(x, y, names[domain], test_domain=str(names[-1]), truth=z, true_blanket=BLANKET)


@dataclass(frozen=True)
class Planted:
    x: pd.DataFrame
    y: Array
    domain: Array
    seen: Array
    """Marks the rows of the training domains."""


def planted_table(
    seed: int,
    *,
    task: str = "classification",
    rows: int = 2_000,
    unseen: str = "reversed",
    columns: int = 10,
) -> Planted:
    """Simulate three training domains and an unseen one, each of that many rows.

    The first five columns cause the label. The shortcut is the label times a strength that differs
    by domain, plus noise. In the unseen domain it is `reversed` or `absent`. With `noise` it is
    noise in every domain.
    """
    rng = np.random.default_rng(seed)
    domain = np.repeat(np.arange(4), rows)
    x = rng.normal(size=(len(domain), columns)) + 0.3 * rng.normal(size=(4, columns))[domain]
    signal = x[:, :5] @ (rng.uniform(0.5, 1, 5) * rng.choice([-1, 1], 5))
    y = (signal - signal.mean()) / signal.std() + 0.55 * rng.normal(size=len(domain))
    signs = {"reversed": [1, 1, 1, -1], "absent": [1, 1, 1, 0], "noise": [0, 0, 0, 0]}[unseen]
    strength = (np.array([2.0, 1.4, 0.8, 1.5]) * signs)[domain]
    label = y / y.std() if task == "regression" else np.sign(y)
    table = pd.DataFrame(x, columns=[f"x{i}" for i in range(columns)])
    table[SHORTCUT] = strength * label + rng.normal(size=len(y))
    return Planted(table, y if task == "regression" else (y > 0).astype(int), domain, domain < 3)

"""The causal model of the paper's Figure 1, rebuilt from its text, with the true latents.

p1 and p2 are the label's parents, c its child, s the child's other parent, and o1 and o2 spurious.
"""

import numpy as np

from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.utils.runtime import numpy_generator

LATENTS = ("p1", "p2", "s", "c", "o1", "o2")
BLANKET = ("p1", "p2", "s", "c")
BLANKET_COLUMNS = tuple(LATENTS.index(name) for name in BLANKET)
"""Of `Dataset.truth`."""
DOMAINS, CLASSES, COLUMNS = 20, 4, 12
VARIANTS = ("strong", "weak", "additive")


def structural_model(rows: int, seed: int, variant: str = "strong") -> Dataset:
    """A latent is m + w * parent + noise / sqrt(d), with d and m drawn for each domain, or for
    each class in the child's case. w is 5 / d, 1 / d if `weak`, and 1 if `additive`."""
    from scipy.stats import ortho_group  # Takes a second to import.

    rng = numpy_generator(seed, "scm")
    domain = np.arange(rows) % DOMAINS

    def latent(parent: Array | float = 0, by: Array = domain) -> Array:
        d, m = np.exp(rng.uniform(0, np.log(6), DOMAINS))[by], rng.uniform(-0.3, 0.3, DOMAINS)[by]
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
    return Dataset(
        x, y, names[domain], test_domain=str(names[-1]), truth=z, true_blanket=BLANKET_COLUMNS
    )

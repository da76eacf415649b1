"""The searches that Algorithm 1 is compared with: IAMB, and the PC algorithm of iCaRL."""

import math

import numpy as np

from cmbrl.blanket.evidence import IndependenceTest, Rule
from cmbrl.blanket.search import Search, backward_pass
from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator

MAX_LATENTS = 64
MAX_CLASSES = 16
MAX_TESTS = 300_000
"""PC's conditioning sets grow until one size could take more tests than this."""


def iamb(test: IndependenceTest, rule: Rule, latents: int) -> Search:
    """Run IAMB (Tsamardinos et al., 2003): add the most dependent latent until none is.

    Then one backward pass drops those that have become redundant. Each addition tests every latent
    outside the blanket, so k members take about (k + 1) N tests.
    """
    search = Search(rule.level, rounds=1)
    added: list[int] = []
    while len(added) < latents:
        found = {i: test(i, search.selected) for i in range(latents) if i not in search.selected}
        best = min(found, key=lambda i: (found[i].p_value or 0, -found[i].estimate))
        joins = rule.keeps(found[best], len(added) + 1)
        for i, evidence in found.items():
            search.record("forward", i, search.selected, evidence, joins and i == best)
        if not joins:
            break
        added.append(best)
        search.selected |= {best}
    backward_pass(search, test, rule, added)
    return search


def label_parents(rows: Rows, level: float, seed: int) -> list[int]:
    """Find the label's parents by the PC algorithm, as iCaRL does (Lu et al., 2022).

    A neighbour whose edge PC cannot direct may be a parent, and is kept. Each class is a node.
    Of many latents, PC gets those that correlate most with the label.
    """
    try:
        from causallearn.search.ConstraintBased.PC import pc
    except ModuleNotFoundError:
        raise InputError('The method icarl needs causal-learn: pip install ".[icarl]".') from None

    labels = _label_columns(rows)
    data = np.hstack([labels, rows.x.double().cpu().numpy()])
    # Fisher's test fails on constant and duplicate columns, unless they get a little noise.
    data += 1e-4 * numpy_generator(seed, "pc").normal(size=data.shape)
    data = (data - data.mean(0)) / data.std(0)
    labels, latents = np.hsplit(data, [labels.shape[1]])
    candidates = np.argsort(-np.square(labels.T @ latents).sum(0))[:MAX_LATENTS]
    nodes = labels.shape[1] + len(candidates)
    depth = 1
    while depth < nodes - 2 and nodes**2 * math.comb(nodes - 2, depth + 1) <= MAX_TESTS:
        depth += 1
    if len(rows) < depth + 6:
        return sorted(candidates.tolist())
    table = np.hstack([labels, latents[:, candidates]])
    ends = pc(table, level, "fisherz", show_progress=False, max_k=depth).G.graph
    # ends[a, b] is -1 for a tail at a, and 1 for an arrowhead there.
    tails = ends[labels.shape[1] :, : labels.shape[1]] == -1
    return sorted(candidates[tails.any(1)].tolist())


def _label_columns(rows: Rows) -> Array:
    y = rows.y.cpu().numpy()
    if rows.classes is None:
        return y[:, None].astype(float)
    commonest = np.argsort(-np.bincount(y))[: 1 if rows.classes == 2 else MAX_CLASSES]
    return (y[:, None] == commonest).astype(float)

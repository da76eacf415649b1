"""iCaRL's Phase II (Lu et al., 2022): the PC algorithm, and the label's parents in its graph."""

import math

import numpy as np

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator

MAX_LATENTS = 64
MAX_CLASSES = 16
MAX_TESTS = 300_000
"""PC's conditioning sets grow until one size could take more tests than this."""
JITTER = 1e-4
"""Fisher's test fails on constant and duplicate columns."""


def label_parents(rows: Rows, level: float, seed: int) -> list[int]:
    """A neighbour whose edge PC cannot direct may be a parent, and is kept. Each class is a node.

    Of many latents, PC gets those that correlate most with the label.
    """
    try:
        from causallearn.search.ConstraintBased.PC import pc
    except ModuleNotFoundError:
        raise InputError('The method icarl needs causal-learn: pip install ".[icarl]".') from None

    labels = _label_columns(rows)
    data = np.hstack([labels, rows.x.double().cpu().numpy()])
    data += JITTER * numpy_generator(seed, "pc").normal(size=data.shape)
    data = (data - data.mean(0)) / data.std(0)
    labels, latents = np.hsplit(data, [labels.shape[1]])
    candidates = np.argsort(-np.square(labels.T @ latents).sum(0))[:MAX_LATENTS]
    nodes, depth = labels.shape[1] + len(candidates), 1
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

"""`balancing_weights`: the remedy for a nuisance, as row weights for the user's own training."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from cmbrl.concepts.nuisances import check_concepts
from cmbrl.errors import InputError
from cmbrl.inputs.arguments import as_dataset, count_rows
from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.nuisance import is_latent_name, split_nuisance
from cmbrl.inputs.prepare import split_data
from cmbrl.params.concepts import Concept, parse_concepts
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.shortcuts.nuisance import balancing_for
from cmbrl.steps.prepare import read_with_nuisances
from cmbrl.utils.groups import Design
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread

FEW_ROWS = 50
"""Weights that halve a class's effective rows, and leave fewer than this, teach a model little."""


class Weights(np.ndarray[Any, Any]):
    """An array of row weights, which knows how many equally weighted rows they are worth."""

    @property
    def effective_rows(self) -> float:
        """Kish's effective sample size."""
        return float(self.sum() ** 2 / np.square(self).sum())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Let arithmetic give plain arrays and numbers."""
        return np.asarray(array)[()]


def balancing_weights(
    X: Any,
    y: Any,
    nuisance: Any,
    domains: Any = None,
    groups: Any = None,
    params: Any = None,
    *,
    sample_weight: Any = None,
) -> Weights:
    """Give the row weights under which the label is independent of a nuisance.

    Train any model with them, and the nuisance no longer helps it. These are the overlap weights
    that `fit` uses. Each class keeps its total, so a model's probabilities keep their base rate.

    Parameters
    ----------
    X, y : as in `fit`
    nuisance : Concept, Words, str, array-like, data frame, or a list of these
        What the model must not lean on, as in `fit`: phrases, words, a text from a `reliance`
        table, or a value for each row, which may be missing in most. Remove a named column or
        named words from your model's inputs too.
    domains, groups : array-like of shape (n_rows,), optional
        With domains, the independence holds within each, and the label is independent of them too.
    params : dict, optional
        Keys of params.yaml, such as {"data.text": ["notes"]}.
    sample_weight : array-like of shape (n_rows,), optional
        The rows' own weights. The result includes them.

    Returns
    -------
    ndarray of shape (n_rows,)
        They average 1, and a row that cannot be used has 0. The array's `effective_rows` is the
        number of equally weighted rows that they are worth.

    Warns
    -----
    UserWarning
        If too few rows go against the nuisance for weights to help.

    Examples
    --------
    >>> import numpy as np
    >>> from cmbrl import balancing_weights
    >>> counts = [900, 100, 100, 900]
    >>> y, scanner = np.repeat([0, 0, 1, 1], counts), np.repeat(["a", "b", "a", "b"], counts)
    >>> X = np.random.default_rng(0).normal(size=(2000, 2))
    >>> weights = balancing_weights(X, y, nuisance=scanner)
    >>> weights[[0, 900]].round(1).tolist(), round(weights.effective_rows, -1)
    ([0.6, 5.0], 720.0)
    """
    names, values = split_nuisance(nuisance, X)
    own = override(Params(), params or {})
    names = [*own.data.nuisance, *names]
    own = override(own, {"data": {"nuisance": names, "validation": 0, "test_domain": None}})
    dataset = as_dataset(X, y, domains, groups, own.data, sample_weight, values)
    if dataset.nuisance is None and not parse_concepts(names):
        cure = " Pass a latent's values, from encode." * any(map(is_latent_name, names))
        raise InputError(f"There is no nuisance to balance.{cure}")
    check_concepts(dataset, own)
    data = split_data(*_with_least_reading(dataset, own))
    prepared, notes = read_with_nuisances(data)
    rows = prepared.training
    with one_thread():
        balanced = balancing_for(prepared.nuisances, rows, equal_classes=False)(rows)
    for note in [*data.dataset.notes, *notes, *_shortage(rows, balanced, data.target.labels)]:
        warnings.warn(note, stacklevel=2)
    weights = np.zeros(count_rows(X, own.data))
    weights[data.dataset.positions[rows.origin.numpy()]] = Design.of_rows(balanced).weight
    return (weights / weights.mean()).view(Weights)


def _with_least_reading(dataset: Dataset, params: Params) -> tuple[Dataset, Params]:
    """Read the inputs only as far as the nuisances must be measured or estimated from them."""
    concepts = parse_concepts(params.data.nuisance)
    is_known = dataset.nuisance is None or dataset.nuisance.notna().all(axis=None)
    if not is_known or any(isinstance(own, Concept) for own in concepts):
        return dataset, params
    if not concepts:
        dataset = replace(dataset, x=np.arange(len(dataset.y), dtype=float)[:, None], ignored=())
    pixels = {"backbone": "none", "side": 2, "finetune_steps": 0}
    return dataset, override(params, {"images": pixels, "data.text_backbone": "none"})


def _shortage(rows: Rows, balanced: Rows, labels: list[Any] | None) -> list[str]:
    """Say so if the weights leave a class, or for a number all rows, too little to learn from."""
    before, after, y = Design.of_rows(rows), Design.of_rows(balanced), rows.y.numpy()
    parts = {f"rows of the class {str(name)!r}": y == k for k, name in enumerate(labels or [])}
    for name, among in (parts or {"rows": np.ones(len(y), bool)}).items():
        size = after[among].effective_size()
        if size < min(FEW_ROWS, before[among].effective_size() / 2):
            return [
                f"Too few rows go against the nuisance for weights to help: the {among.sum():,} "
                f"{name} are then worth {size:.0f}. Collect rows in which the two disagree."
            ]
    return []

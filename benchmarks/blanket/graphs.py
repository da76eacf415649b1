"""Tables whose label has a known Markov blanket."""

import json
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from cmbrl.inputs.dataset import Array

ROWS = 5_000
NETWORKS = ("ecoli70", "magic-niab")
MADE_UP = ("xor", "square", "variance", "additive", "categories")


class Case(NamedTuple):
    x: pd.DataFrame
    y: Array
    blanket: set[str]


def network_cases(folder: Path, name: str, seed: int, split: bool, rows: int) -> Iterator[Case]:
    """Every third of the 12 nodes with the largest blankets is the label in turn."""
    network = json.loads((folder / f"{name}.json").read_bytes())
    nodes, arcs = network["nodes"], network["arcs"]
    parents = {node: [a for a, b in arcs if b == node] for node in nodes}
    rng, values = np.random.default_rng(seed), dict[str, Array]()
    for node in TopologicalSorter(parents).static_order():
        cpd = network["cpds"][node]
        weights = {key: value[0] for key, value in cpd["coefficients"].items()}
        mean = weights["(Intercept)"] + sum(weights[p] * values[p] for p in parents[node])
        values[node] = mean + cpd["variance"][0] ** 0.5 * rng.normal(size=rows)

    def blanket(node: str) -> set[str]:
        children = [b for a, b in arcs if a == node]
        spouses = [spouse for child in children for spouse in parents[child]]
        return {*parents[node], *children, *spouses} - {node}

    table = pd.DataFrame(values)[nodes]
    for node in sorted(nodes, key=lambda node: -len(blanket(node)))[:12:3]:
        y = (values[node] > np.median(values[node])).astype(int) if split else values[node]
        yield Case(table.drop(columns=node), y, blanket(node))


def made_up_case(kind: str, seed: int, rows: int = ROWS, columns: int = 20) -> Case:
    """Neighbouring columns correlate at 0.5, so each member has decoys beside it."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(columns, rows))
    for i in range(1, columns):
        x[i] = 0.5 * x[i - 1] + 0.75**0.5 * x[i]
    table = pd.DataFrame(x.T, columns=[f"x{i}" for i in range(columns)])
    noise, (a, b, c, d) = rng.normal(size=rows), x[[0, 3, 6, 9]]
    if kind == "categories":
        codes = {name: np.digitize(table[name], [-0.7, 0, 0.7]) for name in table.columns[:8]}
        a, b = np.array([1, -1, -1, 1])[codes["x0"]], np.array([0, 1, 0, -1])[codes["x3"]]
        table = table.assign(**{k: np.array(list("pqrs"))[code] for k, code in codes.items()})
    y, members = {
        "xor": (1 * ((a > 0) ^ (d > 0) ^ (noise > 1.3)), [0, 9]),
        "square": (a**2 + 0.5 * d + noise, [0, 9]),
        "variance": (0.5 * d + np.exp(0.5 * a) * noise, [0, 9]),
        "additive": (
            1 * (np.sin(2 * a) + np.abs(b) + 0.5 * c + 0.5 * c * d + noise > 1),
            [0, 3, 6, 9],
        ),
        "categories": (1 * (0.5 * (a + b + d) + noise > 0), [0, 3, 9]),
        "null": (1 * (noise > 0), []),
        "null-continuous": (noise, []),
    }[kind]
    return Case(table, y, {f"x{i}" for i in members})


def f1(found: set[str], truth: set[str]) -> float:
    return 2 * len(found & truth) / (len(found) + len(truth)) if found or truth else 1.0

"""Two public tables with each domain left out, beside scikit-learn on the same columns."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPRegressor

from benchmarks.harness import Bench, Trial
from benchmarks.lab import Lab
from cmbrl.datasets.sources import load_dataset
from cmbrl.inputs.labels import domain_names
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.runtime import one_thread
from cmbrl.storage import Json

TABLES: dict[str, tuple[int, Json]] = {
    "heart": (5, {"target": "disease", "domain": "hospital"}),
    "bike-hour": (
        1,
        {"target": "cnt", "domain": "season", "drop": ["casual", "registered", "instant"]},
    ),
}


def trials(bench: Bench) -> Iterator[Trial]:
    lab = Lab()
    for name, (seeds, roles) in TABLES.items():
        data = {"source": str(bench.file(f"tables/{name}.csv")), **roles}
        domains = set(domain_names(load_dataset(bench.params(0, {"data": data}).data, 0)))
        for seed, domain in product(bench.seeds(seeds), sorted(domains)):
            params = bench.params(seed, {"data": {**data, "test_domain": domain}})
            key = {"table": name, "test_domain": domain, "seed": seed}
            for method in ("cmbrl", "erm"):
                run = partial(lab.scores, override(params, {"method": method}))
                yield Trial({**key, "method": method}, run)
            yield Trial({**key, "method": "reference"}, partial(_reference, lab, params))


@one_thread()
def _reference(lab: Lab, params: Params) -> Json:
    """It learns from the validation rows too."""
    prepared = lab.data(override(params, {"data.validation": 0}))[1]
    rows, test = prepared.training, prepared.test
    model = LogisticRegression(max_iter=1_000)
    if rows.classes is None:
        model = MLPRegressor(hidden_layer_sizes=(128, 128), early_stopping=True, max_iter=1_000)
    model.set_params(random_state=params.seed).fit(rows.x.numpy(), rows.y.numpy())
    metric = "r2" if rows.classes is None else "accuracy"
    return {metric: float(model.score(test.x.numpy(), test.y.numpy()))}

import re
import shutil
from itertools import product
from typing import get_args

import pandas as pd
import pytest

from benchmarks import harness
from benchmarks.harness import RESULTS, Bench, Trial, record
from benchmarks.lab import Lab
from benchmarks.pages.claims import claims
from benchmarks.pages.paper import celeba_by, digits_by, photographs_by
from benchmarks.pages.real import real_headline
from benchmarks.pages.tables import Results, mean
from benchmarks.pages.writing import BLOCK, filled_pages
from benchmarks.paper.tuning import SETTINGS, tuned
from benchmarks.stamps import bare_code
from cmbrl.datasets.celeba import DEGENERATE_SETTINGS, SOUND_SETTINGS
from cmbrl.errors import TrainingError
from cmbrl.params.parse import override
from cmbrl.params.schema import Method, Params
from cmbrl.steps.job import Job
from tests.support import ROLES, quick


def test_an_interrupted_benchmark_goes_on_and_a_finished_one_starts_again(tmp_path):
    path, ran = tmp_path / "result.csv", []

    def run():
        ran.append(None)
        if len(ran) == 2:
            raise KeyboardInterrupt
        return {"call": len(ran)}

    def calls():
        record([Trial({"seed": seed}, run) for seed in range(3)], path, Bench(tmp_path), False, [])
        return pd.read_csv(path)["call"].tolist()

    with pytest.raises(KeyboardInterrupt):
        calls()
    assert (calls(), calls()) == ([1, 3, 4], [5, 6, 7])


@pytest.mark.slow
def test_shared_phases_give_the_librarys_own_result(hospitals):
    lab = Lab()
    for method in ("icarl", "cmbrl", "erm"):
        params = quick(
            ROLES, {"data.source": str(hospitals), "latent.encoder": "x", "method": method}
        )
        alone = Job(params).run_all().evaluation.model
        assert lab.model(params).predictor.curves == alone.predictor.curves


def test_a_spread_is_over_seeds():
    assert (
        mean(pd.DataFrame({"seed": [0, 0, 1, 1], "a": [0.1, 0.3, 0.3, 0.5]}), "a") == "30.0 ± 14.1"
    )


def test_a_seed_that_lacks_a_domain_is_not_averaged(tmp_path):
    rows = {"test_domain": ["a", "b", "a"], "seed": [0, 0, 1], "accuracy": [0.25, 0.75, 1]}
    rest = {"data": "d", "backbone": "b", "method": "m", "tuning": "t", "validation_accuracy": 1}
    pd.DataFrame(rows | rest).to_csv(tmp_path / "table3.csv")
    assert photographs_by(Results(tmp_path), "training")["accuracy"].mean() == 0.5


def test_a_method_that_is_only_partly_tuned_is_not_compared(tmp_path):
    runs = product(["erm", "coral"], SOUND_SETTINGS + DEGENERATE_SETTINGS, "abcd")
    rows = pd.DataFrame(list(runs)[:-1], columns=["method", "setting", "tuning"])
    scores = {"balanced_accuracy": 1, "validation_balanced_accuracy": 1}
    rows.assign(agreement="0.95/0.85", seed=0, **scores).to_csv(tmp_path / "table2.csv")
    assert celeba_by(Results(tmp_path), "training")["method"].tolist() == ["erm"] * 7


def test_the_first_seed_tries_every_setting_and_later_ones_the_two_that_were_chosen(tmp_path):
    """The setting 1 is best in training, and 3 in the unseen domain. Later seeds choose nothing."""
    bench, settings = Bench(tmp_path), [{"predictor.weight": weight} for weight in (1, 2, 3)]

    def run(seed, values):
        weight = values["predictor.weight"]
        return {"validation_accuracy": 1 / weight, "accuracy": weight - 2.0 * seed * weight}

    trials = (t for seed in range(3) for t in tuned(bench, {"method": "m"}, settings, seed, run))
    record(trials, tmp_path / "table1.csv", bench, False, [])
    assert Results(tmp_path)("table1")["seed"].tolist() == [0, 0, 0, 1, 1, 2, 2]
    for by, wanted in (("training", [1, -1, -3]), ("oracle", [3, -3, -9])):
        assert digits_by(Results(tmp_path), by)["accuracy"].tolist() == wanted


def test_a_setting_that_diverges_is_passed_over_but_a_chosen_one_may_not(tmp_path):
    bench, settings = Bench(tmp_path), [{"predictor.weight": weight} for weight in (1, 2)]

    def run(seed, values):
        if seed == 2 or values["predictor.weight"] == 1:
            raise TrainingError("The loss became NaN.")
        return {"validation_accuracy": 0.5, "accuracy": 0.25}

    trials = (t for seed in range(3) for t in tuned(bench, {"method": "m"}, settings, seed, run))
    with pytest.raises(TrainingError):
        record(trials, tmp_path / "table1.csv", bench, False, [])
    assert Results(tmp_path)("table1")["diverged"].notna().tolist() == [True, False, False]
    for by in ("training", "oracle"):
        assert digits_by(Results(tmp_path), by)["tuning"].tolist() == ["weight=2"] * 2


@pytest.mark.parametrize(
    ("training", "oracle", "verdict"),
    [(0.101, 0.105, "**no**"), (0.101, 0.3, "only with an oracle"), (0.2, 0.3, "yes")],
)
def test_only_a_clear_lead_of_the_papers_method_reproduces_a_claim(
    training, oracle, verdict, tmp_path
):
    shutil.copytree(RESULTS, tmp_path, dirs_exist_ok=True)
    rows = {"method": ["cmbrl", "icarl", "cmbrl-paper", "cmbrl-paper"], "tuning": list("aaab")}
    rows |= {"accuracy": [0.75, 0.1, training, oracle], "validation_accuracy": [1, 1, 1, 0]}
    pd.DataFrame(rows | {"seed": 0}).to_csv(tmp_path / "table1.csv")
    (line,) = (line for line in claims(Results(tmp_path)).splitlines() if "iCaRL" in line)
    assert line.split("|")[-2].strip() == verdict


def test_every_method_of_the_papers_tables_has_the_same_budget():
    assert {*SETTINGS, "boosting", "linear"} == set(get_args(Method))
    for name, settings in SETTINGS.items():
        distinct = {override(Params(), values) for values in settings}
        assert len(distinct) == (1 if name == "cmbrl" else 4), name


def test_a_kept_row_keeps_its_stamp_and_the_table_says_that_it_is_old(tmp_path, monkeypatch):
    path, results = tmp_path / "irm.csv", Results(tmp_path)
    trials = [Trial({"seed": seed}, dict) for seed in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr(harness, "stamp", lambda _: {"commit": "0123456", "code": "other"})
        record(trials[:1], path, Bench(tmp_path), False, [])
    assert "has changed since" in results.source("irm")
    record(trials, path, Bench(tmp_path), True, [])
    assert "1 of its 3 rows, from 0123456, are older than the code" in results.source("irm")
    record(trials, path, Bench(tmp_path), False, [])
    assert "*" not in results.source("irm")


def test_a_comment_or_a_docstring_makes_no_row_old():
    plain = bare_code("def f(x):\n    return x + 0")
    assert bare_code('def f(x):\n    "Add."\n    return (x +\n 0)  # Nothing.') == plain
    assert bare_code("def f(x):\n    return x + 1") != plain


def test_pages_of_interrupted_benchmarks_say_what_is_missing(tmp_path):
    for path in RESULTS.glob("*.csv"):
        pd.read_csv(path, keep_default_na=False).head(1).to_csv(tmp_path / path.name, index=False)
        (tmp_path / f"{path.stem}.json").write_text('{"machine": "m", "finished": false}')
    pages = {page.name: text for page, text in filled_pages(tmp_path).items()}
    assert re.search(r"Seconds per table[^\n]*not measured", pages["selector.md"])
    assert re.search(r"baselines on PACS[^\n]*not measured", pages["results.md"])
    assert re.search(r"table2` at [^\n]*on m\.[^\n]*\*\*It was interrupted", pages["results.md"])
    assert not re.search(r"\bnan\b", "".join(pages.values()))


def test_a_tables_errors_are_averaged_before_their_ratio_and_ratios_geometrically(tmp_path):
    splits = pd.DataFrame({"table": list("aab"), "test_domain": list("xyx"), "seed": 0})
    splits.assign(error=[1, 3, 8]).to_csv(tmp_path / "real.csv")
    errors = {"boosting": [8, 8, 4], "linear": [1, 1, 4], "autogluon": [2, 2, 8]}
    peers = [splits.assign(model=name, error=error) for name, error in errors.items()]
    pd.concat(peers).to_csv(tmp_path / "real-peers.csv")
    text = re.sub(r"[ *]", "", real_headline(Results(tmp_path)))
    assert "|a|0.25|2.00|1.00|" in text
    assert "|Geometricmean|0.71|2.00|1.00|" in text
    assert "|Aheadon|1of2|0of2|0of2|" in text


def test_the_docs_show_the_recorded_results_and_their_links_lead_somewhere():
    for page, text in filled_pages(RESULTS).items():
        assert page.read_text("utf-8") == text, "run `python -m benchmarks pages`"
        assert all("`python -m benchmarks " in block[0] for block in BLOCK.finditer(text))
        for path, anchor in re.findall(r"]\(([\w./-]+)#?([\w-]*)\)", text):
            headings = re.findall(rb"(?m)^#+ (.*)", (page.parent / path).read_bytes())
            names = [
                re.sub(r"[^\w -]", "", h.decode("latin-1").lower()).replace(" ", "-")
                for h in headings
            ]
            assert anchor in ["", *names]

import re
import shutil
from dataclasses import replace
from itertools import product
from typing import get_args

import pandas as pd
import pytest

from benchmarks import harness
from benchmarks.__main__ import main
from benchmarks.harness import RESULTS, Bench, Trial, record, replacing_rows
from benchmarks.pages.claims import claims
from benchmarks.pages.headline import headline
from benchmarks.pages.paper import celeba_by, digits_by, photographs_by
from benchmarks.pages.real import real
from benchmarks.pages.tables import Results, mean
from benchmarks.pages.writing import BLOCK, filled_pages
from benchmarks.paper.tuning import SETTINGS, tuned
from benchmarks.running import for_readme
from cmbrl.datasets.celeba import DEGENERATE_SETTINGS, SOUND_SETTINGS
from cmbrl.errors import TrainingError
from cmbrl.params.parse import override
from cmbrl.params.schema import Method, Params


@pytest.fixture
def bench(tmp_path):
    return Bench("table1", tmp_path, tmp_path, tmp_path / "scratch")


def test_a_run_replaces_the_rows_that_it_selects_and_an_interrupted_one_can_go_on(bench):
    ran = []

    def run():
        ran.append(None)
        if len(ran) in (2, 6):
            raise KeyboardInterrupt
        return {"call": len(ran)}

    def calls():
        return Results(bench.results)(bench.name).sort_values("seed")["call"].tolist()

    trials, second = (
        [Trial({"seed": s}, run) for s in range(3)],
        replace(bench, only=[("seed", "1")]),
    )
    with pytest.raises(KeyboardInterrupt):
        record(trials, bench)
    record(trials, bench)
    assert calls() == [1, 3, 4]
    with replacing_rows(second):
        record(trials, second)
    assert calls() == [1, 5, 4]
    with pytest.raises(KeyboardInterrupt), replacing_rows(bench):
        record(trials, bench)
    assert calls() == [1, 5, 4]


def test_a_row_that_another_process_is_measuring_is_left_to_it(bench):
    def first():
        record([Trial({"seed": seed}, lambda: {"by": "second"}) for seed in range(2)], bench)
        return {"by": "first"}

    record([Trial({"seed": seed}, first) for seed in range(2)], bench)
    assert [(row["seed"], row["by"]) for row in bench.recorded()] == [
        ("1", "second"),
        ("0", "first"),
    ]


@pytest.mark.parametrize("option", ["--data=nowhere", "--only=tabel=gusto"])
def test_a_benchmark_that_cannot_start_loses_no_rows(option, tmp_path, capsys):
    (tmp_path / "real").mkdir()
    before = shutil.copy(RESULTS / "real.csv", tmp_path)
    assert main(["real", f"--results={tmp_path}", f"--data={tmp_path}", option]) == 2
    assert "error: " in capsys.readouterr().err
    pd.testing.assert_frame_equal(pd.read_csv(before), pd.read_csv(RESULTS / "real.csv"))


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


def test_the_first_seed_tries_every_setting_and_later_ones_the_two_that_were_chosen(
    bench, tmp_path
):
    """The setting 1 is best in training, and 3 in the unseen domain. Later seeds choose nothing."""
    settings = [{"predictor.weight": weight} for weight in (1, 2, 3)]

    def run(seed, values):
        weight = values["predictor.weight"]
        return {"validation_accuracy": 1 / weight, "accuracy": weight - 2.0 * seed * weight}

    trials = (t for seed in range(3) for t in tuned(bench, {"method": "m"}, settings, seed, run))
    record(trials, bench)
    assert Results(tmp_path)("table1")["seed"].tolist() == [0, 0, 0, 1, 1, 2, 2]
    for by, wanted in (("training", [1, -1, -3]), ("oracle", [3, -3, -9])):
        assert digits_by(Results(tmp_path), by)["accuracy"].tolist() == wanted


def test_a_setting_that_diverges_is_passed_over_but_a_chosen_one_may_not(bench, tmp_path):
    settings = [{"predictor.weight": weight} for weight in (1, 2)]

    def run(seed, values):
        if seed == 2 or values["predictor.weight"] == 1:
            raise TrainingError("The loss became NaN.")
        return {"validation_accuracy": 0.5, "accuracy": 0.25}

    trials = (t for seed in range(3) for t in tuned(bench, {"method": "m"}, settings, seed, run))
    with pytest.raises(TrainingError):
        record(trials, bench)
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
    (line,) = (line for line in claims(Results(tmp_path)).splitlines() if "iCaRL's" in line)
    assert line.split("|")[-2].strip() == verdict


def test_every_method_of_the_papers_tables_has_the_same_budget():
    assert {*SETTINGS, "boosting", "linear"} == set(get_args(Method))
    for name, settings in SETTINGS.items():
        distinct = {override(Params(), values) for values in settings}
        assert len(distinct) == (1 if name == "cmbrl" else 4), name


def test_a_table_names_every_command_and_commit_of_its_rows(bench, monkeypatch):
    monkeypatch.setattr(harness, "_machine", lambda: "a laptop")
    for seed, (commit, values) in enumerate([("0123456", {}), ("abcdef0+", {"latent.steps": 5})]):
        monkeypatch.setattr(harness, "commit_of", lambda _, commit=commit: commit)
        record([Trial({"seed": seed}, dict)], replace(bench, values=values))
    assert Results(bench.results).source("table1") == (
        "`python -m benchmarks table1` and `python -m benchmarks table1 --set latent.steps=5` "
        "at 0123456, abcdef0+, on a laptop."
    )


def test_pages_of_interrupted_benchmarks_say_what_is_missing(tmp_path):
    for path in RESULTS.glob("*.csv"):
        pd.read_csv(path, keep_default_na=False).head(1).to_csv(tmp_path / path.name, index=False)
    pages = {page.name: text for page, text in filled_pages(tmp_path).items()}
    assert re.search(r"Seconds per table[^\n]*not measured", pages["benchmarks.md"])
    assert re.search(r"baselines on PACS[^\n]*not measured", pages["results.md"])
    assert not re.search(r"\bnan\b", "".join(pages.values()))


def test_a_tables_errors_are_averaged_before_their_ratio_and_ratios_geometrically(tmp_path):
    splits = pd.DataFrame({"table": list("aab"), "test_domain": list("xyx"), "seed": 0})
    more = {"quality": 0.5, "seconds": 1, "removed": None}
    splits = splits.assign(**more)
    splits.assign(error=[1, 3, 8]).to_csv(tmp_path / "real.csv")
    errors = {"boosting": [8, 8, 4], "linear": [1, 1, 4], "autogluon": [2, 2, None]}
    peers = [splits.assign(model=name, error=error) for name, error in errors.items()]
    pd.concat(peers).to_csv(tmp_path / "real-peers.csv")
    text = re.sub(r"[ *]", "", real(Results(tmp_path)))
    assert "|Geometricmean|0.71|2.00|2.00|1.00|" in text
    assert "|Aheadon|1of2|0of2|0of2|0of1|" in text
    assert "|AutoGluon,on1ofthem|" in text


def test_the_readmes_command_measures_the_rows_that_its_figures_need(bench, tmp_path):
    """With only those rows, the figures are the published ones."""
    for own in for_readme(bench):
        rows = replace(own, results=RESULTS).recorded()
        pd.DataFrame(filter(own.selects, rows)).to_csv(tmp_path / f"{own.name}.csv", index=False)
    assert headline(Results(tmp_path)) == headline(Results(RESULTS))


def test_the_docs_show_the_recorded_results_and_their_links_lead_somewhere():
    for page, text in filled_pages(RESULTS).items():
        assert page.read_text("utf-8") == text, "run `python -m benchmarks pages`"
        blocks = [block[0] for block in BLOCK.finditer(text) if block[1] != "claims"]
        assert all("`python -m benchmarks " in block for block in blocks)
        for path, anchor in re.findall(r"]\(([\w./-]+)#?([\w-]*)\)", text):
            headings = re.findall(rb"(?m)^#+ (.*)", (page.parent / path).read_bytes())
            names = [
                re.sub(r"[^\w -]", "", h.decode("latin-1").lower()).replace(" ", "-")
                for h in headings
            ]
            assert anchor in ["", *names]

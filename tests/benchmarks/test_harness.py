import re

import pandas as pd
import pytest

from benchmarks.harness import RESULTS, Bench, Trial, record
from benchmarks.lab import Lab
from benchmarks.pages.real import real_headline
from benchmarks.pages.tables import Results, mean, target
from benchmarks.pages.writing import filled_pages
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


def test_a_spread_is_over_seeds_and_a_missed_target_says_so():
    assert (
        mean(pd.DataFrame({"seed": [0, 0, 1, 1], "a": [0.1, 0.3, 0.3, 0.5]}), "a") == "30.0 ± 14.1"
    )
    assert target("time", 3.2, 3, "{:.1f}", most=True) == ["time", "≤ 3.0", "3.2", "**no**"]


def test_a_seed_that_lacks_a_domain_is_not_averaged(tmp_path):
    rows = {"test_domain": ["a", "b", "a"], "seed": [0, 0, 1], "accuracy": [0.25, 0.75, 1]}
    pd.DataFrame(rows).assign(data="d", backbone="b", method="m").to_csv(tmp_path / "table3.csv")
    assert Results(tmp_path).average("table3", "accuracy") == 0.5


def test_pages_of_interrupted_benchmarks_say_what_is_missing(tmp_path):
    for path in RESULTS.glob("*.csv"):
        pd.read_csv(path, keep_default_na=False).head(1).to_csv(tmp_path / path.name, index=False)
        (tmp_path / f"{path.stem}.json").write_text('{"machine": "m", "finished": false}')
    pages = {page.name: text for page, text in filled_pages(tmp_path).items()}
    assert re.search(r"Times as fast as hidimstat[^\n]*not measured", pages["selector.md"])
    assert re.search(r"Over AutoGluon[^\n]*not measured", pages["defaults.md"])
    assert "table2` with cmbrl 0.1.0, on m. **It was interrupted" in pages["results.md"]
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
        for path, anchor in re.findall(r"]\(([\w./-]+)#?([\w-]*)\)", text):
            headings = re.findall(rb"(?m)^#+ (.*)", (page.parent / path).read_bytes())
            names = [
                re.sub(r"[^\w -]", "", h.decode("latin-1").lower()).replace(" ", "-")
                for h in headings
            ]
            assert anchor in ["", *names]

"""The box of a report, in the cases where accuracy alone would mislead."""

import numpy as np
import pandas as pd
import pytest

from cmbrl import CMBRLClassifier
from cmbrl.inputs.dataset import Dataset
from cmbrl.report.run_summary import summary_lines
from cmbrl.report.run_verdict import run_verdict
from cmbrl.steps.job import Job
from tests.evaluation import runs
from tests.new_domain.cases import PARAMS, patients
from tests.support import quick


def run(rows, level=0.0, new_level=0.0, signal=True, change=lambda x: x, **values):
    (x, y), (new, truth) = patients(rows, 0, level), patients(rows // 3, 1, level + new_level)
    y, site = (
        np.append(y, truth),
        np.append(np.arange(rows) % 3, np.full(len(truth), 3)).astype(str),
    )
    x = x.reindex(range(len(y))).fillna(change(new).set_axis(range(rows, len(y))))
    x = x if signal else x[["noise"]]
    params = quick(PARAMS, {"predictor.learner": "linear", "data.test_domain": "3"}, values)
    return (
        Job(params, lambda: Dataset(x, y, site, ignored=params.data.drop), with_baseline=True)
        .run_all()
        .evaluation.metrics
    )


def said(found):
    return " ".join(found.lines())


def verdict_of(name):
    return run_verdict(runs.case(name).evaluation.metrics)


def kinds(found):
    return [concern.kind for concern in found.concerns]


def metrics_of(rows, options, folder):
    rows.to_csv(folder / "rows.csv", index=False)
    return runs.run(folder / "rows.csv", options.split()).evaluation.metrics


@pytest.fixture(scope="module")
def sound():
    return run(1_500)


def test_a_sound_model_is_green_and_a_small_lead_is_not_called_one(sound):
    found = run_verdict(sound)
    assert (found.colour, found.concerns) == ("green", [])
    assert "not clearly different from a linear model" in said(found)
    low, high = sound["test"]["intervals"]["accuracy"]
    assert f"(95% interval {low:.1%} to {high:.1%})" in said(found)


def test_the_references_are_the_methods_of_those_names(sound):
    (x, y), (new, truth) = patients(1_500, 0), patients(500, 1)
    for name in ("linear", "boosting"):
        model = CMBRLClassifier(name, random_state=0).fit(x, y, np.arange(1_500) % 3)
        assert sound["references"][name]["test"]["accuracy"] == model.score(new, truth)
        difference = sound["test"]["brier"] - sound["references"][name]["test"]["brier"]
        assert sound["differences"][name]["test"]["brier"] == pytest.approx(difference)
    assert sound["references"]["constant"]["test"]["auroc"] == 0.5


def test_a_model_that_a_fixed_answer_beats_is_red():
    found = run_verdict(run(600, new_level=4))
    assert found.colour == "red"
    assert "Always answering 'ill' would be right for 9" in said(found)
    assert "less accurate than always answering" in said(found)


def test_a_rare_outcome_that_is_never_predicted_is_said_at_once():
    (concern,) = [own for own in verdict_of("rare, a guess").concerns if own.kind == "recall"]
    assert concern.text == "The model finds none of the rows that are 'died'."
    assert "`--positive died --sensitivity 0.8`" in concern.cure
    assert "`--specificity 0.8`" in said(verdict_of("rare negatives"))


def test_a_model_without_signal_gets_that_warning_and_not_its_consequences():
    found = run_verdict(run(900, level=-4.5, signal=False))
    assert (found.colour, found.concerns[0].kind) == ("red", "no skill")
    assert "no better than chance on held-out training rows either" in found.concerns[0].cause
    assert not {"recall", "accuracy", "constant", "slope"} & set(kinds(found))


def test_what_was_not_measured_or_is_missing_keeps_a_model_from_green():
    metrics = run(900, change=lambda x: x.assign(age=np.nan), **{"evaluation.references": False})
    assert "references" not in metrics
    texts = " ".join(concern.text for concern in run_verdict(metrics).concerns)
    assert "not compared with simpler models" in texts
    assert "'age', which is missing for 300 of the 300 unseen rows" in texts
    assert "No domain was kept unseen" in said(run_verdict(metrics | {"test": None}))


def test_a_subgroup_that_is_off_is_named_with_a_cause_and_a_cure():
    metrics = run(3_000, **{"evaluation.by": ["sex"], "data.drop": ["sex"]})
    parts = metrics["subgroups"]["test"]["sex"]
    assert sum(own["rows"] for own in parts.values()) == 1_000
    assert parts["male"]["mean_error"] > 0.05 > -0.05 > parts["female"]["mean_error"]
    (concern,) = [own for own in run_verdict(metrics).concerns if "'sex'" in own.text]
    assert "--keep" in concern.cure


def test_a_threshold_is_shown_and_its_lower_accuracy_is_no_fault():
    metrics = run(1_500, level=2.5, **{"evaluation.sensitivity": 0.97, "data.positive": "well"})
    assert metrics["test"]["sensitivity"] > 0.9
    assert "always answering" not in said(run_verdict(metrics))
    assert f"At a threshold of {100 * metrics['threshold']:.3g}%" in said(run_verdict(metrics))
    lines = " ".join(summary_lines(metrics, "cmbrl"))
    assert f"cmbrl {metrics['test']['auroc']:.3f}, ERM" in lines
    at = f"at a threshold of {100 * metrics['threshold']:.3g}%"
    assert f"The accuracy of cmbrl is {metrics['test']['accuracy']:.1%}, {at}" in lines


def test_a_worst_groups_accuracy_comes_with_its_own_threshold():
    metrics = runs.case("subgroup as nuisance").evaluation.metrics
    own, lines = metrics["nuisances"]["sex"], " ".join(summary_lines(metrics, "cmbrl"))
    at = f"at a threshold of {100 * own['threshold']:.3g}%"
    assert f"{own['test']['worst']['after']:.1%}, {at}" in lines


def test_one_failed_domain_is_red_although_the_pooled_score_is_good():
    test = runs.case("one bad domain").evaluation.metrics["test"]
    assert test["per_domain"]["d"]["r2"] < 0 < 0.7 < test["r2"]
    found = verdict_of("one bad domain")
    assert found.colour == "red"
    assert found.concerns[0].text.startswith("In 'd', the model is worse than predicting")
    assert "It relies on 'a'" in found.concerns[0].cause


@pytest.mark.parametrize(("rows", "colour"), [(500, "red"), (12, "amber")])
def test_chance_in_one_domain_is_a_failure_only_with_enough_rows(rows, colour, tmp_path):
    table = runs.table()
    pairs = table.query("site == 'd'")[: rows // 2]  # Each row comes with both labels.
    table = pd.concat([table.query("site != 'd'"), pairs.assign(y=0), pairs.assign(y=1)])
    found = run_verdict(metrics_of(table, f"{runs.USUAL} --test-domain c", tmp_path))
    assert found.colour == colour
    assert "In 'd', the model is not clearly better than chance" in said(found)


def test_a_goal_that_did_not_come_is_not_green(sound):
    metrics = runs.case("missed goal").evaluation.metrics
    assert 0.7 < metrics["test"]["sensitivity"] < 0.85
    found = run_verdict(metrics)
    assert (found.colour, found.concerns[0].kind) == ("red", "goal")
    assert f"90% was asked for, but it is {metrics['test']['sensitivity']:.1%}" in said(found)
    for name in ("sensitivity", "specificity"):
        came = sound["test"][name]
        for asked, colour in ((came + 0.01, "green"), (came + 0.11, "red")):
            goal = {"goal": {"name": name, "value": asked}, "threshold": 0.5}
            assert run_verdict(sound | goal).colour == colour


@pytest.mark.parametrize("name", ["reversed", "reversed latent", "reversed text"])
def test_a_reversed_model_gets_one_warning_which_names_the_shortcut(name):
    (concern,) = verdict_of(name).concerns
    assert (concern.colour, concern.kind) == ("red", "reversed")
    assert "may be a shortcut" in concern.cause
    if name == "reversed":
        rows = runs.CASES[name][0]().query("site == 'd'")
        assert f"It relies on {runs.AWKWARD!r}" in concern.cause
        assert f"{rows['y'].corr(rows[runs.AWKWARD]):+.2f} here." in concern.cause


def test_a_lost_link_with_one_of_three_classes_names_that_class(tmp_path):
    rows = runs.table()
    y = pd.qcut(rows["a"] + 2 * runs.noise(rows), 3, ["low", "mid", "top"])
    rows = rows.assign(y=y, tag=rows["b"] + 4 * (y == "mid") * (rows["site"] != "d"))
    cause = run_verdict(metrics_of(rows, runs.USUAL, tmp_path)).concerns[0].cause
    assert "It relies on 'tag', which may be a shortcut: its correlation with 'mid'" in cause


def test_unseen_rows_of_one_class_or_of_a_new_one_are_not_green(tmp_path):
    rows = runs.table()
    found = run_verdict(metrics_of(rows.query("site != 'd' or y == 1"), runs.USUAL, tmp_path))
    assert found.colour == "amber"
    assert "one class" in kinds(found)
    rows = runs.named(rows)
    rows.loc[rows.index[3::4][:10], "y"] = "moved"
    found = run_verdict(metrics_of(rows, runs.USUAL, tmp_path))
    assert "10 of these rows have a class that the model never predicts" in said(found)


def test_a_subgroup_with_mostly_wrong_answers_is_named(tmp_path):
    rows = runs.table().assign(ward=np.where(np.arange(2_000) % 13, "general", "burns"))
    rows["y"] = rows["y"].where(rows["ward"] == "general", 1 - rows["y"])
    found = run_verdict(metrics_of(rows, f"{runs.USUAL} --by ward --drop ward", tmp_path))
    assert "Most predictions are wrong where 'ward' is 'burns'." in said(found)


def test_no_link_is_called_lost_where_none_is(sound):
    assert not any(sound["lost_links"].values())
    assert not any(runs.case("gap").evaluation.metrics["lost_links"].values())
    assert "'a', which is missing for 500" in verdict_of("gap").concerns[0].text


def test_a_column_that_is_mostly_missing_is_not_called_a_shortcut(tmp_path):
    rows = runs.table()
    rows["a"] = rows["a"].mask((rows["site"] == "d") & (rows.index > 100))
    found = run_verdict(metrics_of(rows, runs.USUAL, tmp_path))
    assert "'a', which is missing for 475 of the 500" in found.concerns[0].text
    assert "shortcut" not in said(found)


def test_a_training_domain_without_cases_is_named_with_its_counts():
    rows, found = runs.without_cases(), verdict_of("without cases")
    own, other = (rows.query("site == @site")["y"] for site in "ab")
    counts = f"In 'a', 0 of {len(own)} rows are '1', against {other.sum()} of {len(other)}"
    assert counts in found.concerns[0].cause
    assert "--domain" not in said(found)


def test_a_small_domain_without_a_rare_outcome_is_not_blamed(tmp_path):
    rows = runs.table(level=-3, signal=0.8)
    rows = pd.concat([rows.query("site != 'a'"), rows.query("site == 'a' and y == 0")[:20]])
    assert metrics_of(rows, runs.USUAL, tmp_path)["data"]["one_class_domains"] == []


def test_a_column_that_spells_the_label_is_named_until_the_user_keeps_it():
    (concern,) = verdict_of("copy").concerns
    assert concern.colour == "amber"
    assert f"Is the column {runs.AWKWARD!r} a copy of the label" in concern.text
    kept = runs.run(runs.source("copy"), [*runs.USUAL.split(), f"--keep={runs.AWKWARD}"])
    found = run_verdict(kept.evaluation.metrics)
    assert found.colour == "green"
    assert "matches the label almost exactly. It was kept, as asked." in said(found)


def copies_in(rows, options, folder):
    found = metrics_of(rows, f"{runs.USUAL} --method linear --no-references {options}", folder)
    return {own["column"] for own in found["data"]["label_copies"]}


@pytest.mark.parametrize("level", [0, -5])
def test_a_copy_of_the_classes_is_found_in_any_coding(level, tmp_path):
    rows = runs.table(level=level)
    y, noise, number = rows["y"], runs.noise(rows), np.arange(len(rows))
    copies = {
        "words": np.where(y, "sick", "well"),
        "codes": np.where(y, number % 3, 3 + number % 4).astype(str).astype(object) + "x",
        "assay": np.abs(noise) * (2 * y - 1),
        "filled": np.where(y, noise, np.nan),
        "buried": pd.Series(pd.to_datetime(number, unit="D")).where(y == 1),
        "typos": y.where(y.cumsum() % 50 > 0, 0),
    }
    rows = rows.assign(strong=2 * y + noise, rare=number < 6, **copies)
    assert copies_in(rows, "", tmp_path) == set(copies)


def test_a_copy_of_a_number_is_found_and_a_strong_cause_is_not(tmp_path):
    rows = runs.table()
    y = 3 * rows["a"] + runs.noise(rows)
    copies = {"units": 1.8 * y + 32, "scale": np.exp(y / 5), "band": np.where(y > 2, "hi", "lo")}
    rows = rows.assign(y=y, closed=y < y.quantile(0.03), **copies)
    assert copies_in(rows, "", tmp_path) == set(copies)


def test_a_persons_own_measure_is_no_copy_of_their_label(tmp_path):
    rows = pd.concat([runs.table(200).assign(person=range(200))] * 40)
    assert copies_in(rows.assign(b=runs.noise(rows)), "--group person", tmp_path) == set()


def test_rows_that_share_subjects_without_groups_are_a_concern():
    assert "seem to be of one subject" in said(verdict_of("visits"))


def test_a_positive_class_that_is_a_guess_says_so():
    assert "The positive class is '1'." in verdict_of("copy").remarks
    (remark,) = [own for own in verdict_of("rare, a guess").remarks if "positive" in own]
    assert "'survived', a guess" in remark
    assert "`--positive died`" in remark


def test_rows_that_were_set_aside_are_counted(tmp_path):
    found = run_verdict(metrics_of(runs.periods(100), f"{runs.USUAL} --group person", tmp_path))
    assert "scored on 400 rows of 'd', which it had not seen" in found.subject
    assert "30 that copy a training row and 100 from 100 people who are also in" in said(found)


def test_among_periods_both_scores_are_given(tmp_path):
    metrics = metrics_of(runs.periods(200), f"{runs.USUAL} --group person --time-ordered", tmp_path)
    returning, new = (f"{metrics[part]['auroc']:.3f}" for part in ("returning", "test"))
    (remark,) = [own for own in run_verdict(metrics).remarks if "who return" in own]
    assert remark.startswith(f"AUROC is {returning}")
    assert f"from training, and {new}" in remark
    assert remark.endswith("for new people.")


def test_a_model_that_fails_on_returning_people_is_not_green(tmp_path):
    rows = runs.periods(200)
    options = f"{runs.USUAL} --group person --time-ordered"
    assert run_verdict(metrics_of(rows, options, tmp_path)).colour == "green"
    returns = (rows["site"] == "d") & rows["person"].isin(rows.query("site == 'a'")["person"])
    metrics = metrics_of(rows.assign(y=rows["y"].mask(returns, 1 - rows["y"])), options, tmp_path)
    assert metrics["returning"]["auroc"] < 0.2 < 0.8 < metrics["test"]["auroc"]
    (concern,) = run_verdict(metrics).concerns
    assert (concern.colour, concern.kind) == ("red", "reversed")
    assert concern.text.startswith("For returning people, the model ranks the rows the wrong way")


def test_people_who_were_in_training_are_never_called_unseen(tmp_path):
    metrics = metrics_of(runs.periods(498), f"{runs.USUAL} --group person --time-ordered", tmp_path)
    lines = " ".join(summary_lines(metrics, "cmbrl"))
    assert run_verdict(metrics).colour == "amber"
    assert "scored on 500 rows of 'd', which include people from training" in lines
    assert "not seen" not in lines
    assert "unseen" not in lines


def test_one_source_is_asked_about_what_the_model_relies_on():
    metrics = runs.case("one source of text").evaluation.metrics
    (concern,) = (own for own in run_verdict(metrics).concerns if own.kind == "unchecked")
    word = metrics["reliance"][0]["name"]
    assert word in ("great", "awful")
    assert concern.text.startswith(f"The model relies most on {word!r} (")
    assert f"`--nuisance words:{word}`" in concern.cure


def test_a_domain_that_gives_the_label_away_is_counted_until_it_is_a_nuisance():
    def concerns(job):
        found = run_verdict(job.evaluation.metrics).concerns
        return [own for own in found if own.kind == "telling domain"]

    (concern,) = concerns(job := runs.case("telling sites"))
    rows = job.rows("training").joined(job.rows("validation"))
    ill = rows.y[rows.u == 0]
    assert f"{int(ill.sum())} of {len(ill)} rows of 'a' are '1'" in concern.cause
    options = [*runs.USUAL.split(), "--nuisance=property:domain"]
    assert concerns(runs.run(runs.source("telling sites"), options, False)) == []
    assert concerns(runs.case("reversed")) == []

"""Every kind of page, in a real browser, at the widths of a phone and a desktop."""

from pathlib import Path

import numpy as np
import pytest

from cmbrl.flows.cli import main
from cmbrl.flows.training import save_step
from cmbrl.steps.job import Job
from tests.evaluation import runs
from tests.new_domain.cases import PARAMS, STRENGTHS, with_shortcut
from tests.support import hospital_table, predicted, quick, write_images

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"
LINEAR = PARAMS | {"predictor.learner": "linear"}
OFF_SCREEN = """width => [...document.querySelectorAll('td, th, p, img, .figure')]
    .filter(part => part.getBoundingClientRect().right > width + 1).length"""


def opened(page, file):
    """It must load nothing, run nothing of the user's, and keep everything on the screen."""
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    for width in (360, 1_200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(OFF_SCREEN, width) == 0
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("img[src=x], script").count() == 0
    assert not {"nan", "None", "inf"} & set(page.inner_text("#verdict").split())


def report(page, source, *values, **data):
    if isinstance(source, tuple):
        table, folder = source
        table.to_csv(source := folder / "t.csv", index=False)
    job = Job(quick({"data": {"source": str(source), **data}}, *values), with_baseline=True)
    save_step(job.run_all(), "evaluate", run := source.with_name("run"))
    opened(page, run / "report.html")
    return run


def audited(page, run, source):
    assert main(["audit", str(run), str(source), f"--out={run}-audit"]) == 0
    opened(page, Path(f"{run}-audit", "audit.html"))


def test_two_classes_with_gaps_and_the_audit_of_broken_rows(page, tmp_path):
    table = hospital_table(600)
    table["age"] = table["age"].mask((table["hospital"] == "east") & (table.index > 8))
    roles = {"target": "disease", "domain": "hospital", "test_domain": "east"}
    run = report(page, (table, tmp_path), {"evaluation.adapt_labels": 30}, **roles)
    sections = page.eval_on_selector_all("section", "parts => parts.map(part => part.id)")
    assert sections == ["verdict", "scores", "references", "next", "adapted", "missing", "meaning"]
    assert page.locator("#verdict .figures b").count() == 4
    assert page.locator("#next .forest").count() == page.locator("#next .axis").count() == 5
    assert page.locator("#calibration img").count() == 3
    assert "east: 197 of 200" in page.inner_text("#missing")
    assert "'age', which is missing for 197" in page.inner_text("#verdict")
    assert page.inner_text("#meaning tr:nth-child(2)").split()[::2] == ["age", "rises", "it"]
    assert "highest for 'severe'" in page.inner_text("#meaning")
    assert "A new domain" in page.inner_text("#next")

    new = hospital_table(200, 1).replace("severe", MARKUP)
    new.assign(age=new["age"] * 12).to_csv(tmp_path / "new.csv", index=False)
    audited(page, run, tmp_path / "new.csv")
    assert page.inner_text("h1") == "2 severe findings in 200 rows."
    assert page.locator(".finding img").count() == 2


def test_a_found_shortcut_is_shown_by_domain_and_is_not_listed_as_used(page, tmp_path):
    site = np.arange(8_000) % 4
    x, y = with_shortcut(np.append(STRENGTHS, -1)[site], 2, 0)
    table = x.rename(columns={"s": f"={MARKUP}"}).assign(y=y, site=[f"{MARKUP}{u}" for u in site])
    report(page, (table, tmp_path), LINEAR, target="y", domain="site", test_domain=f"{MARKUP}3")
    assert page.inner_text("h1") == "This model held up in a domain that it had not seen."
    assert f"Removed as a shortcut: ={MARKUP}." in page.inner_text("#verdict")
    assert page.locator("#shortcuts img").count() == 1
    assert page.locator("#meaning td:first-child").all_inner_texts() in (["a", "b"], ["b", "a"])
    assert "its figure is optimistic" in page.inner_text("#next")


@pytest.mark.parametrize("target", ["disease", "age"])
def test_a_named_nuisance_gets_its_groups(target, page, tmp_path):
    table = hospital_table(900).replace("severe", MARKUP).rename(columns={"pain": MARKUP})
    roles = {"target": target, "domain": "hospital", "test_domain": "east", "nuisance": [MARKUP]}
    report(page, (table, tmp_path), LINEAR, **roles)
    assert "In the worst group of label and" in page.inner_text("#verdict")
    assert page.locator(".nuisance table").first.locator("tr").count() == 1 + 6 + 2
    assert f"{MARKUP}: {MARKUP}" in page.inner_text(".nuisance")


@pytest.mark.parametrize("target", ["pain", "age"])
def test_several_classes_and_numbers(target, page, tmp_path):
    report(
        page, (hospital_table(600), tmp_path), target=target, domain="hospital", test_domain="east"
    )
    assert ("one of 3 classes" if target == "pain" else "Mean absolute error") in page.inner_text(
        "#verdict"
    )
    assert page.locator("#calibration img").count() == 1 + (target == "pain")
    assert page.locator("#references table").first.locator("tr").count() == 5


def test_a_study_with_weights_subgroups_and_a_threshold_and_its_monitor(page, tmp_path):
    table = hospital_table(1_200).replace("severe", MARKUP)
    table = table.assign(w=np.resize([1, 2.5], 1_200), site=np.resize([*"abcde"], 1_200))
    asked = LINEAR | {"evaluation": {"by": ["pain"], "sensitivity": 0.9}}
    roles = {"target": "disease", "domain": "site", "weight": "w", "test_domain": ["d", "e"]}
    run = report(page, (table, tmp_path), asked, **roles)
    assert "Sensitivity" in page.inner_text("#verdict .figures")
    assert MARKUP in page.inner_text(".subgroups")
    assert "Odds ratio" in page.inner_text("#coefficients")
    assert page.locator("#next .forest").first.locator(".unseen").count() == 2

    later = hospital_table(900, 1).replace("severe", MARKUP)
    later["age"] += 12 * (later["visit"] > "2021-08")
    later.to_csv(tmp_path / "later.csv", index=False)
    options = ["--target=disease", "--by=visit", "--by=pain", f"--out={tmp_path}/checked"]
    assert main(["evaluate", str(run), str(tmp_path / "later.csv"), *options]) == 0
    opened(page, tmp_path / "checked/evaluation.html")
    assert "adapt" in page.inner_text("h1")
    assert page.locator(".batches .trend").count() == 4


def test_returning_people_get_their_own_scores_and_the_box_counts_them(page, tmp_path):
    rows = runs.periods(200).assign(**{MARKUP: lambda own: 2 * own["y"]})
    roles = {"target": "y", "domain": "site", "group": "person", "test_domain": "d"}
    report(page, (rows, tmp_path), LINEAR, time_ordered=True, **roles)
    assert "200 from 200 people who are also in training" in page.inner_text("#verdict")
    assert f"--drop '{MARKUP}'" in page.locator("#verdict code").all_inner_texts()
    assert page.inner_text("#scores th:nth-child(3)") == "Returning people\n200 rows"


def test_a_single_domain_asks_about_what_it_relies_on(page, tmp_path):
    report(page, (hospital_table(), tmp_path), LINEAR, target="disease")
    assert page.get_attribute("#verdict", "class") == "box amber"
    for words in ("No domain was kept unseen", "The model relies most on 'age'"):
        assert words in page.inner_text("#verdict")


def test_texts_are_quoted_at_both_ends_of_a_shortcut(page, tmp_path):
    rng, site = np.random.default_rng(0), np.arange(4_000) % 4
    x, y = with_shortcut(np.append(STRENGTHS, -1)[site], 2, 0)
    filler = rng.choice(["it", "was", "a", "day", "the", "end"], (len(y), 3))
    notes = [
        f"{MARKUP if s > 0 else 'plain'} {' '.join(w)}" for s, w in zip(x["s"], filler, strict=True)
    ]
    data = {"text": ["notes"], "text_backbone": "none", "test_domain": "3"}
    table = x[["a", "b"]].assign(notes=notes, y=y, site=site)
    run = report(page, (table, tmp_path), LINEAR, target="y", domain="site", **data)
    ends = [
        part.inner_text() for part in page.locator("#shortcuts .texts").first.locator("> div").all()
    ]
    assert sorted(end.count(MARKUP) for end in ends) == [0, 3]
    table[:50].assign(notes=f"ein {MARKUP[:12]}").to_csv(tmp_path / "new.csv", index=False)
    audited(page, run, tmp_path / "new.csv")
    assert page.locator("blockquote").count() == 8


@pytest.mark.parametrize("kind", ["traversals", "examples"])
def test_images(kind, page, backbone_file, tmp_path):
    folder = write_images(tmp_path / "photos", classes=("dark", f'">{MARKUP}'))
    images = {"backbone": "none" if kind == "traversals" else str(backbone_file), "side": 16}
    run = report(page, folder, {"images": images, "latent.encoder": "x"}, test_domain="dusk")
    assert page.locator(f"#meaning .strip.{kind}").first.locator("img").count() == 8
    audited(page, run, folder / "night")
    assert page.locator(".strip img").count() == 8
    command = ["adapt", str(run), str(folder / "dusk"), "--target=folder", f"--out={run}-adapted"]
    assert main(command) == 0
    (folder / "dusk/dark/torn.png").write_bytes(b"no image")
    assert predicted(run, folder / "dusk", "--level=0.9")["in_set_dark"].count() == 24
    assert main(["evaluate", *command[1:4], f"--out={run}-checked"]) == 0
    opened(page, Path(f"{run}-checked", "evaluation.html"))
    assert "scored on 24 rows. 1 more" in page.inner_text("#verdict")
    assert '"labels": 24' in Path(f"{run}-adapted", "adaptation.json").read_text()

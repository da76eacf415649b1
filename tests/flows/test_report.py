import numpy as np
import pytest

from cmbrl.datasets.planted import SHORTCUT, planted_table
from tests.support import quick, run_stages, write_images

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"


def opened(page, run):
    """It must load nothing, and fit a phone."""
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto((run / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    return page


def test_a_tables_report_opens_with_the_verdict_and_keeps_names_as_text(page, tmp_path):
    table = planted_table(200, rows=1_500)
    sites = np.array([f"{MARKUP}{number}" for number in range(4)])[table.domain]
    table.x.rename(columns={SHORTCUT: f"={MARKUP}"}).assign(y=table.y, site=sites).to_csv(
        tmp_path / "t.csv", index=False
    )
    data = {
        "source": str(tmp_path / "t.csv"),
        "target": "y",
        "domain": "site",
        "test_domain": sites[-1],
    }
    run = run_stages(quick({"data": data, "predictor.max_steps": 300}), tmp_path / "run")
    opened(page, run)
    assert page.inner_text("h1") == "A shortcut was found and removed."
    assert f"Left out: '={MARKUP}'" in page.inner_text("#verdict")
    assert page.locator("#scores tr").count() == 5
    assert "After the correction (kept)" in page.inner_text("#invariance")
    assert f"={MARKUP} +1.00" in page.inner_text("#meaning")
    assert page.locator("img").count() == page.locator("#curves img").count() == 1
    assert f",'={MARKUP}," in (run / "tests.csv").read_text()


@pytest.mark.parametrize("kind", ["traversals", "examples"])
def test_a_report_on_images_shows_what_the_latents_mean(kind, page, backbone_file, tmp_path):
    folder = write_images(tmp_path / "photos", classes=("dark", f'">{MARKUP}'))
    images = {"backbone": "none" if kind == "traversals" else str(backbone_file), "side": 16}
    opened(
        page, run_stages(quick({"data.source": str(folder), "images": images}), tmp_path / "run")
    )
    assert page.locator(f".strip.{kind}").first.locator("img").count() == 8
    assert page.locator("img[src=x]").count() == 0

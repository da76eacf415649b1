"""Fill what stands between `<!-- NAME -->` and `<!-- end -->` in the README and the docs."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.harness import PROJECT
from benchmarks.pages import (
    blanket,
    claims,
    concepts,
    headline,
    latents,
    new_domain,
    nuisance,
    own_data,
    paper,
    plots,
    real,
    speed,
)
from benchmarks.pages.tables import Results

BLOCK = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)

TEXTS: dict[str, Callable[[Results], str]] = {
    "table1": paper.table1,
    "irm": paper.irm,
    "figure3": paper.figure3,
    "table2": paper.table2,
    "celeba": paper.celeba,
    "table3": paper.table3,
    "table3-small": paper.table3_small,
    "table3-finetuned": partial(paper.table3, name="table3-finetuned"),
    "ablation": paper.ablation,
    "digits": own_data.digits,
    "real": real.real,
    "real-seeds": real.real_seeds,
    "last-period": real.last_period,
    "shortcuts": real.shortcuts,
    "no-shortcut": real.no_shortcut,
    "small-images": real.small_images,
    "text": own_data.text,
    "adapt-digits": new_domain.digits,
    "adapt-planted": new_domain.planted,
    "adapt-celeba": new_domain.celeba,
    "adapt-real": new_domain.real,
    "intervals": new_domain.intervals,
    "coverage": new_domain.coverage,
    "latents": latents.truth,
    "latents-factors": latents.factors,
    "latents-read": latents.reading,
    "nuisance-faces": partial(nuisance.groups, name="nuisance-faces"),
    "nuisance-reviews": partial(nuisance.groups, name="nuisance-reviews"),
    "nuisance-planted": nuisance.planted,
    "named": concepts.named,
    "natural-photographs": partial(concepts.removed, name="natural-photographs"),
    "natural-texts": partial(concepts.removed, name="natural-texts"),
    "examine": concepts.examined,
    "weighted": concepts.weighted,
    "false-alarms": concepts.false_alarms,
    "recovery": blanket.recovery,
    "null": blanket.null,
    "scaling": lambda _: "![F1 and time against rows and columns](images/scaling.png)",
    "speed": speed.speed,
    "interfaces": speed.interfaces,
    "headline": headline.headline,
    "audit": new_domain.audit,
    "forecast": new_domain.forecast,
    "claims": claims.claims,
}
SOURCES = {
    "headline": [],
    "real": ["real", "real-peers"],
    "adapt-real": ["adapt-real", "adapt-peers"],
    "audit": ["adapt-real"],
    "coverage": ["adapt-real"],
    "forecast": ["adapt-real"],
    "claims": [],
    "named": ["natural-photographs", "natural-texts"],
    "weighted": ["examine"],
}
"""The benchmarks behind each block that is not named after its own. One that only repeats the
figures of others names none."""
PLOTS = {
    "reliance": plots.reliance_plot,
    "figure3": plots.figure3_plot,
    "scaling": plots.scaling_plot,
}


def filled_pages(folder: Path) -> dict[Path, str]:
    results = Results(folder)

    def block(match: re.Match[str]) -> str:
        name = match[1]
        try:
            sources = map(results.source, SOURCES.get(name, [name]))
            text = "\n\n".join([TEXTS[name](results), *sources])
        except FileNotFoundError as error:
            text = f"Not measured. `python -m benchmarks {Path(error.filename).stem}` measures it."
        return f"<!-- {name} -->\n{text}\n<!-- end -->"

    pages = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
    return {page: BLOCK.sub(block, page.read_text("utf-8")) for page in pages}


def write_pages(folder: Path) -> None:
    for page, text in filled_pages(folder).items():
        page.write_text(text, "utf-8")
    for name, plot in PLOTS.items():
        with suppress(FileNotFoundError):
            (PROJECT / "docs" / "images" / f"{name}.png").write_bytes(plot(Results(folder)))

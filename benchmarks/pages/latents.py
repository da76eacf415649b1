"""The blocks on the latents."""

from benchmarks.latents.reading import VARIANTS
from benchmarks.pages.tables import Results, mean, seeds, table, where


def truth(results: Results) -> str:
    figures = ("correlation", "pca", "fastica", "blanket_f1")
    rows = [
        [name, seeds(part), part["latents"].max(), *(mean(part, own, 2, 1) for own in figures)]
        for name, part in results("latents").groupby("data", sort=False)
    ]
    header = ["Data", "Seeds", "Latents, at most", "cmbrl", "PCA", "FastICA", "Blanket's F1"]
    return table(header, rows)


def factors(results: Results) -> str:
    rows = [
        [
            name,
            seeds(part),
            mean(part, "auroc", 2, 1),
            part["place"].max(),
            mean(part, "next", 2, 1),
        ]
        for name, part in results("latents-factors").groupby("factor", sort=False)
    ]
    header = ["Factor", "Seeds", "Best latent's AUROC", "Its place, at worst", "Next best AUROC"]
    return table(header, rows)


def reading(results: Results) -> str:
    rows = []
    for name, part in results("latents-read").groupby("data", sort=False):
        for variant in VARIANTS:
            if len(own := where(part, variant=variant)):
                rows.append([name, variant, seeds(own), own["read"].max(), mean(own, "accuracy")])
    return table(["Data", "Latents", "Seeds", "Read, at most", "Unseen accuracy"], rows)

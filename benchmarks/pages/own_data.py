"""The blocks on digits and text."""

from benchmarks.pages.tables import Results, mean, seeds, table, where


def digits(results: Results) -> str:
    rows = [
        [
            setting,
            f"`{method}`",
            seeds(part),
            *(mean(part, k) for k in ("validation_accuracy", "accuracy")),
        ]
        for (setting, method), part in results("digits").groupby(["setting", "method"])
    ]
    return table(["Digits", "Method", "Seeds", "Seen", "Unseen"], rows)


def text(results: Results) -> str:
    methods = ("cmbrl", "words alone", "tf-idf", "vectors")
    rows = [
        [
            name,
            part["test_domain"].nunique(),
            *(mean(where(part, method=m), "accuracy") for m in methods),
        ]
        for name, part in results("text").groupby("data", sort=False)
    ]
    return table(
        ["Texts", "Domains", "`cmbrl`", "Words alone", "Peer: TF-IDF", "Peer: vectors"], rows
    )

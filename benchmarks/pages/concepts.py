"""The blocks on natural shortcuts."""

import pandas as pd

from benchmarks.pages.tables import NOT_MEASURED, Results, mean, table, where

SCORES = {"worst": "Worst group", "accuracy": "Accuracy", "gap": "Gap", "auroc": "AUROC"}
WEIGHTED = ["data", "model", "seed", "worst", "worst_weighted"]
METHODS = {
    "logistic": "Peer: logistic regression",
    "tf-idf": "Peer: TF-IDF",
    "DINOv2-small": "Nothing named, on DINOv2-small",
}


def _both(results: Results) -> pd.DataFrame:
    return pd.concat(map(results, ("natural-photographs", "natural-texts")))


def named(results: Results) -> str:
    found = where(_both(results), method="nothing named").query("shortcuts > 0")
    found = found.fillna({"first": "None was found."})
    rows = [
        [data.replace("/", " / "), _hits(part), part.sort_values("seed")["first"].iloc[0]]
        for data, part in found.groupby("data", sort=False)
    ]
    return table(["Data", "Shortcuts named", "The first five concepts, on the first seed"], rows)


def removed(results: Results, name: str) -> str:
    """Give a row for each data set and score, and a column for each method."""
    found = results(name)
    found["data"] = found["data"].str.replace("PACS/.*", "PACS", regex=True)
    methods, rows = found["method"].unique(), []
    for data, part in found.groupby("data", sort=False):
        for column in part.dropna(axis=1, how="all").columns.intersection(list(SCORES)):
            spelling = (3, 1) if column == "auroc" else (1, 100)
            own = [where(part, method=method) for method in methods]
            cells = [mean(each, column, *spelling) if len(each) else "" for each in own]
            rows.append([data.replace("/", " / "), SCORES[column], *cells])
    return table(["Data", "Score", *(METHODS.get(own, own.capitalize()) for own in methods)], rows)


def examined(results: Results) -> str:
    found, own = results("examine"), where(_both(results), method="nothing named")
    found = pd.concat([own[own["data"].isin(found["data"])].assign(model="cmbrl"), found])
    models = found["model"].unique()
    rows = [
        [data.replace("/", " / "), *(_hits(where(part, model=model)) for model in models)]
        for data, part in found.groupby("data", sort=False)
    ]
    return table(["Shortcuts named", *models], rows)


def weighted(results: Results) -> str:
    found, rows = results("examine").reindex(columns=WEIGHTED).dropna(), []
    for (data, model), part in found.groupby(["data", "model"]):
        own = where(_both(results), data=data).groupby("method")["worst"].mean()
        own_gain = own.get("by words", float("nan")) - own.get("nothing named", float("nan"))
        share = (part["worst_weighted"] - part["worst"]).mean() / own_gain
        spelt = NOT_MEASURED if pd.isna(share) else f"{share:.0%}"
        figures = [mean(part, "worst"), mean(part, "worst_weighted")]
        rows.append([data.replace("/", " / "), model, *figures, spelt])
    return table(["Data", "Model", "Worst group", "With the weights", "Of cmbrl's gain"], rows)


def false_alarms(results: Results) -> str:
    found = results("false-alarms")
    return (
        f"A group was called worse in **{(found['worse'] > 0).sum()} of {len(found)}** cases, "
        f"which had {found['groups'].min()} to {found['groups'].max()} groups each."
    )


def _hits(part: pd.DataFrame) -> str:
    return f"{part['named'].sum():.0f} of {part['shortcuts'].sum():.0f}" if len(part) else ""

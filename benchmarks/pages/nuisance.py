"""The blocks on labelled shortcuts."""

from benchmarks.pages.tables import Results, mean, table, where

NAMES = {
    "plain": "cmbrl, with nothing named",
    "struck": "cmbrl, with a latent struck out",
    "unrelated": "cmbrl, with a coin as the nuisance",
    "logistic": "Peer: logistic regression",
    "dfr": "Peer: DFR",
    "xrm": "Peer: XRM",
}


def groups(results: Results, name: str) -> str:
    """Give a row for each method and number of known rows, and a column for each data set."""
    found = results(name)
    found["data"] = found["data"].str.replace("/", " / ") + ", " + found["backbone"]
    columns, rows = sorted(found["data"].unique()), []
    for (method, labels), part in found.groupby(["method", "labels"], sort=False):
        own = [where(part, data=data) for data in columns]
        cells = [mean(each, "worst") if len(each) else "" for each in own]
        rows.append([NAMES.get(method, method), labels if str(labels) != "0" else "", *cells])
    return table(["Method", "Known rows", *columns], rows)


def planted(results: Results) -> str:
    found = results("nuisance-planted")
    found["way"] = (found["skill"] - found["plain"]) / (found["oracle"] - found["plain"])
    found["time"] = found["seconds"] / found["plain_seconds"]
    rows = [
        [
            *key,
            *(mean(part, column, 2, 1) for column in ("plain", "skill", "oracle")),
            f"{part['way'].mean():.0%}",
            mean(part, "time", 2, 1),
        ]
        for key, part in found.groupby(["leak", "task", "labels"], sort=False)
    ]
    figures = ["Nothing named", "Named", "Oracle", "Of the way", "Time, over nothing named"]
    return table(["It leaks", "Task", "Known rows", *figures], rows)

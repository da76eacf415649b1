"""The blocks of docs/nuisances.md."""

from benchmarks.pages.tables import Results, mean, seeds, table

NAMES = {
    "plain": "cmbrl, with nothing named",
    "struck": "cmbrl, with a latent struck out",
    "unrelated": "cmbrl, with a coin as the nuisance",
    "logistic": "Peer: logistic regression",
    "dfr": "Peer: DFR",
    "xrm": "Peer: XRM",
}


def groups(results: Results, name: str) -> str:
    rows = [
        [
            f"{data.replace('/', ' / ')}, {backbone}",
            NAMES.get(method, method),
            labels if str(labels) != "0" else "",
            seeds(part),
            *(mean(part, column) for column in ("worst", "mean")),
            f"{part['seconds'].median():.0f}",
        ]
        for (data, backbone, method, labels), part in results(name).groupby(
            ["data", "backbone", "method", "labels"]
        )
    ]
    header = ["Data", "Method", "Known rows", "Seeds", "Worst group", "Groups' mean", "Seconds"]
    return table(header, rows)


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

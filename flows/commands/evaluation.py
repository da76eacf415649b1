"""`cmbrl evaluate`: score a saved model on labelled rows, and log that below its training run."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from cmbrl.audit.new_rows import NewRows
from cmbrl.errors import listing
from cmbrl.evaluation.labelled import ALL, Labelled, as_table
from cmbrl.evaluation.monitor import monitor
from cmbrl.evaluation.subgroups import as_categories
from cmbrl.flows import servers
from cmbrl.flows.commands import prediction
from cmbrl.flows.tracking import RunRecord, as_json, log_run, own_scores
from cmbrl.inputs.new_rows import open_new_rows
from cmbrl.io.cells import Names
from cmbrl.io.files import write_csv
from cmbrl.model.trained import Model
from cmbrl.report.monitor import monitor_verdict, render_evaluation, summary_lines
from cmbrl.report.performance import performance_plots
from cmbrl.report.sharing import shareable_page, without_local_columns
from cmbrl.storage.files import write_json
from cmbrl.storage.ownership import Output
from cmbrl.storage.records import Json
from cmbrl.utils.privacy import MIN_PEOPLE

COMMAND = "cmbrl evaluate"


def evaluate(args: argparse.Namespace) -> None:
    if args.out is not None:
        Output(args.out, COMMAND).check()
    servers.check_configured_servers()
    model = prediction.load_model(args)
    new, labelled, by = _load_labelled(args, model)
    metrics = monitor(model, new, labelled, by)
    given = {name: [own] for name in ("group", "weight") if (own := getattr(args, name))}
    metrics["data"] |= {"target": args.target, "options": given}
    plots = performance_plots(labelled.predictions, model)
    print(*summary_lines(metrics), sep="\n")
    if args.out is None:
        print("With --out DIR, it also writes a page with plots, and all the figures.")
    else:
        _write(metrics, render_evaluation(model, metrics, plots, args.input.name), args.out)
        print(f"Outputs: {args.out} (open evaluation.html)", flush=True)
    if metrics["all"]["groups"] < MIN_PEOPLE:
        print(f"MLflow gets nothing: scores of under {MIN_PEOPLE} people would give them away.")
        return
    shared = without_local_columns(metrics)
    if local := [name for name in metrics["by"] if name not in shared["by"]]:
        print(
            f"MLflow gets no figures by {listing(local)}: subtracting those by another column "
            "might give a few people away."
        )
    page = render_evaluation(model, shared, plots, args.input.name)
    record = _record(args, shared, page, monitor_verdict(metrics).colour)
    if logged := log_run(record):
        print(f"MLflow: run {logged.id} (`cmbrl ui` shows it)")


def _load_labelled(
    args: argparse.Namespace, model: Model
) -> tuple[NewRows, Labelled, pd.DataFrame]:
    """Read and predict the rows of `cmbrl evaluate`. Also returns the columns of `--by`."""
    x, y = open_new_rows(args.input, model.preprocessing, model.wanted, args.target)
    assert y is not None
    new = NewRows.of_columns(model.preprocessing, x, args.device, model.wanted)
    for note in new.reading.warnings:
        warnings.warn(note, stacklevel=2)
    y[list(new.reading.problems)] = np.nan
    new = prediction.with_groups(args, model, new)
    weight = prediction.load_weights(args, model, len(y))
    labelled = Labelled.of(model, new.x, y, new.person, weight, args.level, args.device)
    by = prediction.read_columns(args, model, args.by, len(y)) if args.by else pd.DataFrame()
    find = Names("column", by.columns).find
    return new, labelled, as_categories(by[[*dict.fromkeys(map(find, args.by))]], model)


def _write(metrics: Json, page: str, out: Path) -> None:
    parts = [("", ALL, metrics[ALL])]
    parts += [(by, *part) for by, own in metrics["by"].items() for part in own.items()]
    table = as_table([(value, own) for _, value, own in parts]).rename_axis("value").reset_index()
    table.insert(0, "by", [by for by, _, _ in parts])
    table["drift"] = ["; ".join(own["drift"]) for *_, own in parts]
    table["findings"] = [
        "; ".join(f"{found['column']}: {found['problem']}" for found in own["findings"] or [])
        for *_, own in parts
    ]
    with Output(out, COMMAND).writing() as folder:
        (folder / "evaluation.html").write_text(page, "utf-8")
        write_json(folder / "metrics.json", metrics)
        write_csv(table, folder / "evaluation.csv")


def _record(args: argparse.Namespace, metrics: Json, page: str, colour: str) -> RunRecord:
    """Each column of `--by` becomes curves, whose steps are its values in order."""

    def point(step: int, own: Json) -> dict[str, float]:
        found = {name: own[name] for name in own["intervals"] if own[name] is not None}
        found |= {} if own["findings"] is None else {"severe_findings": len(own["findings"])}
        return {"step": step, "rows": own["rows"], **found}

    curves = {
        f"by_{number}": [point(*part) for part in enumerate(own.values())]
        for number, own in enumerate(metrics["by"].values(), start=1)
    }
    options = {name: getattr(args, name) for name in ("target", "group", "weight", "level")}
    return RunRecord(
        f"evaluation on {args.input.name}",
        options | dict(zip(curves, metrics["by"], strict=True)),
        metrics=own_scores({"test": metrics["all"]}),
        curves=curves,
        tags={"protocol": "evaluation", "verdict": colour},
        files={"metrics.json": as_json(metrics), "evaluation.html": shareable_page(page).encode()},
        below_model=prediction.model_folder(args.model),
    )

"""`cmbrl adapt`, and the optional DVC stage that adapts a project's model to its unseen domain."""

import argparse
from dataclasses import replace
from pathlib import Path

from cmbrl.adaptation.threshold import GOALS, Goal
from cmbrl.audit.new_rows import NewRows
from cmbrl.errors import InputError
from cmbrl.evaluation.adapted import account, adapted_scores, adapted_to_unseen
from cmbrl.evaluation.subgroups import too_few_people
from cmbrl.flows import servers
from cmbrl.flows.commands.prediction import load_model, load_weights, model_folder, with_groups
from cmbrl.flows.dvc import ADAPTED, FOLDERS, OUTPUTS
from cmbrl.flows.sharing import markdown_text
from cmbrl.flows.tracking import DESCRIPTION, RunRecord, as_json, log_run, own_scores
from cmbrl.inputs.new_rows import open_new_rows
from cmbrl.inputs.prepare import PREPARED
from cmbrl.model import adapting
from cmbrl.model.trained import Model
from cmbrl.params.parse import without_folders
from cmbrl.params.schema import Params
from cmbrl.storage.files import write_json
from cmbrl.storage.ownership import Output
from cmbrl.storage.records import OWN_FILES, Json


def adapt(args: argparse.Namespace) -> None:
    parent = model_folder(args.model)
    if parent.resolve() in (args.out.resolve(), (args.out / "model").resolve()):
        raise InputError(f"{args.out} holds the model that is adapted. Choose another folder.")
    Output(args.out, "cmbrl adapt").check()
    servers.check_configured_servers()
    model = load_model(args)
    asked = {name: getattr(args, name) for name in GOALS}
    goal = Goal.of(model.preprocessing.target, **asked)
    x, y = open_new_rows(args.input, model.preprocessing, model.wanted, args.target)
    new = with_groups(args, model, NewRows.of(model, x, args.device))
    adapted = adapting.adapt(model, new, y, goal, weight=load_weights(args, model, len(new.x)))
    _conclude(adapted, parent, args.input.name, args.out, {})


def run_adapt_stage(params: Params) -> None:
    """Adapt the project's model to all the rows of its unseen domain."""
    Output(ADAPTED, "cmbrl adapt", exclusive=False).check("adaptation.json")
    parent = OUTPUTS / "model"
    prepared = PREPARED.load(FOLDERS["prepare"], OWN_FILES)
    if not len(prepared.test):
        raise InputError("There is no unseen domain to adapt to. Set data.test_domain.")
    if len(prepared.test.domains) > 1:
        raise InputError("A model is adapted to one domain, and data.test_domain names several.")
    model = Model.load(parent, OWN_FILES)
    prepared = prepared.read_by(model.preprocessing)
    model = replace(model, params=replace(model.params, evaluation=params.evaluation))
    scores = {"adapted": adapted_scores(model, prepared)}
    adapted = adapted_to_unseen(model, prepared)
    _conclude(adapted, parent, prepared.test.domains[0], ADAPTED, scores)


def _conclude(model: Model, parent: Path, domain: str, out: Path, scores: Json) -> None:
    """Write an adapted model, and log it below the run that trained its parent."""
    content = account(model) | scores
    with Output(out, "cmbrl adapt", exclusive=False).writing() as new:
        model.save(new / "model")
        write_json(new / "adaptation.json", content)
    lines = _account_lines(model, content)
    print(*lines, f"Model: {out / 'model'}", sep="\n", flush=True)
    changed = ", ".join(step["step"] for step in content["steps"] if step["taken"]) or "nothing"
    note = "\n\n".join(map(markdown_text, [f"Changed: {changed}.", *lines]))
    if too_few_people((content.get("adapted") or {}).get("test")):
        content["adapted"] = None
    counts = {key: content[key] for key in ("rows", "labels", "threshold", "yields")}
    record = RunRecord(
        f"{domain}: {model.params.method} adapted",
        without_folders(model.params),
        tags={"protocol": "adapted", "changed": changed, DESCRIPTION: note},
        files={"adaptation.json": as_json(content)},
        model=out / "model",
        metrics=counts | {"adapted": own_scores(content.get("adapted") or {})},
        below_model=parent,
    )
    if logged := log_run(record):
        print(f"MLflow: runs:/{logged.id}/model")


def _account_lines(model: Model, content: Json) -> list[str]:
    """Say what was changed and what was left, and why."""
    lines = [f"Adapting to {content['rows']:,} rows, of which {content['labels']:,} have a label."]
    for step in content["steps"]:
        gain = ""
        if step["gain"] is not None:
            gain = f" Gain on left-out training domains: {step['gain']:+.1%}."
        verb = "taken" if step["taken"] else "left"
        lines.append(f"{verb:5}  {step['step']}: {step['reason']}{gain}")
    if not any(step["taken"] for step in content["steps"]):
        lines.append(adapting.unchanged(model))
    elif model.conformal and model.conformal.labels:
        lines.append("The labels also calibrated the intervals or sets of `cmbrl predict --level`.")
    return lines

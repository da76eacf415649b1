"""Write an adapted model, and log it to MLflow below the run that trained its parent."""

from dataclasses import replace
from pathlib import Path

from cmbrl.errors import InputError
from cmbrl.evaluation.adapted import account, adapted_scores, adapted_to_unseen
from cmbrl.flows.headline import own_scores
from cmbrl.flows.markdown import markdown_text
from cmbrl.flows.run_record import RunRecord
from cmbrl.flows.stages.dvc_file import ADAPTED, OUTPUTS, stage_folder
from cmbrl.flows.tracking_process import Tracking
from cmbrl.inputs.prepare import Prepared
from cmbrl.model.adapting import unchanged
from cmbrl.model.trained import Model
from cmbrl.params.parse import flatten
from cmbrl.params.schema import Params
from cmbrl.storage.files import write_json
from cmbrl.storage.ownership import Output
from cmbrl.storage.records import OWN_FILES, Json


def run_adapt_stage(params: Params, tracking: Tracking) -> None:
    """Adapt the project's model to all the rows of its unseen domain."""
    Output(Path(ADAPTED), "cmbrl adapt", exclusive=False).check("adaptation.json")
    parent, prepared = Path(OUTPUTS, "model"), Prepared.load(Path(stage_folder("prepare")))
    if not len(prepared.test):
        raise InputError("There is no unseen domain to adapt to. Set data.test_domain.")
    if len(prepared.test.domains) > 1:
        raise InputError("A model is adapted to one domain, and data.test_domain names several.")
    model = Model.load(parent, OWN_FILES)
    model = replace(model, params=replace(model.params, evaluation=params.evaluation))
    scores = {"adapted": adapted_scores(model, prepared)}
    adapted = adapted_to_unseen(model, prepared)
    conclude_adaptation(adapted, parent, prepared.test.domains[0], Path(ADAPTED), tracking, scores)


def conclude_adaptation(
    model: Model,
    parent: Path,
    domain: str,
    out: Path,
    tracking: Tracking,
    scores: Json | None = None,
) -> None:
    content = account(model) | (scores or {})
    with Output(out, "cmbrl adapt", exclusive=False).writing() as new:
        model.save(new / "model")
        write_json(new / "adaptation.json", content)
    lines = _account_lines(model, content)
    print(*lines, f"Model: {out / 'model'}", sep="\n", flush=True)
    changed = ", ".join(step["step"] for step in content["steps"] if step["taken"]) or "nothing"
    note = "\n\n".join(map(markdown_text, [f"Changed: {changed}.", *lines]))
    counts = {key: content[key] for key in ("rows", "labels", "threshold", "yields")}
    record = RunRecord(
        f"{domain}: {model.params.method} adapted",
        flatten(model.params),
        tags={"protocol": "adapted", "changed": changed, "mlflow.note.content": note[:5_000]},
        files={"adaptation.json": out / "adaptation.json"},
        model=out / "model",
        model_metrics=counts | {"adapted": own_scores(content.get("adapted") or {})},
        below_model=parent,
    )
    if logged := tracking.call(record.log):
        print(f"MLflow: runs:/{logged[0]}/model")


def _account_lines(model: Model, content: Json) -> list[str]:
    """Say what was changed and what was left, and why."""
    lines = [f"Adapting to {content['rows']:,} rows, of which {content['labels']:,} have a label."]
    for step in content["steps"]:
        gain = "" if step["gain"] is None else f" Gain in the rehearsal: {step['gain']:+.1%}."
        verb = "taken" if step["taken"] else "left"
        lines.append(f"{verb:5}  {step['step']}: {step['reason']}{gain}")
    if not any(step["taken"] for step in content["steps"]):
        lines.append(unchanged(model))
    elif model.conformal and model.conformal.labels:
        lines.append("The labels also calibrated the intervals or sets of `cmbrl predict --level`.")
    return lines

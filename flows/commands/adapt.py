"""`cmbrl adapt`."""

import argparse

from cmbrl.errors import InputError
from cmbrl.flows import servers
from cmbrl.flows.options import model_folder
from cmbrl.flows.tracking_process import Tracking
from cmbrl.storage.ownership import Output


def main(args: argparse.Namespace) -> None:
    parent = model_folder(args.model)
    if parent.resolve() in (args.out.resolve(), (args.out / "model").resolve()):
        raise InputError(f"{args.out} holds the model that is adapted. Choose another folder.")
    Output(args.out, "cmbrl adapt").check()
    servers.check_configured_servers()
    with Tracking() as tracking:
        tracking.start()
        from cmbrl.adaptation.threshold import GOALS, Goal
        from cmbrl.audit.batch import TargetBatch
        from cmbrl.flows.loading import load_model, load_weights, with_groups
        from cmbrl.flows.stages.adapting import conclude_adaptation
        from cmbrl.inputs.new_rows import open_new_rows
        from cmbrl.model.adapting import adapt

        model = load_model(args)
        asked = {name: getattr(args, name) for name in GOALS}
        goal = Goal.of(model.preprocessing.target, **asked)
        x, y = open_new_rows(args.input, model.preprocessing, model.wanted, args.target)
        new = with_groups(args, model, TargetBatch.of(model, x, args.device))
        adapted = adapt(model, new, y, goal, weight=load_weights(args, model, len(new.x)))
        conclude_adaptation(adapted, parent, args.input.name, args.out, tracking)

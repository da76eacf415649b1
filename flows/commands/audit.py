"""`cmbrl audit`. Like `predict`, it starts no server."""

import argparse

from cmbrl.audit.batch import TargetBatch
from cmbrl.audit.findings import as_frame, audit
from cmbrl.flows.loading import load_model, with_groups
from cmbrl.inputs.new_rows import open_new_rows
from cmbrl.inputs.tables.output import write_csv
from cmbrl.report.audit_page import headline, render_audit
from cmbrl.storage.ownership import Output


def main(args: argparse.Namespace) -> None:
    if args.out is not None:
        Output(args.out, "cmbrl audit").check()
    model = load_model(args)
    x, _ = open_new_rows(args.input, model.preprocessing, model.wanted)
    new = with_groups(args, model, TargetBatch.of(model, x, args.device))
    problems = audit(model, new)
    print(headline(problems, new))
    for problem in problems:
        print(f"{'high' if problem.severe else 'low':4}  {problem}")
    if args.out is None:
        print("With --out DIR, the audit also writes a page with plots.")
        return
    with Output(args.out, "cmbrl audit").writing() as folder:
        page = render_audit(model, x, new, problems, args.input.name)
        (folder / "audit.html").write_text(page, "utf-8")
        write_csv(as_frame(problems), folder / "audit.csv")
    print(f"Outputs: {args.out} (open audit.html)")

"""`cmbrl audit`. Like `predict`, it starts no server."""

import argparse
from pathlib import Path

from cmbrl.audit.batch import TargetBatch
from cmbrl.audit.findings import as_frame, audit
from cmbrl.flows.loading import load_model
from cmbrl.inputs.new_rows import open_new_rows
from cmbrl.inputs.tables.output import write_csv
from cmbrl.report.audit_page import headline, render_audit
from cmbrl.storage.files import staged_folder
from cmbrl.storage.ownership import AUDIT_FILES, check_output_folder, run_files


def main(args: argparse.Namespace) -> None:
    earlier = [] if args.out is None else run_files(args.out, AUDIT_FILES)
    earlier = [name for name in earlier if name.parent == Path()]
    if args.out is not None:
        check_output_folder(args.out, bool(earlier), "cmbrl audit")
    model = load_model(args)
    x, _ = open_new_rows(args.input, model.preprocessing, model.wanted)
    new = TargetBatch.of(model, x, args.device)
    problems = audit(model, new)
    print(headline(problems, new))
    for problem in problems:
        print(f"{'high' if problem.severe else 'low':4}  {problem}")
    if args.out is None:
        print("With --out DIR, the audit also writes a page with plots.")
        return
    with staged_folder(args.out, replaces=earlier) as folder:
        page = render_audit(model, x, new, problems, args.input.name)
        (folder / "audit.html").write_text(page, "utf-8")
        write_csv(as_frame(problems), folder / "audit.csv")
    print(f"Outputs: {args.out} (open audit.html)")

from cmbrl.report.run_verdict import run_verdict as answer  # noqa  # TEMPORARY

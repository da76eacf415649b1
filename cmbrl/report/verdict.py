from cmbrl.report.run_summary import summary_lines  # noqa  # TEMPORARY

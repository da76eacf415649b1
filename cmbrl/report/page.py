from cmbrl.report.run_page import render_report  # noqa  # TEMPORARY
